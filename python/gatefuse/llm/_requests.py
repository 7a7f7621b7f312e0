"""Requests to the native engine: token ids in, and token ids out."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from tqdm import tqdm

from gatefuse import _native
from gatefuse.llm._pump import Pump

Ending = Literal["end_token", "tool_calls", "stop", "max_tokens", "context", "cancelled", "failed"]

_WAIT_SECONDS = 0.05  # between two of these, Python sees Ctrl-C


class Drafts(NamedTuple):
    """A round is a step that drew for an answer. It gives one token, and one more for each accepted draft."""

    rounds: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def tokens_per_round(self) -> float:
        return 1 + self.accepted_tokens / max(self.rounds, 1)


class Engine:
    """A loaded model, which is freed as soon as neither a `Model` nor a running request refers to this."""

    def __init__(self, native: _native.Engine, shows_progress: bool) -> None:
        self.native = native
        self.shows_progress = shows_progress
        self.pump = Pump(native)

    def __del__(self) -> None:
        self.native.close()  # the pump's thread may hold it for a while longer


class Request:
    """It runs from the start, with the options of `_native.Engine.submit`. Dropping it cancels it.

    `tokens` are those that were received and not taken yet, and `ending` follows the last of them.
    """

    _engine: Engine | None = None  # until it ends

    def __init__(
        self, engine: Engine, prompt: Sequence[int], guide: _native.Guide | None = None, **options: Any
    ) -> None:
        self.tokens = deque[tuple[int, float, dict[int, float]]]()
        self.ending: Ending | None = None
        self.length = len(prompt)
        self.cached_tokens = 0
        self.read_tokens = 0
        self.drafts = (0, 0, 0)
        self._is_answering = False
        self._guide = guide
        try:
            self._id = engine.native.submit(prompt, guide=guide, **options)
        except BaseException:
            self._dismiss_guide()
            raise
        self._engine = engine

    def receive(self, seconds: float = 0) -> bool:
        """Whether tokens or the ending came."""
        if (engine := self._engine) is None:
            return True
        try:
            self.update = update = engine.native.poll(self._id, seconds)
        except ValueError:
            if self._engine is None:  # another thread has just cancelled it
                return True
            raise
        self.tokens += (tokens := update.tokens)
        self._is_answering |= bool(tokens)
        self.cached_tokens = max(self.cached_tokens, update.cached_tokens)
        self.read_tokens = max(self.read_tokens, update.read_tokens)
        self.drafts = max(self.drafts, update.drafts)
        if (ending := update.ending) is not None:
            self.ending, self._engine = ending, None
            self._dismiss_guide()
        return bool(tokens or ending)

    def wait(self, shows_progress: bool = True) -> None:
        """For tokens or the ending. Until the first, a bar may show how much of the prompt was read."""
        if self._is_answering or not (shows_progress and self._engine and self._engine.shows_progress):
            while not self.receive(_WAIT_SECONDS):
                pass
            return
        with tqdm(desc="reading", unit=" tokens", leave=False, delay=0.5, disable=None, miniters=0) as bar:
            while not self.receive(_WAIT_SECONDS):
                bar.total = self.length - self.cached_tokens
                bar.update(max(self.read_tokens - self.cached_tokens - bar.n, 0))

    async def wait_in_loop(self) -> None:
        while not self.receive() and (engine := self._engine):
            with engine.pump.watching(self._id) as news:
                if self.receive():
                    return
                await news

    def cancel(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            self.ending = "cancelled"
            engine.native.cancel(self._id)
            if not engine.native.is_lost:
                engine.pump.wake([self._id])
                self._dismiss_guide()

    def _dismiss_guide(self) -> None:
        if self._guide is not None:
            self._guide.close("the request has ended")

    def __del__(self) -> None:
        self.cancel()
