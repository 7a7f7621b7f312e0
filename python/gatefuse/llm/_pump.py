"""Wakes the asyncio tasks that wait for an engine's requests."""

import asyncio
import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gatefuse import _native

_WAIT_SECONDS = 0.05  # closing the engine may take this long
_IDLE_SECONDS = 0.25  # so the thread outlives the moments in which every task is busy with its tokens


def _resolve(futures: Iterable["asyncio.Future[None]"]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Pump:
    """One thread serves all tasks of all event loops. It ends soon after the last of them stops waiting."""

    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._lock = threading.Lock()  # for the two below
        self._is_running = False
        self._last_use = 0.0

    @contextlib.contextmanager
    def watching(self, request: int) -> Iterator["asyncio.Future[None]"]:
        """The future is done when the request has news. Earlier news may be missed, so poll once within."""
        if request in self._waiting:
            raise RuntimeError("another task is already waiting for this reply")
        self._waiting[request] = future = asyncio.get_running_loop().create_future()
        try:
            with self._lock:
                self._last_use = time.monotonic()
                if not self._is_running:
                    threading.Thread(target=self._run, name="gatefuse-pump", daemon=True).start()
                    self._is_running = True
            yield future
        finally:
            del self._waiting[request]

    def wake(self, requests: Iterable[int]) -> None:
        # One call for each loop, since a call gives the GIL away.
        by_loop = defaultdict(list)
        for future in filter(None, map(self._waiting.get, requests)):
            by_loop[future.get_loop()].append(future)
        for loop, futures in by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(_resolve, futures)

    def _run(self) -> None:
        while (news := self._engine.wait_for_news(_WAIT_SECONDS)) is not None:
            self.wake(news)
            with self._lock:
                if not self._waiting and time.monotonic() - self._last_use > _IDLE_SECONDS:
                    self._is_running = False
                    return
