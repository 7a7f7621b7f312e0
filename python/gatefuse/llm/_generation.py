"""Runs prompts through the decoder's sequences, which they join and leave between steps."""

import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gatefuse import _native
from gatefuse.llm._reply import Reply


def require_count(name: str, value: object, lowest: int, highest: int = 2**31 - 1) -> None:
    if not isinstance(value, int) or not lowest <= value <= highest:
        raise ValueError(f"{name}: expected an integer from {lowest} to {highest}, got {value!r}")


def require_room(ids: Sequence[int], context: int) -> None:
    if not ids:
        raise ValueError("prompt: expected at least one token, got none")
    if len(ids) > context:
        raise ValueError(f"prompt: it has {len(ids)} tokens, and the context holds {context}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_tokens: int | None = None
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None

    def __post_init__(self) -> None:
        require_count("max_tokens", self.max_tokens or 0, 0)
        require_count("top_k", self.top_k, 0)
        require_count("seed", self.seed or 0, 0, 2**64 - 1)
        for name, highest in (("temperature", 1e6), ("top_p", 1), ("min_p", 1)):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value <= highest:
                raise ValueError(f"{name}: expected a number from 0 to {highest:g}, got {value!r}")

    def sampling(self) -> "_native.Sampling":
        seed = secrets.randbits(64) if self.seed is None else self.seed
        return self.temperature, self.top_k, max(self.top_p, 1e-9), self.min_p, seed


@dataclass
class Job:
    """One prompt. What its sequence already holds is used again if `stable` is given.

    `stable` counts the tokens that the next prompt will probably begin with too.
    """

    ids: list[int]  # the prompt, and then what has been generated
    sampling: "_native.Sampling"
    budget: int | None
    reply: Reply = field(default_factory=Reply)
    stable: int | None = None


class Scheduler:
    def __init__(self, decoder: _native.Decoder, end_tokens: frozenset[int]) -> None:
        facts = decoder.describe()
        self._decoder = decoder
        self._end_tokens = end_tokens
        self._context: int = facts["context"]
        self._sequences: int = facts["sequences"]
        self._chunk: int = facts["chunk_tokens"]
        self._is_recurrent: bool = facts["recurrent"]
        self._first_job: list[int] = []  # the first sequence holds a beginning of these
        self._saved: tuple[list[int], bytes] | None = None
        self._turn = 0

    def take_over(self) -> int:
        """Ends whatever run is under way."""
        self._turn += 1
        return self._turn

    def forget(self) -> None:
        self.take_over()
        self._decoder.truncate(0, 0)

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, int]]:
        """Gives each new token. A step is short, so that an interrupt is soon heard."""
        turn = self.take_over()
        waiting, active = deque(jobs), dict[int, Job]()
        while waiting or active:
            if turn != self._turn:
                raise RuntimeError("the model has been given other work since this reply began")
            while waiting and len(active) < self._sequences:
                job = waiting.popleft()
                if job.budget == 0:
                    job.reply.ending = "max_tokens"
                    continue
                sequence = next(number for number in range(self._sequences) if number not in active)
                self._admit(sequence, job)
                active[sequence] = job
            sampled = self._decoder.step([self._feed(sequence, job) for sequence, job in active.items()])
            for (sequence, job), token in zip(list(active.items()), sampled, strict=True):
                if token < 0:
                    continue
                if self._append(job, token):
                    yield job, token
                if job.reply.ending is not None:
                    del active[sequence]

    def _append(self, job: Job, token: int) -> bool:
        if token in self._end_tokens:
            job.reply.ending = "end_token"
            return False
        job.ids.append(token)
        job.budget = None if job.budget is None else job.budget - 1
        if job.budget == 0:
            job.reply.ending = "max_tokens"
        elif len(job.ids) > self._context:
            job.reply.ending = "context"
        return True

    def _feed(self, sequence: int, job: Job) -> "_native.Feed":
        held = self._decoder.length(sequence)
        end = min(held + self._chunk, len(job.ids))
        if self._is_recurrent and job.stable:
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
            if self._is_recurrent and kept != len(held):
                kept = self._restore(job.ids[:-1])
        self._decoder.truncate(sequence, kept)
        if sequence == 0:
            self._first_job = job.ids
        job.reply.prompt_tokens += len(job.ids) - kept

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
