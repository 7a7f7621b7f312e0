"""Runs prompts through the decoder's sequences, which they join and leave between steps."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gatefuse import _native

Ending = Literal["end_token", "max_tokens", "context"]


@dataclass
class Outcome:
    ending: Ending | None = None
    prompt_tokens: int = 0  # those that had to be computed


@dataclass
class Job:
    """One prompt. What its sequence already holds is used again if `stable` is given.

    `stable` counts the tokens that the next prompt will probably begin with too.
    """

    ids: list[int]  # the prompt, and then what has been generated
    sampling: "_native.Sampling"
    budget: int | None
    outcome: Outcome = field(default_factory=Outcome)
    stable: int | None = None


class Scheduler:
    def __init__(self, decoder: _native.Decoder, end_tokens: frozenset[int]) -> None:
        facts = decoder.describe()
        self._decoder = decoder
        self._end_tokens = end_tokens
        self.context: int = facts["context"]
        self._sequences: int = facts["sequences"]
        self._chunk: int = facts["chunk_tokens"]
        self.is_recurrent: bool = facts["recurrent"]
        self._first_job: list[int] = []  # the first sequence holds a beginning of these
        self._saved: tuple[list[int], bytes] | None = None
        self._turn = 0

    def take_over(self) -> int:
        """Ends whatever run is under way."""
        self._turn += 1
        return self._turn

    def close(self) -> None:
        """Frees the decoder, though a reply may still refer to this."""
        self.take_over()
        del self._decoder

    def logits(self, ids: Sequence[int], rows: NDArray[np.float32]) -> None:
        """Fills the rows with the logits after the last ids."""
        self.take_over()
        self._first_job = []
        self._decoder.truncate(0, 0)
        self._decoder.step([(0, ids, rows, None)])

    def run(self, jobs: Sequence[Job], progress: Callable[[float], object] | None = None) -> Iterator[int]:
        """Gives each new token. `progress` gets the count of tokens that have been computed so far."""
        turn = self.take_over()
        waiting, active = deque(jobs), dict[int, Job]()
        computed = 0

        def report(done: float, _total: int) -> None:
            if progress is not None:
                progress(computed + done)

        while waiting or active:
            if turn != self._turn:
                raise RuntimeError("the model has been given other work since this reply began")
            while waiting and len(active) < self._sequences:
                job = waiting.popleft()
                if job.budget == 0:
                    job.outcome.ending = "max_tokens"
                    continue
                sequence = next(number for number in range(self._sequences) if number not in active)
                self._admit(sequence, job)
                active[sequence] = job
            feeds = [self._feed(sequence, job) for sequence, job in active.items()]
            sampled = self._decoder.step(feeds, report)
            computed += sum(len(feed[1]) for feed in feeds)
            for (sequence, job), token in zip(list(active.items()), sampled, strict=True):
                if token < 0:
                    continue
                if self._append(job, token):
                    yield token
                if job.outcome.ending is not None:
                    del active[sequence]

    def _append(self, job: Job, token: int) -> bool:
        if token in self._end_tokens:
            job.outcome.ending = "end_token"
            return False
        job.ids.append(token)
        job.budget = None if job.budget is None else job.budget - 1
        if job.budget == 0:
            job.outcome.ending = "max_tokens"
        elif len(job.ids) > self.context:
            job.outcome.ending = "context"
        return True

    def _feed(self, sequence: int, job: Job) -> "_native.Feed":
        held = self._decoder.length(sequence)
        end = min(held + self._chunk, len(job.ids))
        if self.is_recurrent and job.stable:
            if held == job.stable:
                self._saved = job.ids[:held], self._decoder.save(sequence)
            elif held < job.stable:
                end = min(end, job.stable)
        return sequence, job.ids[held:end], None, job.sampling if end == len(job.ids) else None

    def _admit(self, sequence: int, job: Job) -> None:
        kept = 0
        if sequence == 0 and job.stable is not None:
            held = self._first_job[: self._decoder.length(0)]
            kept = shared_length(held, job.ids[:-1])
            if self.is_recurrent and kept != len(held):
                kept = self._restore(job.ids[:-1])
        self._decoder.truncate(sequence, kept)
        if sequence == 0:
            self._first_job = job.ids
        job.outcome.prompt_tokens += len(job.ids) - kept

    def _restore(self, ids: list[int]) -> int:
        """A recurrent state cannot rewind, but it can go back to where it was saved."""
        if self._saved is None or ids[: len(self._saved[0])] != self._saved[0]:
            return 0
        self._first_job = []
        self._decoder.restore(0, self._saved[1])
        return len(self._saved[0])


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))
