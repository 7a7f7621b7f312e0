"""Turns generated ids into thinking, text and tool calls."""

import re
from collections.abc import Iterable, Iterator, Sequence

from gatefuse.llm._call_formats import CallFormat
from gatefuse.llm._call_parser import CallParser
from gatefuse.llm._reader import AnswerReader, AnyPiece
from gatefuse.llm._tokenizer import Tokenizer
from gatefuse.llm._tools import Toolset

_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_PREAMBLE = re.compile(r"<\|channel\|>\s*commentary\s*$")  # for the user, before a call
_OF_A_HEADER = re.compile(r"(\s|<\|\w+\|>|to=[^\s<]*|assistant|analysis|commentary|final|json)*")


class CallReader(AnswerReader):
    """The answer's text goes through a `CallParser`. Within a call, every token counts as what it spells."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], form: CallFormat, tools: Toolset, only_first: bool
    ) -> None:
        super().__init__(vocabulary := tokenizer._vocabulary, prompt)
        names = {name for literal in form.literals() for name in tokenizer._any_marker.findall(literal)}
        self._format, self._parser = form, CallParser(form, tools.schemas, names, only_first)
        self._own = {vocabulary.ids[name] for name in names} - set(vocabulary.channel_markers)
        self._first = vocabulary.ids.get(next(form.triggers())) if form.ends_thinking else None
        self.is_single = not tools.is_parallel
        if vocabulary.channel_markers:
            self._header = ""  # the prompt has begun it

    def feed(self, number: int) -> Iterator[AnyPiece]:
        vocabulary, header = self._vocabulary, self._header
        if self._parser.is_inside:
            data = vocabulary.bytes_of(number) if number < len(vocabulary.names) else b""
            yield from self._parser.feed(self._decoder.decode(data), number in self._own)
        elif number in self._own and (not self.is_thinking or number == self._first):
            yield from self._parsed(self._flush())
            self._enter(is_thinking=False)
            self._is_fresh = False
            yield from self._parser.feed(vocabulary.names[number], is_token=True)
        else:
            yield from self._parsed(super().feed(number))
            if header is not None and self._header is None:
                yield from self._after_header(header)

    def finish(self) -> Iterator[AnyPiece]:
        yield from self._parsed(self._flush())
        if self._header and (start := _OF_A_HEADER.match(self._header)):  # it may have run into the text
            yield from self._parser.feed(self._header[start.end() :])
        yield from self._parser.finish()

    def _after_header(self, header: str) -> Iterator[AnyPiece]:
        if recipient := _RECIPIENT.search(header):
            self._enter(is_thinking=False)
            yield from self._parser.feed(self._format.written(self._format.call, recipient[1]), is_token=True)
        elif _PREAMBLE.search(header) and "to=" not in header:
            self._enter(is_thinking=False)

    def _parsed(self, pieces: Iterable[AnyPiece]) -> Iterator[AnyPiece]:
        for piece in pieces:
            yield from [piece] if piece.thinking else self._parser.feed(piece.text)
