"""A whole model: prompts in, text out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from gatefuse._advice import warn
from gatefuse._gguf import GGUFFile, Path, locate, open_gguf
from gatefuse._options import Device, Precision
from gatefuse._vocabulary import has_vocabulary
from gatefuse.llm._generation import Job, Scheduler
from gatefuse.llm._loading import Loading
from gatefuse.llm._prompts import Room, prompt_ids
from gatefuse.llm._reader import AnswerReader, Reader
from gatefuse.llm._reply import Reply
from gatefuse.llm._settings import as_count, stored_settings
from gatefuse.llm._tokenizer import Tokenizer


def examine(header: GGUFFile, loading: Loading, tokenizer: Tokenizer | None = None) -> None:
    """Refuses a model that cannot run, before it is downloaded."""
    loading.examine(header)
    if tokenizer is None and has_vocabulary(header.metadata):
        Tokenizer(header.metadata)


class Model:
    """A GGUF file or an `hf:` name, loaded on a device. It serves one thread at a time.

    Without `context`, that starts as the smaller of 8192 and the trained length, and grows for a prompt that
    needs more. `sequences` is how many prompts run at once; each has a cache of the whole context. On a GPU,
    the first `cpu_experts` layers keep their experts in host memory, and "auto" takes as few as make the rest
    fit. With `batch_invariant`, a prompt's result does not depend on its neighbours. `chat_template` replaces
    the file's. `progress` shows bars on a terminal, for loading and for long prompts.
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
        chat_template: str | None = None,
        progress: bool = False,
    ) -> None:
        self._loading = Loading(
            device, context, sequences, cpu_experts, threads, precision, batch_invariant, progress
        )
        if tokenizer is not None and chat_template is not None:
            raise ValueError("chat_template: give it to the tokenizer, since that is given")
        self._file = file = open_gguf(locate(path, lambda header: examine(header, self._loading, tokenizer)))
        if tokenizer is None and has_vocabulary(file.metadata):
            tokenizer = Tokenizer(file.metadata, chat_template)
        self._tokenizer = tokenizer
        self._defaults = stored_settings(file.metadata)
        self._room = Room(file.metadata, self._loading.context)
        self._load(self._room.first)
        if self.context > self._room.trained:
            problem = (
                f"the context of {self.context} tokens is past the trained length of {self._room.trained}"
            )
            warn(problem, "answers get worse beyond that, which a smaller $context rules out")

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("the file has no vocabulary")
        return self._tokenizer

    def stream(self, prompt: str, *, raw: bool = False, system: str | None = None, **settings: Any) -> Reply:
        """The answer to one prompt, which is generated as the `Reply` is iterated over.

        `raw` skips the chat template. The settings are max_tokens=None, temperature=0.8 (0 is greedy),
        top_k=40 (0 keeps all), top_p=0.95, min_p=0.05 and seed=None, unless the file recommends others.
        """
        (job,) = self._jobs([prompt], raw, system, settings)
        return Reply(self._tokens([job]), job.outcome, self._reader(job.ids, raw))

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
        """The answer to a prompt, or a list of answers, without the thinking. The options are `stream`'s.

        It warns of an answer that the context cut, or that `max_tokens` ended while the model was thinking.
        """
        jobs = self._jobs([prompts] if isinstance(prompts, str) else prompts, raw, system, settings)
        openings = [(len(job.ids), self._reader(job.ids, raw)) for job in jobs]
        for _ in self._tokens(jobs):
            pass
        answers = []
        for job, (length, reader) in zip(jobs, openings, strict=True):
            reply = Reply(job.ids[length:], job.outcome, reader)
            answers.append("".join(piece.text for piece in reply if not piece.thinking))
            if shortfall := reply._shortfall():
                warn(
                    f"prompt {len(answers)} of {len(jobs)}, with {length} tokens: {shortfall[0]}",
                    shortfall[1],
                )
        return answers[0] if isinstance(prompts, str) else answers

    def logits(self, ids: Sequence[int], last: int | None = None) -> NDArray[np.float32]:
        """The logits after each of the ids, or after the `last` few, as [tokens, vocabulary]."""
        ids = self._room.fitting(int(number) for number in ids)
        for number in (min(ids), max(ids)):
            as_count("ids", number, 0, self._vocabulary_size - 1)
        count = len(ids) if last is None else as_count("last", last, 0, len(ids))
        rows = np.empty((count, self._vocabulary_size), np.float32)
        self._make_room(len(ids), 0)
        self._scheduler.logits(ids, rows)
        return rows

    @property
    def _scheduler(self) -> Scheduler:
        """It is missing only after a longer context failed to load."""
        return self._loaded or self._load(self.context)

    def _load(self, context: int) -> Scheduler:
        decoder = self._loading.decoder(self._file, context)
        facts = decoder.describe()
        self.architecture: str = facts["architecture"]
        self.device: str = facts["device"]
        self.context: int = facts["context"]
        self.placement: str = facts["placement"]
        self._vocabulary_size: int = facts["vocabulary"]
        scheduler = Scheduler(decoder, self._tokenizer.end_tokens if self._tokenizer else frozenset())
        self._loaded: Scheduler | None = scheduler
        return scheduler

    def _make_room(self, prompt: int, max_tokens: int | None) -> None:
        """Loads the model again with a longer context, if the prompt needs one and the memory allows."""
        choices = self._room.choices(self.context, prompt, max_tokens)
        if choices[0] == self.context:
            return
        if self._loaded is not None:
            self._loaded.close()  # a GPU may not hold the model twice
        self._loaded = None
        for context in choices:
            try:
                self._load(context)
                return
            except MemoryError as error:
                problem = f"prompt: its {prompt} tokens need a longer context, but {error}"
        raise MemoryError(problem)

    def _jobs(
        self, prompts: Iterable[str], raw: bool, system: str | None, settings: dict[str, Any]
    ) -> list[Job]:
        chosen = replace(self._defaults, **settings)
        openings = [self._room.fitting(prompt_ids(self.tokenizer, prompt, raw, system)) for prompt in prompts]
        self._make_room(max(map(len, openings), default=0), chosen.max_tokens)
        return [Job(ids, chosen.sampling(), chosen.max_tokens) for ids in openings]

    def _tokens(self, jobs: Sequence[Job], is_quiet: bool = False) -> Iterator[int]:
        """Until the first one, a bar shows how much of a long prompt has been read."""
        is_shown = self._loading.progress and not is_quiet
        with tqdm(
            desc="reading", unit=" tokens", leave=False, delay=0.5, disable=None if is_shown else True
        ) as bar:

            def advance(computed: float) -> None:
                bar.total = sum(job.outcome.prompt_tokens for job in jobs)
                bar.update(int(computed) - bar.n)

            for token in self._scheduler.run(jobs, advance if is_shown else None):
                bar.close()
                yield token

    def _reader(self, prompt: Sequence[int], raw: bool) -> Reader:
        return (Reader if raw else AnswerReader)(self.tokenizer._vocabulary, prompt)
