"""An answer as it streams in."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from gatefuse.llm._reader import Piece, Reader
from gatefuse.llm._requests import Ending, Request
from gatefuse.llm._settings import Settings
from gatefuse.llm._stops import Stops


class LogProbability(NamedTuple):
    """Of one token of an answer, by the model's own logits. `likeliest` is by id, with the best first."""

    id: int
    value: float
    likeliest: dict[int, float]


class Reply:
    """An answer that is being generated. Read it with `for` or `async for`, or whole with `wait` or `await`.

    Each `Piece` is whole characters, and the attributes keep up with the reading. A reply that is not read
    pauses. Closing it, dropping it, Ctrl-C or cancelling the task that waits for it ends its work.

    `ending` is None until the end, and then one of "end_token", "stop" (see `stop_string`), "max_tokens",
    "context", "cancelled" and "failed". Of the prompt, `cached_tokens` were in the cache and `prompt_tokens`
    had to be computed. `prompt_seconds` includes the first new token.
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
        self.ending: Ending | None = None
        self.prompt_seconds = 0.0
        self.decode_seconds = 0.0
        self._requests, self._reader, self._on_text, self._go_on = [request], reader, on_text, go_on
        self._stops = Stops(settings.stop)
        self._has_probabilities = settings.log_probabilities is not None
        self._ready = deque[Piece]()
        self._given: dict[bool, list[str]] = {False: [], True: []}  # by whether it is thinking
        self._refusal: str | None = None
        self._start = time.perf_counter()

    @property
    def text(self) -> str:
        return "".join(self._given[False])

    @property
    def thinking(self) -> str:
        return "".join(self._given[True])

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def cached_tokens(self) -> int:
        return self._requests[0].cached_tokens

    @property
    def prompt_tokens(self) -> int:
        return sum(max(request.read_tokens - request.cached_tokens, 0) for request in self._requests)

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

    def __next__(self) -> Piece:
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

    async def __anext__(self) -> Piece:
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

    def _piece(self) -> Piece | None:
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

    def _queue(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if text := piece.text if piece.thinking else self._stops.feed(piece.text):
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
            if text := self._stops.finish():
                self._ready.append(Piece(text))
            self._end(ending)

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


def read_all(replies: Sequence[Reply], at_once: int) -> None:
    """Reads the replies that run side by side, so that each ends at its stop string without delay."""
    waiting, running = iter(replies), list[Reply]()
    while running := running + list(islice(waiting, at_once - len(running))):
        running[0]._requests[-1].wait()
        for reply in running:
            reply._requests[-1].receive()
            while reply._piece() is not None:
                pass
        running = [reply for reply in running if reply.ending is None]
