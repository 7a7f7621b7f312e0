"""Finds the tool calls in an answer's text, by the description of their format."""

import secrets
from collections.abc import Container, Iterable, Mapping
from typing import Any

from gatefuse.llm._arguments import Values, as_json
from gatefuse.llm._call_formats import CallFormat, Maybe, Slot, Step, Tags
from gatefuse.llm._reader import Piece
from gatefuse.llm._scanner import SPACE, MalformedError, Reading, Scanner
from gatefuse.llm._tools import NAME_CHARACTERS, CallPiece

# What was streamed cannot be taken back. So arguments are held until they are known to be whole, or until
# they are so long that the reader would notice the wait.
HELD_CHARACTERS = 256


class _Call:
    def __init__(self, index: int) -> None:
        self.index, self.id, self.name = index, f"call_{secrets.token_hex(12)}", ""
        self.length = 0
        self._unsent: list[str] = []

    def write(self, text: str) -> None:
        self._unsent.append(text)
        self.length += len(text)

    @property
    def streams(self) -> bool:
        return bool(self.name) and self.length > HELD_CHARACTERS

    def pieces(self, is_last: bool = False) -> list[CallPiece]:
        text = "".join(self._unsent)
        end = len(text) if is_last else len(text) - 1  # the last piece must have something to bring
        self._unsent = [text[end:]]
        return [CallPiece(self.index, self.id, self.name, text[:end], is_last)] if end else []


class CallParser:
    """What is no valid call of one of the tools comes back as text. Only white space around calls is lost.

    A trigger among `tokens` counts only where it was fed as a token. With `only_first`, no call follows text.
    """

    def __init__(
        self,
        form: CallFormat,
        schemas: Mapping[str, Mapping[str, Any]],
        tokens: Container[str] = (),
        only_first: bool = False,
    ) -> None:
        self.is_inside = False
        self._format, self._schemas, self._tokens = form, schemas, tokens
        self._triggers = list(form.triggers())
        # A mere bracket begins a call only before all text.
        self._later_triggers = [] if only_first else [one for one in self._triggers if len(one) > 1]
        self._scanner = Scanner()
        self._token_positions = set[int]()
        self._ready: list[Piece | CallPiece] = []
        self._space: list[str] = []  # which is given once text follows it
        self._has_text = False
        self._call = _Call(0)
        self._reading = self._answer()

    def feed(self, text: str, is_token: bool = False) -> list[Piece | CallPiece]:
        if is_token:
            self._token_positions.add(self._scanner.length)
        self._scanner.add(text)
        next(self._reading, None)
        if self._call.streams:
            self._ready += self._call.pieces()
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> list[Piece | CallPiece]:
        self._scanner.has_ended = True
        return self.feed("")

    def _answer(self) -> Reading[None]:
        while (yield from self._find_trigger()):
            self._scanner.taken.clear()
            self.is_inside = True
            try:
                yield from self._calls()
            except MalformedError:
                if self._call.streams:
                    self._ready += self._call.pieces()
                self._call = _Call(self._call.index + self._call.streams)
                self._text("".join(self._scanner.taken))
            self.is_inside = False
        if self._space and not self._call.index:
            self._ready.append(Piece("".join(self._space)))

    def _text(self, text: str) -> None:
        if shown := text.rstrip():
            whole = "".join(self._space) + shown
            self._ready.append(Piece(whole if self._has_text or not self._call.index else whole.lstrip()))
            self._space, self._has_text = [], True
        if space := text[len(shown) :]:
            self._space.append(space)

    def _find_trigger(self) -> Reading[bool]:
        scanner = self._scanner

        def counts(trigger: str) -> bool:
            return trigger not in self._tokens or scanner.position in self._token_positions

        if not self._has_text:
            yield from scanner.run(SPACE, self._text)
            for trigger in self._triggers:
                if (yield from scanner.sees(trigger)) and counts(trigger):
                    return True
        while trigger := (yield from scanner.seek(self._later_triggers, self._text)):
            if counts(trigger):
                return True
            self._text(scanner.take(1))
        return False

    def _calls(self) -> Reading[None]:
        form, scanner = self._format, self._scanner
        yield from self._steps(form.opening)
        while True:
            yield from self._steps(form.call)
            self._ready += self._call.pieces(is_last=True)
            self._call = _Call(self._call.index + 1)
            scanner.taken.clear()
            if not form.closing:
                return
            yield from scanner.accept(form.separator.strip())
            if (yield from scanner.accept(str(form.closing[0]))):
                yield from self._steps(form.closing[1:])
                return

    def _steps(self, steps: Iterable[Step]) -> Reading[None]:
        scanner = self._scanner
        for step in steps:
            if isinstance(step, str):
                yield from scanner.expect(step.strip())
            elif isinstance(step, Maybe):
                if (yield from scanner.accept(step.first.strip())):
                    yield from self._steps(step.rest)
            elif step is Slot.OBJECT:
                yield from self._object()
            elif step is Slot.ARGUMENTS:
                yield from self._arguments()
            else:
                yield from scanner.run(SPACE)
                word = yield from scanner.word(NAME_CHARACTERS)
                if step is Slot.NAME:
                    self._name(word)

    def _name(self, name: str | None) -> None:
        if name is None or name not in self._schemas:
            raise MalformedError
        self._call.name = name

    def _arguments(self) -> Reading[None]:
        notation = self._format.notation
        values = Values(self._scanner, self._call.write, notation)
        yield from self._scanner.run(SPACE)
        if (yield from self._scanner.sees("{")):
            yield from values.value()
        elif isinstance(notation, Tags):
            yield from values.tagged(notation, self._schemas[self._call.name])
        elif notation == "python":
            yield from values.members("=", ")")
        else:
            raise MalformedError

    def _object(self) -> Reading[None]:
        scanner, call, is_first = self._scanner, self._call, True
        values = Values(scanner, lambda text: None)
        yield from scanner.expect("{")
        while (yield from values.has_more("}", is_first)):
            key, is_first = (yield from values.key()), False
            yield from scanner.expect(":")
            if key == "name" and not call.name:
                self._name((yield from values.text()))
            elif key in ("type", "id"):
                yield from values.value()
            elif key not in ("arguments", "parameters") or call.length:
                raise MalformedError
            elif (text := (yield from values.text())) is None:
                yield from self._arguments()
            elif (inner := as_json(text.encode(errors="backslashreplace").decode()) or "").startswith("{"):
                call.write(inner)  # some models write the arguments as a string
            else:
                raise MalformedError
        scanner.take(1)
        self._name(call.name)
        call.write("" if call.length else "{}")
