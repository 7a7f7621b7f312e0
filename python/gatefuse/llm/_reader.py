"""Turns generated ids into text, and tells a model's thinking from its answer."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from gatefuse._vocabulary import Kind, Vocabulary
from gatefuse.llm._tools import CallPiece

# What opens thinking, and what then closes it.
THINKING = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "◁think▷": "◁/think▷",
    "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]",
}
# What some families spell after the opening marker, before the thinking itself.
_LABELS = {"<|channel>": "thought"}
# What some families spell at the end of an answer, by what closed the thinking.
_SIGN_OFFS = {"[BEGIN FINAL RESPONSE]": "[END FINAL RESPONSE]"}
# These only frame the answer.
_FRAMES = ("<|START_RESPONSE|>", "<|END_RESPONSE|>")


class Piece(NamedTuple):
    text: str
    thinking: bool = False


AnyPiece: TypeAlias = Piece | CallPiece


class Reader:
    """Reads the continuation of a prompt as plain text. It gives whole characters, and loses none."""

    is_thinking = False
    is_single = False  # the answer ends with its first tool call

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # SentencePiece puts a space before a text, which is none of it.
        self._drops_space = vocabulary.adds_space and (not prompt or vocabulary.is_hidden(prompt[-1]))

    def feed(self, number: int) -> Iterator[AnyPiece]:
        if text := self._text(number):
            yield Piece(text)

    def finish(self) -> Iterator[AnyPiece]:
        if text := self._decoder.decode(b"", final=True):
            yield Piece(text)

    def _text(self, number: int) -> str:
        vocabulary = self._vocabulary
        # A model may have more rows of logits than its vocabulary has tokens.
        if number >= len(vocabulary.names) or vocabulary.is_hidden(number):
            return ""
        data = vocabulary.bytes_of(number).removeprefix(b" " * self._drops_space)
        self._drops_space = False
        return self._decoder.decode(data)


class AnswerReader(Reader):
    """Reads an answer, and leaves its markers out.

    A marker that has a token of its own counts only as that token. Any other counts where it is spelled: an
    opening one at the very start of the answer, and its closing one within the thinking. Where a marker of
    thinking is out of place and the vocabulary shows it, the model is writing about it, so it is text.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        super().__init__(vocabulary, prompt)
        known = (*THINKING, *THINKING.values(), *_FRAMES)
        own = [vocabulary.ids[marker] for marker in known if marker in vocabulary.ids]
        self._markers = {number: vocabulary.names[number] for number in own + vocabulary.channel_markers}
        self._spelled = [opening for opening in THINKING if opening not in vocabulary.ids]
        self._closing = ""  # of the part that is under way, if it will be spelled
        self._label = ""  # which may still come
        self._held = ""  # text that may yet turn out to be a marker
        self._header: str | None = None  # between two parts of an answer in channels
        self._is_fresh = True  # the space after a marker is not shown

        # A template may open the thinking for the model.
        self.opening = ""  # of the last thinking
        self.prompt_end = end = (
            b"".join(map(vocabulary.bytes_of, prompt[-16:])).decode(errors="replace").rstrip()
        )
        for opening in THINKING:
            label, number = _LABELS.get(opening, ""), vocabulary.ids.get(opening)
            if not end.endswith((opening, opening + label)):
                continue
            if (
                number is None
                or number in prompt[-4 - len(label) :]
                or vocabulary.kinds[number] == Kind.NORMAL
            ):
                self._think(opening)
                self._label = label if end.endswith(opening) else ""

    def feed(self, number: int) -> Iterator[AnyPiece]:
        if number in self._markers and not self._is_mention(number):
            yield from self._flush()
            self._mark(self._markers[number])
        elif self._header is not None:
            self._header += self._text(number)
        else:
            self._held += self._text(number)
            yield from self._settle()

    def finish(self) -> Iterator[AnyPiece]:
        return self._flush()

    def _flush(self) -> Iterator[Piece]:
        self._held += self._decoder.decode(b"", final=True)
        yield from self._release(len(self._held))

    def _is_mention(self, number: int) -> bool:
        marker = self._markers[number]
        is_in_place = self._is_fresh or (self.is_thinking and marker not in THINKING)
        is_of_thinking = marker in THINKING or marker in THINKING.values()
        return is_of_thinking and not is_in_place and not self._vocabulary.is_hidden(number)

    def _mark(self, marker: str) -> None:
        if marker in THINKING:
            self._think(marker)
        elif marker in THINKING.values():
            self._enter(is_thinking=False)
        elif marker == "<|message|>":
            self._enter(is_thinking=not re.search(r"<\|channel\|>\s*final", self._header or ""))
            self._header = None
        elif marker not in _FRAMES:
            self._header = (self._header or "") + marker

    def _think(self, opening: str) -> None:
        self._enter(is_thinking=True)
        self.opening = opening
        self._closing = "" if THINKING[opening] in self._vocabulary.ids else THINKING[opening]
        self._label = _LABELS.get(opening, "")

    def _enter(self, is_thinking: bool) -> None:
        self.is_thinking, self._is_fresh, self._closing, self._spelled = is_thinking, True, "", []
        self._label = ""

    def _settle(self) -> Iterator[Piece]:
        """Gives what is held, as far as it can be no part of a spelled marker."""
        if self._spelled:
            self._held = self._held.lstrip()
            if opening := next(filter(self._held.startswith, self._spelled), None):
                self._held = self._held.removeprefix(opening)
                self._think(opening)
            elif any(opening.startswith(self._held) for opening in self._spelled):
                return
            self._spelled = []
        if self._label:
            if self._held != self._label and self._label.startswith(self._held):
                return
            self._held, self._label = self._held.removeprefix(self._label), ""
        while self._closing and self._closing in self._held:
            yield from self._release(self._held.index(self._closing))
            self._held, sign_off = self._held.removeprefix(self._closing), _SIGN_OFFS.get(self._closing, "")
            self._enter(is_thinking=False)
            self._closing = sign_off
        begun = (count for count in range(len(self._closing)) if self._held.endswith(self._closing[:count]))
        yield from self._release(len(self._held) - max(begun, default=0))

    def _release(self, count: int) -> Iterator[Piece]:
        text, self._held = self._held[:count], self._held[count:]
        if text := text.lstrip() if self._is_fresh else text:
            self._is_fresh = False
            yield Piece(text, self.is_thinking)
