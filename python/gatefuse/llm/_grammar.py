"""The grammar of an answer that is bound to a JSON schema or to tool calls, in llguidance's form of Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gatefuse.llm._call_formats import CallFormat
from gatefuse.llm._messages import with_texts
from gatefuse.llm._reader import THINKING, AnswerReader
from gatefuse.llm._tokenizer import Tokenizer
from gatefuse.llm._tools import Toolset

SCHEMA_BYTES = 256 << 10
# With free white space a model can write it for ever. These also replace any options of the schema's own,
# which could have keywords ignored.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_KEYWORDS = {
    "type",
    "properties",
    "required",
    "title",
    "description",
    "$defs",
    "definitions",
    "$schema",
}
_HOLE = "\0"


def schema_text(schema: object, name: str) -> str:
    if not isinstance(schema, Mapping):
        raise ValueError(f"{name}: expected a dict, got {type(schema).__name__}")
    checked = with_texts({name: schema}, str)[name]
    try:
        text = json.dumps(checked | {"x-guidance": _OPTIONS}, ensure_ascii=False, allow_nan=False)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    _require_size(name, [text])
    return text


def _require_size(name: str, texts: Sequence[str]) -> None:
    if (size := sum(len(text.encode()) for text in texts)) > SCHEMA_BYTES:
        raise ValueError(f"{name}: expected at most {SCHEMA_BYTES} bytes of JSON, got {size}")


def _of_arguments(name: str, schema: Mapping[str, Any]) -> str:
    """A tool has no use for arguments that it does not list, though its schema may not forbid them."""
    if schema.get("type", "object") != "object":
        raise ValueError(f"tools: {name}: expected parameters of the type 'object'")
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, Mapping) and isinstance(required, list)
    closing = (
        {"additionalProperties": False}
        if is_plain and all(str(key) in (listed or ()) for key in required)
        else {}
    )
    return schema_text({**schema, "type": "object", **closing}, "tools")


class Grammar:
    """Call `allow_json` or `allow_calls` or both, and then `text`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._vocabulary = tokenizer, tokenizer._vocabulary
        self._rules = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/"]
        self._answers: list[str] = []

    def allow_json(self, schema: object, is_raw: bool) -> None:
        self._rules.append(f"value: %json {schema_text(schema, 'json_schema')}")
        header = ""
        if self._vocabulary.channel_markers and not is_raw:
            kind = self._literal(" <|constrain|>json")
            header = f"{self._literal('<|channel|>final')} ({kind})? {self._literal('<|message|>')} "
        self._answers.append(header + "value")

    def allow_calls(self, form: CallFormat, tools: Toolset) -> None:
        """The arguments are JSON within the format's own frame, since only JSON can be held to any schema."""
        schemas = {name: _of_arguments(name, schema) for name, schema in tools.schemas.items()}
        _require_size("tools", list(schemas.values()))
        calls = []
        for number, (name, schema) in enumerate(schemas.items()):
            before, after = map(self._literal, form.written(form.call, name, _HOLE).split(_HOLE))
            self._rules.append(f"arguments_{number}: %json {schema}")
            calls.append(f"{before} arguments_{number} {after}")
        self._rules.append("call: " + " | ".join(calls))
        opening, closing = (self._literal(form.written(steps)) for steps in (form.opening, form.closing))
        more = f"({self._literal(form.separator)} call)*" if tools.is_parallel and not form.is_single else ""
        self._answers.append(f"{opening} call {more} {closing}")

    def text(self, prompt: Sequence[int] | None) -> str:
        """With the ids of a conversation, the model may think first, in a way that its template knows."""
        lead = "SPACE?" if prompt is None else self._thinking(prompt)
        return "\n".join([f"start: {lead} ({' | '.join(self._answers)})", *self._rules])

    def _thinking(self, prompt: Sequence[int]) -> str:
        if self._vocabulary.channel_markers:
            opening, closing = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
            return f"({self._literal(opening)} TEXT {self._literal(closing)})?"
        reader = AnswerReader(self._vocabulary, prompt)
        if reader.is_thinking:
            return f"{self._up_to(THINKING[reader.opening])} SPACE?"
        source = self._tokenizer._source or ""
        thoughts = [
            f"{self._marker(opening)} {self._up_to(closing)} SPACE?"
            for opening, closing in THINKING.items()
            if (opening in source or closing in source) and not reader.prompt_end.endswith(closing)
        ]
        return f"SPACE? ({' | '.join(thoughts)})?" if thoughts else "SPACE?"

    def _up_to(self, closing: str) -> str:
        if closing in self._vocabulary.ids:
            return f"TEXT {self._marker(closing)}"
        name = f"thought_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: TEXT {self._marker(closing)}")
        return name

    def _marker(self, name: str) -> str:
        ids = self._vocabulary.ids
        return f"<[{ids[name]}]>" if name in ids else json.dumps(name, ensure_ascii=False)

    def _literal(self, text: str) -> str:
        parts = self._tokenizer._parts(text, self._tokenizer._any_marker)
        return " ".join(
            self._marker(part) if found else json.dumps(part, ensure_ascii=False) for part, found in parts
        )
