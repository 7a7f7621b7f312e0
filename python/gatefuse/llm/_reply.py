"""An answer as it streams in."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from gatefuse.llm._generation import Ending, Outcome
from gatefuse.llm._reader import Piece, Reader


class Reply:
    """Iterate over it to generate. Each `Piece` is whole characters, and the attributes keep up.

    `ending` is None until the reply has ended by itself. `prompt_tokens` counts those that had to be
    computed, and `prompt_seconds` includes the first new token.
    """

    # Nothing that it holds refers back to it, so a reply that is dropped halfway frees its model at once.
    def __init__(
        self,
        tokens: Iterable[int],
        outcome: Outcome,
        reader: Reader,
        on_text: Callable[[str], object] | None = None,
    ) -> None:
        self.ids: list[int] = []
        self.prompt_seconds = 0.0
        self.decode_seconds = 0.0
        self._tokens, self._outcome, self._reader, self._on_text = iter(tokens), outcome, reader, on_text
        self._ready = deque[Piece]()
        self._given: dict[bool, list[str]] = {False: [], True: []}  # by whether it is thinking
        self._start: float | None = None

    @property
    def text(self) -> str:
        return "".join(self._given[False])

    @property
    def thinking(self) -> str:
        return "".join(self._given[True])

    @property
    def ending(self) -> Ending | None:
        return self._outcome.ending

    @property
    def prompt_tokens(self) -> int:
        return self._outcome.prompt_tokens

    def __iter__(self) -> "Reply":
        return self

    def __next__(self) -> Piece:
        while not self._ready and self._advance():
            pass
        if not self._ready:
            raise StopIteration
        piece = self._ready.popleft()
        self._given[piece.thinking].append(piece.text)
        if self._on_text is not None and not piece.thinking:
            self._on_text(piece.text)
        return piece

    def _advance(self) -> bool:
        """Whether there was another token."""
        if self._start is None:
            self._start = time.perf_counter()
        number = next(self._tokens, None)
        if number is None:
            self._ready += self._reader.finish()
            return False
        elapsed = time.perf_counter() - self._start
        self.prompt_seconds = self.prompt_seconds if self.ids else elapsed
        self.decode_seconds = elapsed - self.prompt_seconds
        self.ids.append(number)
        self._ready += self._reader.feed(number)
        return True

    def _shortfall(self) -> tuple[str, str] | None:
        """Why the answer is not whole, if the caller may not have meant it, and what to do."""
        if self.ending == "context":
            return "the answer was cut, since the context is full", "a larger $context makes room"
        if self.ending == "max_tokens" and self._reader.is_thinking:
            return "the model was still thinking when it reached the most tokens", "raise $max_tokens"
        if self.ending == "end_token" and self._reader.is_thinking:
            return "the model ended while it was thinking, and gave no answer", "try another $seed"
        return None
