"""An answer as it streams in, with the model's thinking told apart."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

# gpt-oss writes its parts as <|start|>assistant<|channel|>NAME<|message|>TEXT<|end|>.
MARKERS = ("<think>", "</think>", "<|channel|>", "<|message|>", "<|end|>")

Ending = Literal["end_token", "max_tokens", "context"]


class Piece(NamedTuple):
    text: str
    thinking: bool = False


class Splitter:
    """Sorts text into thinking and answer. A marker may come in several pieces."""

    def __init__(self, prompt_end: str) -> None:
        self._state = "thinking" if prompt_end.rstrip().endswith("<think>") else "start"
        self._held = ""
        self._is_fresh = True  # the space after a marker is not shown

    def feed(self, text: str) -> Iterator[Piece]:
        self._held += text
        while self._held:
            before = self._state
            if piece := self._advance():
                yield piece
            if self._state == before:
                return

    def finish(self) -> Iterator[Piece]:
        if self._state != "header" and (piece := self._release(len(self._held))):
            yield piece

    def _release(self, count: int) -> Piece | None:
        text, self._held = self._held[:count], self._held[count:]
        text = text.lstrip() if self._is_fresh else text
        self._is_fresh = self._is_fresh and not text
        return Piece(text, self._state in ("thinking", "analysis")) if text else None

    def _enter(self, state: str, marker: str) -> None:
        self._state, self._held, self._is_fresh = state, self._held.partition(marker)[2], True

    def _advance(self) -> Piece | None:
        if self._state == "start":
            opening = self._held.lstrip()
            if opening.startswith("<think>"):
                self._enter("thinking", "<think>")
            elif opening.startswith("<|channel|>"):
                self._state = "header"
            elif not "<think>".startswith(opening):
                self._state = "answer"
            return None
        if self._state == "header":
            if "<|message|>" in self._held:
                is_final = re.search(r"<\|channel\|>\s*final", self._held)
                self._enter("answer" if is_final else "analysis", "<|message|>")
            return None
        if self._state == "answer":
            return self._release(len(self._held))
        marker, after = ("</think>", "answer") if self._state == "thinking" else ("<|end|>", "header")
        if marker in self._held:
            piece = self._release(self._held.index(marker))
            self._enter(after, marker)
            return piece
        begun = max(count for count in range(len(marker)) if self._held.endswith(marker[:count]))
        return self._release(len(self._held) - begun)


class Reply:
    """Iterate over it to generate. Each `Piece` is whole characters, and the attributes keep up.

    `ending` is None until the reply has ended by itself. `prompt_tokens` counts those that had to be
    computed, and `prompt_seconds` includes the first new token.
    """

    def __init__(self) -> None:
        self.text = ""
        self.thinking = ""
        self.ids: list[int] = []
        self.ending: Ending | None = None
        self.prompt_tokens = 0
        self.prompt_seconds = 0.0
        self.decode_seconds = 0.0
        self._pieces: Iterator[Piece] = iter(())

    def __iter__(self) -> Iterator[Piece]:
        return self._pieces

    def _follow(
        self, ids: Iterable[int], decode: Callable[[int], str], splitter: Splitter | None
    ) -> Iterator[Piece]:
        start = time.perf_counter()
        for number in ids:
            elapsed = time.perf_counter() - start
            self.prompt_seconds = self.prompt_seconds if self.ids else elapsed
            self.decode_seconds = elapsed - self.prompt_seconds
            self.ids.append(number)
            text = decode(number)
            yield from map(self._kept, splitter.feed(text) if splitter else [Piece(text)] * bool(text))
        if splitter:
            yield from map(self._kept, splitter.finish())

    def _kept(self, piece: Piece) -> Piece:
        if piece.thinking:
            self.thinking += piece.text
        else:
            self.text += piece.text
        return piece
