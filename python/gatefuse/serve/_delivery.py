"""Carries a request's answers to its client. Every token passes through here, so each step counts."""

import asyncio
import time

from starlette.types import Receive, Scope, Send

from gatefuse.llm import Piece
from gatefuse.llm._reader import AnyPiece
from gatefuse.serve._dialect import Choice, Writer
from gatefuse.serve._metrics import Metrics
from gatefuse.serve._wire import Json, Refusal

TICK_SECONDS = 15.0  # a silent stream gets a comment this often, so that nothing on its way times out
STALLED_TICKS = 8  # a client that takes nothing for so long is given up
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _at_hand(choice: Choice, first: AnyPiece) -> list[AnyPiece]:
    """With all that has piled up behind it, so the more the loop lags, the less each token costs."""
    pieces = list[AnyPiece]()
    piece: AnyPiece | None = first
    while piece is not None:
        if isinstance(piece, Piece):
            if piece.thinking:
                choice.thinking_tokens = len(choice.reply.ids)
            if pieces and isinstance(last := pieces[-1], Piece) and last.thinking == piece.thinking:
                pieces.pop()
                piece = Piece(last.text + piece.text, piece.thinking)
        pieces.append(piece)
        piece = choice.reply._piece()
    return pieces


class Delivery:
    """While `send` waits for a slow client, the replies are not read, and the engine sets them aside."""

    def __init__(self, send: Send, metrics: Metrics) -> None:
        self._send, self._metrics = send, metrics
        self._arrival = time.perf_counter()
        self._writer: Writer | None = None  # of a stream that has begun
        self._has_opened = False
        self._begun_writes = self._ended_writes = 0

    async def whole(self, writer: Writer) -> Json:
        await self._read_all(writer)
        if writer.choices[0].reply.log_probabilities:  # dozens of entries a token would hold up all streams
            return await asyncio.to_thread(writer.whole)
        return writer.whole()

    async def stream(self, writer: Writer) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._writer = writer
        await self._read_all(writer)
        await self._write(writer.closing(), is_last=True)

    async def refuse(self, refusal: Refusal, scope: Scope, receive: Receive) -> None:
        if self._writer is None:
            await refusal.response(scope)(scope, receive, self._send)
        else:
            await self._write(self._opening(self._writer) + self._writer.failure(refusal), is_last=True)

    async def watch(self) -> None:
        """Keeps a silent stream alive, and ends when the client has stopped reading."""
        stalled = 0
        while stalled < STALLED_TICKS:
            before = self._ended_writes
            await asyncio.sleep(TICK_SECONDS)
            is_silent, is_writing = self._ended_writes == before, self._begun_writes != self._ended_writes
            stalled = stalled + 1 if is_silent and is_writing else 0
            if self._writer is not None and is_silent and not is_writing:
                try:
                    await asyncio.wait_for(self._write(b": waiting\n\n"), TICK_SECONDS * STALLED_TICKS)
                except asyncio.TimeoutError:
                    return

    async def _read_all(self, writer: Writer) -> None:
        tasks = [asyncio.ensure_future(self._read(writer, choice)) for choice in writer.choices]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _read(self, writer: Writer, choice: Choice) -> None:
        histogram, before = self._metrics.first_token, self._arrival
        async for first in choice.reply:
            pieces = _at_hand(choice, first)
            now = time.perf_counter()
            histogram.observe(now - before)
            histogram, before = self._metrics.between_tokens, now
            if self._writer is not None:
                await self._write(self._opening(writer) + writer.pieces(choice, pieces))
        if self._writer is not None:
            await self._write(self._opening(writer) + writer.ending(choice))

    def _opening(self, writer: Writer) -> bytes:
        if self._has_opened:
            return b""
        self._has_opened = True
        return writer.opening()

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        self._begun_writes += 1
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        self._ended_writes += 1
