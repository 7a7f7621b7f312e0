"""Reads a call's arguments in any family's notation, and writes them as JSON while they come."""

import json
import re
from collections.abc import Mapping
from typing import Any

from gatefuse.llm._call_formats import Tags
from gatefuse.llm._scanner import SPACE, MalformedError, Reading, Scanner, Sink

_DEEPEST = 60  # so that the call fits into a message of the next turn
_GEMMA_QUOTE = '<|"|>'
_SCALAR = re.compile(r"[A-Za-z0-9+.-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_BARE_KEY = re.compile(r"[^:=,{}()\[\]<\n]*")
_TAGGED_KEY = re.compile(r'[^<>"\n]*')
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_KINDS = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Values:
    """JSON's values, also with Python's quotes and words. Gemma has its own quotes, and bare keys."""

    def __init__(self, scanner: Scanner, write: Sink, notation: object = "json") -> None:
        self._scanner, self._write, self._notation = scanner, write, notation

    def value(self, depth: int = 0) -> Reading[None]:
        scanner = self._scanner
        if depth > _DEEPEST:
            raise MalformedError
        if (yield from scanner.accept("{")):
            yield from self.members(":", "}", depth)
            scanner.take(1)
        elif (yield from scanner.accept("[")):
            self._write("[")
            is_first = True
            while (yield from self.has_more("]", is_first)):
                self._write("" if is_first else ", ")
                is_first = False
                yield from self.value(depth + 1)
            self._write(scanner.take(1))
        elif not (yield from self._string(self._write)):
            word = yield from scanner.word(_SCALAR)
            if word not in _WORDS and not _NUMBER.fullmatch(word):
                raise MalformedError
            self._write(_WORDS.get(word, word))

    def members(self, sign: str, closing: str, depth: int = 0) -> Reading[None]:
        """Of an object, up to its closing."""
        keys = set[str]()
        self._write("{")
        while (yield from self.has_more(closing, not keys)):
            self._write_key((yield from self.key()), keys)
            yield from self._scanner.expect(sign)
            yield from self.value(depth + 1)
        self._write("}")

    def has_more(self, closing: str, is_first: bool) -> Reading[bool]:
        """Takes the comma before the next item. One before the closing is let through."""
        may_go_on = is_first or (yield from self._scanner.accept(","))
        yield from self._scanner.run(SPACE)
        if (yield from self._scanner.sees(closing)):
            return False
        if not may_go_on:
            raise MalformedError
        return True

    def text(self) -> Reading[str | None]:
        """A string, if one follows."""
        parts: list[str] = []
        yield from self._scanner.run(SPACE)
        return str(json.loads("".join(parts))) if (yield from self._string(parts.append)) else None

    def key(self) -> Reading[str]:
        if (key := (yield from self.text())) is not None:
            return key
        if self._notation not in ("gemma", "python") or not (
            key := (yield from self._scanner.word(_BARE_KEY))
        ):
            raise MalformedError
        return key.rstrip()

    def tagged(self, tags: Tags, schema: Mapping[str, Any]) -> Reading[None]:
        scanner, keys, properties = self._scanner, set[str](), _followed(schema, schema).get("properties")
        self._write("{")
        while (yield from scanner.accept(tags.opening)):
            self._write_key(key := (yield from scanner.word(_TAGGED_KEY)).strip(), keys)
            yield from scanner.expect(tags.key_end)
            is_string = yield from self._value_opening(tags)
            kinds = set[str]()
            if is_string is None and isinstance(properties, Mapping):
                kinds = _kinds(properties.get(key), schema)
            if is_string or kinds == {"string"}:
                self._write('"')
                yield from self._bare_value(tags, lambda text: self._write(_quoted(text)[1:-1]))
                self._write('"')
            else:
                parts: list[str] = []
                yield from self._bare_value(tags, parts.append)
                self._write(_typed("".join(parts), kinds))
        self._write("}")

    def _write_key(self, key: str, keys: set[str]) -> None:
        if key in keys:  # readers of JSON disagree on which of the two counts
            raise MalformedError
        # An escape may have made half of a surrogate pair, which only an escape can write.
        self._write(", " * bool(keys) + _quoted(key).encode(errors="backslashreplace").decode() + ": ")
        keys.add(key)

    def _string(self, write: Sink) -> Reading[bool]:
        scanner, quote = self._scanner, (yield from self._scanner.ahead())
        if self._notation == "gemma" and (yield from scanner.sees(_GEMMA_QUOTE)):
            ends = [quote := _GEMMA_QUOTE]
        elif quote in ('"', "'"):
            ends = [quote, "\\"]
        else:
            return False
        scanner.take(len(quote))
        write('"')
        while (end := (yield from scanner.seek(ends, lambda text: write(_quoted(text)[1:-1])))) != quote:
            if not end:
                raise MalformedError
            write((yield from self._escape()))
        scanner.take(len(quote))
        write('"')
        return True

    def _escape(self) -> Reading[str]:
        scanner, is_python = self._scanner, self._notation == "python"
        scanner.take(1)
        letter = yield from scanner.ahead()
        if letter and letter in "\"\\/bfnrt'":
            return "'" if scanner.take(1) == "'" else "\\" + letter
        if letter != "u" and not is_python:
            raise MalformedError
        if letter not in _HEX_DIGITS:
            return "\\\\"  # Python keeps the backslash
        digits = (yield from scanner.ahead(1 + _HEX_DIGITS[letter]))[1:]
        if not re.fullmatch(f"[0-9A-Fa-f]{{{_HEX_DIGITS[letter]}}}", digits) or int(digits, 16) > 0x10FFFF:
            raise MalformedError
        scanner.take(1 + len(digits))
        return json.dumps(chr(int(digits, 16)))[1:-1]

    def _value_opening(self, tags: Tags) -> Reading[bool | None]:
        for opening, is_string in tags.value_openings.items():
            if not opening or (yield from self._scanner.accept(opening)):
                return is_string
        raise MalformedError

    def _bare_value(self, tags: Tags, sink: Sink) -> Reading[None]:
        """Nothing is escaped in it, so its closing counts only before another argument or the ending."""
        scanner, held, ends = self._scanner, "", [tags.closing]

        def add(text: str) -> None:
            nonlocal held
            text, held = held + text, "\n" if tags.has_own_lines and text.endswith("\n") else ""
            sink(text.removesuffix(held))

        if tags.has_own_lines:
            ends += ["\n" + tags.opening, "\n" + tags.ending]  # models forget the closing
            if (yield from scanner.sees("\n")):
                scanner.take(1)
        while (end := (yield from scanner.seek(ends, add))) == tags.closing:
            passed = scanner.take(len(end)) + (yield from scanner.word(SPACE))
            if (yield from scanner.sees(tags.opening)) or (yield from scanner.sees(tags.ending)):
                return
            add(passed)
        if not end:
            raise MalformedError


def as_json(text: str) -> str | None:
    """The text as JSON, if all of it is one value."""
    scanner, parts = Scanner(), list[str]()
    scanner.add(text.strip())
    scanner.has_ended = True
    try:
        next(Values(scanner, parts.append).value(1), None)
    except MalformedError:
        return None
    return "".join(parts) if scanner.position == scanner.length else None


def _typed(text: str, kinds: set[str]) -> str:
    """A bare value is a string, unless it spells another kind that the schema does not speak against."""
    value = as_json(text)
    kind = _KINDS.get(value[0], "number") if value else "string"
    return value if value and kind != "string" and (kind in kinds or "string" not in kinds) else _quoted(text)


def _followed(schema: object, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a schema's $ref points to within the root, or the schema itself."""
    if isinstance(schema, Mapping) and str(reference := schema.get("$ref")).startswith("#/"):
        schema = root
        for key in str(reference).split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def _kinds(schema: object, root: Mapping[str, Any]) -> set[str]:
    """The kinds of value that a schema names. Integers count as numbers."""
    kinds, waiting, seen = set[str](), [schema], set[int]()
    while waiting:
        if id(one := _followed(waiting.pop(), root)) in seen or not one:
            continue
        seen.add(id(one))
        lists = {key: value for key, value in one.items() if isinstance(value, list | tuple)}
        kinds.update(map(str, lists.get("type", [one["type"]] if "type" in one else [])))
        for value in lists.get("enum", [one["const"]] if "const" in one else []):
            kinds.add(_KINDS.get(json.dumps(value, default=str)[0], "number"))
        waiting += (other for key in ("anyOf", "oneOf", "allOf") for other in lists.get(key, ()))
    return {"number" if kind == "integer" else kind for kind in kinds}
