"""Lets a parser be written as if it had the whole text, though the text comes in parts."""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Reading: TypeAlias = Generator[None, None, _Result]  # it yields when it needs more text
Sink: TypeAlias = Callable[[str], object]

SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what the parser expects here."""


@lru_cache(maxsize=64)
def _none_of(characters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(characters)}]*" if characters else "(?s).*")


class Scanner:
    """It waits until a question has one answer and never goes back. So the cuts of a text change nothing, and
    the time is linear. `taken` is the text that it has passed."""

    def __init__(self) -> None:
        self.has_ended = False
        self.taken: list[str] = []
        self.length = 0  # of all the text so far
        self._text, self._at = "", 0

    @property
    def position(self) -> int:
        return self.length - len(self._text) + self._at

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        self.length += len(text)

    def take(self, count: int) -> str:
        self.taken.append(text := self._text[self._at : self._at + count])
        self._at += len(text)
        return text

    def ahead(self, count: int = 1) -> Reading[str]:
        """The next characters, or fewer at the end."""
        while len(self._text) - self._at < count and not self.has_ended:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, literal: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self.has_ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def accept(self, literal: str) -> Reading[bool]:
        """Takes white space, and the literal if it follows."""
        yield from self.run(SPACE)
        if found := (yield from self.sees(literal)):
            self.take(len(literal))
        return found

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.accept(literal)):
            raise MalformedError

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[None]:
        """Takes all that a pattern of the form [...]* matches."""
        while True:
            found = characters.match(self._text, self._at)
            if found and found[0]:
                text = self.take(len(found[0]))
                if sink is not None:
                    sink(text)
            if self._at < len(self._text) or self.has_ended:
                return
            yield

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.run(characters, parts.append)
        return "".join(parts)

    def seek(self, literals: Sequence[str], sink: Sink) -> Reading[str]:
        """Takes the text before the first of the literals, and gives that literal, or "" at the end."""
        others = _none_of("".join(literal[0] for literal in literals))
        while True:
            yield from self.run(others, sink)
            for literal in literals:
                if (yield from self.sees(literal)):
                    return literal
            if not (character := self.take(1)):
                return ""
            sink(character)
