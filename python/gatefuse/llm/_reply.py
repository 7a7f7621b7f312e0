"""An answer as it streams in."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any, NamedTuple

from gatefuse.llm._reader import AnyPiece, Piece, Reader
from gatefuse.llm._requests import Drafts, Ending, Request
from gatefuse.llm._settings import Settings
from gatefuse.llm._stops import Stops
from gatefuse.llm._tools import CallPiece, ToolCall


class LogProbability(NamedTuple):
    """Of one token of an answer, by the model's own logits. `likeliest` is by id, with the best first."""

    id: int
    value: float
    likeliest: dict[int, float]


class Reply:
    """An answer that is being generated. Read it with `for` or `async for`, or whole with `wait` or `await`.

    Each `Piece` is whole characters, and tool calls come as `CallPiece`s. The attributes keep up with the
    reading. A reply that is not read pauses. Closing it, dropping it, Ctrl-C or cancelling the task that
    waits for it ends its work.

    `ending` is None until the end, and then one of "end_token", "tool_calls", "stop" (see `stop_string`),
    "max_tokens", "context", "cancelled" and "failed". Of the prompt, `cached_tokens` were in the cache and
    `prompt_tokens` had to be computed. `prompt_seconds` includes the first new token.
    """

    # Nothing that it holds refers back to it, so a reply that is dropped halfway frees its model at once.
    def __init__(
        self,
        request: Request,
        reader: Reader,
        settings: Settings,
        on_text: Callable[[str], object] | None = None,
        go_on: Callable[[list[int]], Request | None] | None = None,
    ) -> None:
        """`go_on` gets the ids of an answer that has filled the context, and may continue it."""
        self.ids: list[int] = []
        self.log_probabilities: list[LogProbability] = []
        self.tool_calls: list[ToolCall] = []
        self.ending: Ending | None = None
        self.prompt_seconds = 0.0
        self.decode_seconds = 0.0
        self._requests, self._reader, self._on_text, self._go_on = [request], reader, on_text, go_on
        self._settings, self._stops = settings, Stops(settings.stop)
        self._has_probabilities = settings.log_probabilities is not None
        self._ready = deque[AnyPiece]()
        self._given: dict[bool, list[str]] = {False: [], True: []}  # by whether it is thinking
        self._arguments: dict[int, list[str]] = {}  # by the call's index
        self._has_calls = False
        self._refusal: str | None = None
        self._start = time.perf_counter()

    @property
    def text(self) -> str:
        return "".join(self._given[False])

    @property
    def thinking(self) -> str:
        return "".join(self._given[True])

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, for the messages of the next prompt."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.thinking, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {
            key: value for key, value in more.items() if value
        }

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def cached_tokens(self) -> int:
        return self._requests[0].cached_tokens

    @property
    def prompt_tokens(self) -> int:
        return sum(max(request.read_tokens - request.cached_tokens, 0) for request in self._requests)

    @property
    def drafts(self) -> Drafts:
        """As far as the engine has come, which may be past what was read."""
        return Drafts(*map(sum, zip(*(request.drafts for request in self._requests), strict=True)))

    def wait(self) -> "Reply":
        """Reads to the end."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Ends the work. Any thread may call it."""
        self._ready = deque()
        self._end("cancelled")

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __iter__(self) -> "Reply":
        return self

    def __next__(self) -> AnyPiece:
        try:
            while (piece := self._piece()) is None and self.ending is None:
                self._requests[-1].wait()
        except BaseException:
            self.close()
            raise
        if piece is None:
            raise StopIteration
        return piece

    def __aiter__(self) -> "Reply":
        return self

    async def __anext__(self) -> AnyPiece:
        try:
            while (piece := self._piece()) is None and self.ending is None:
                await self._requests[-1].wait_in_loop()
        except BaseException:
            self.close()
            raise
        if piece is None:
            raise StopAsyncIteration
        return piece

    def __await__(self) -> Generator[Any, None, "Reply"]:
        async def read() -> Reply:
            async for _ in self:
                pass
            return self

        return read().__await__()

    def _piece(self) -> AnyPiece | None:
        """The next one, if the tokens that were received make one."""
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        ready = self._ready
        while not ready and self.ending is None:
            request = self._requests[-1]
            if request.tokens:
                self._read(*request.tokens.popleft())
            elif request.ending is not None:
                self._conclude(request, request.ending)
            else:
                break
        if not ready:
            return None
        piece = ready.popleft()
        if isinstance(piece, CallPiece):
            self._arguments.setdefault(piece.index, []).append(piece.arguments)
            if piece.is_last:
                self.tool_calls.append(
                    ToolCall(piece.id, piece.name, "".join(self._arguments.pop(piece.index)))
                )
            return piece
        self._given[piece.thinking].append(piece.text)
        if self._on_text is not None and not piece.thinking:
            self._on_text(piece.text)
        return piece

    def _read(self, number: int, log_probability: float, likeliest: dict[int, float]) -> None:
        elapsed = time.perf_counter() - self._start
        self.prompt_seconds = self.prompt_seconds if self.ids else elapsed
        self.decode_seconds = elapsed - self.prompt_seconds
        self.ids.append(number)
        if self._has_probabilities:
            self.log_probabilities.append(LogProbability(number, log_probability, likeliest))
        self._queue(self._reader.feed(number))

    def _queue(self, pieces: Iterable[AnyPiece]) -> None:
        for piece in pieces:
            if isinstance(piece, CallPiece):
                self._release_held()
                self._ready.append(piece)
                self._has_calls |= piece.is_last
                if piece.is_last and self._reader.is_single:
                    self._end("tool_calls")
                    return
            elif text := piece.text if piece.thinking else self._stops.feed(piece.text):
                self._ready.append(Piece(text, piece.thinking))
            if self._stops.found is not None:
                self._end("stop")
                return

    def _conclude(self, request: Request, ending: Ending) -> None:
        if ending == "failed":
            self._end(ending)
            request.update.raise_failure()
        elif ending == "context" and self._go_on is not None and (following := self._go_on(self.ids)):
            self._requests.append(following)
        else:
            self._queue(self._reader.finish())
            self._release_held()
            self._end("tool_calls" if ending == "end_token" and self._has_calls else ending)

    def _release_held(self) -> None:
        if text := self._stops.finish():
            self._ready.append(Piece(text))

    def _end(self, ending: Ending) -> None:
        self.ending = self.ending or ending
        self._go_on = None  # it holds the model
        self._requests[-1].cancel()

    def _abandon(self, reason: str) -> None:
        """Closes a reply that has not ended, and makes reading on an error."""
        if self.ending is None:
            self._refusal = reason
            self.close()

    def _shortfall(self) -> tuple[str, str] | None:
        """Why the answer is not whole, if the caller may not have meant it, and what to do."""
        if self.ending == "context":
            return "the answer was cut, since the context is full", "a larger $context makes room"
        if self.ending == "max_tokens" and self._reader.is_thinking:
            return "the model was still thinking when it reached the most tokens", "raise $max_tokens"
        if self.ending == "end_token" and self._reader.is_thinking:
            return "the model ended while it was thinking, and gave no answer", "try another $seed"
        return None


def read_all(replies: Iterable[Reply], at_once: int) -> None:
    """Reads the replies that run side by side, so that each ends at its stop string without delay."""
    waiting, running = iter(replies), list[Reply]()
    while running := running + list(islice(waiting, at_once - len(running))):
        running[0]._requests[-1].wait()
        for reply in running:
            reply._requests[-1].receive()
            while reply._piece() is not None:
                pass
        running = [reply for reply in running if reply.ending is None]
