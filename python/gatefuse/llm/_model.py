"""A whole model: prompts in, text out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from gatefuse import _native, _vocabulary
from gatefuse._devices import refuse_left_out
from gatefuse._gguf import Path, open_gguf
from gatefuse._options import Device, Precision
from gatefuse.llm._generation import Job, Scheduler, Settings, require_count, require_room
from gatefuse.llm._hub import locate
from gatefuse.llm._reply import MARKERS, Piece, Reply, Splitter
from gatefuse.llm._tokenizer import Tokenizer


def prompt_ids(tokenizer: Tokenizer, prompt: str, raw: bool, system: str | None) -> list[int]:
    if raw and system is not None:
        raise ValueError("system: a raw prompt has no place for it")
    if raw:
        return tokenizer.encode(prompt)
    opening = [] if system is None else [{"role": "system", "content": system}]
    return tokenizer.encode_chat([*opening, {"role": "user", "content": prompt}])


class Model:
    """A GGUF file, or `hf:OWNER/REPO[:QUANT]`, loaded on a device. It serves one thread at a time.

    `context` defaults to the smaller of 8192 and the trained length. `sequences` is how many prompts run at
    once; each has a cache of the whole context. On a GPU, the first `cpu_experts` layers keep their experts
    in host memory, and "auto" takes as few as make the rest fit. With `batch_invariant`, a prompt's result
    does not depend on its neighbours. `progress` shows a bar on a terminal.
    """

    def __init__(
        self,
        path: Path,
        *,
        device: Device = "auto",
        context: int | None = None,
        sequences: int = 1,
        cpu_experts: int | Literal["all", "auto"] = "auto",
        threads: int = 0,
        precision: Precision = "fast",
        batch_invariant: bool = False,
        tokenizer: Tokenizer | None = None,
        progress: bool = False,
    ) -> None:
        require_count("context", 1 if context is None else context, 1)
        require_count("sequences", sequences, 1)
        require_count("threads", threads, 0)
        if cpu_experts not in ("all", "auto"):
            require_count("cpu_experts", cpu_experts, 0)
        if precision not in ("fast", "exact"):
            raise ValueError(f"precision: expected 'fast' or 'exact', got {precision!r}")
        refuse_left_out(device)
        path = locate(path)
        with open_gguf(path) as file:
            if tokenizer is None and _vocabulary.has_vocabulary(file.metadata):
                tokenizer = Tokenizer(file.metadata)
        self._tokenizer = tokenizer
        host_layers = None if cpu_experts == "auto" else 2**31 - 1 if cpu_experts == "all" else cpu_experts

        with tqdm(
            desc="loading", unit="B", unit_scale=True, leave=False, disable=None if progress else True
        ) as bar:

            def advance(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            self._decoder = _native.Decoder(
                os.fsencode(path), str(device), context or 0, sequences, host_layers, threads,
                precision == "exact", bool(batch_invariant), advance,
            )  # fmt: skip
        facts = self._decoder.describe()
        self.architecture: str = facts["architecture"]
        self.device: str = facts["device"]
        self.context: int = facts["context"]
        self.placement: str = facts["placement"]
        self._vocabulary_size: int = facts["vocabulary"]
        self._scheduler = Scheduler(self._decoder, tokenizer.end_tokens if tokenizer else frozenset())

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("the file has no vocabulary")
        return self._tokenizer

    def stream(self, prompt: str, *, raw: bool = False, system: str | None = None, **settings: Any) -> Reply:
        """The answer to one prompt, which is generated as the `Reply` is iterated over.

        `raw` skips the chat template. The settings are max_tokens=None, temperature=0.8 (0 is greedy),
        top_k=40 (0 keeps all), top_p=0.95, min_p=0.05 and seed=None.
        """
        job = self._job(prompt_ids(self.tokenizer, prompt, raw, system), Settings(**settings))
        tokens = (token for _, token in self._scheduler.run([job]))
        job.reply._pieces = self._pieces(job.reply, job.ids, tokens, raw)
        return job.reply

    @overload
    def generate(
        self, prompts: str, *, raw: bool = False, system: str | None = None, **settings: Any
    ) -> str: ...
    @overload
    def generate(
        self, prompts: Iterable[str], *, raw: bool = False, system: str | None = None, **settings: Any
    ) -> list[str]: ...
    def generate(
        self, prompts: str | Iterable[str], *, raw: bool = False, system: str | None = None, **settings: Any
    ) -> str | list[str]:
        """The answer to a prompt, or a list of answers, without the thinking. The options are `stream`'s."""
        chosen = Settings(**settings)
        texts = [prompts] if isinstance(prompts, str) else prompts
        openings = [prompt_ids(self.tokenizer, prompt, raw, system) for prompt in texts]
        jobs = [self._job(ids, chosen) for ids in openings]
        for _ in self._scheduler.run(jobs):
            pass
        for job, ids in zip(jobs, openings, strict=True):
            for _ in self._pieces(job.reply, ids, job.ids[len(ids) :], raw):
                pass
        return jobs[0].reply.text if isinstance(prompts, str) else [job.reply.text for job in jobs]

    def logits(self, ids: Sequence[int], last: int | None = None) -> NDArray[np.float32]:
        """The logits after each of the ids, or after the `last` few, as [tokens, vocabulary]."""
        ids = [int(number) for number in ids]
        require_room(ids, self.context)
        for number in (min(ids), max(ids)):
            require_count("ids", number, 0, self._vocabulary_size - 1)
        require_count("last", last or 0, 0, len(ids))
        rows = np.empty((len(ids) if last is None else last, self._vocabulary_size), np.float32)
        self._scheduler.forget()
        try:
            self._decoder.step([(0, ids, rows, None)])
        finally:
            self._scheduler.forget()
        return rows

    def _job(self, ids: list[int], settings: Settings) -> Job:
        require_room(ids, self.context)
        return Job(list(ids), settings.sampling(), settings.max_tokens)

    def _pieces(self, reply: Reply, prompt: list[int], tokens: Iterable[int], raw: bool) -> Iterator[Piece]:
        decode = self.tokenizer._decoding(prompt, () if raw else MARKERS)
        return reply._follow(tokens, decode, None if raw else Splitter(self.tokenizer.decode(prompt[-8:])))
