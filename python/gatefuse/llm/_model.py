"""A whole model: prompts in, text out."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from gatefuse import _native
from gatefuse._advice import warn
from gatefuse._gguf import GGUFFile, Path, locate, open_gguf
from gatefuse._options import Device, Precision
from gatefuse._vocabulary import has_vocabulary, suppressed_tokens
from gatefuse.llm._call_reader import CallReader
from gatefuse.llm._grammar import Grammar
from gatefuse.llm._loading import KvType, Loading
from gatefuse.llm._masks import Masks, start_guide
from gatefuse.llm._messages import TemplateOptions, with_effort
from gatefuse.llm._prompts import Prompt, Question, Room, as_prompts
from gatefuse.llm._reader import AnswerReader, Reader
from gatefuse.llm._reply import Reply, read_all
from gatefuse.llm._requests import Engine, Request
from gatefuse.llm._settings import Settings, as_count, stored_settings
from gatefuse.llm._tokenizer import Tokenizer
from gatefuse.llm._tools import Tool, ToolChoice, Toolset

_MOST_UNREAD = 64  # the tokens by which a stream may run ahead of its reader


def examine(header: GGUFFile, loading: Loading, tokenizer: Tokenizer | None = None) -> None:
    """Refuses a model that cannot run, before it is downloaded."""
    loading.plan(header)
    if tokenizer is None and has_vocabulary(header.metadata):
        Tokenizer(header.metadata)


def _is_bound(tools: Toolset, settings: Settings) -> bool:
    return tools.is_forced or settings.json_schema is not None


class Model:
    """A GGUF file or an `hf:` name, loaded on a device. Any number of threads and tasks may use it at once.

    `context` is the most tokens of a prompt and its answer: by default the trained length, or as much of it
    as the memory holds. Up to `sequences` requests run at once, 16 by default, and more wait. They share a
    cache of `cache_tokens`, by default one context, or one for each of `sequences` if that is given. A
    `kv_type` of "q8_0" nearly halves its memory. A GPU keeps a cache of the experts if they do not all fit
    in its free memory, or in `gpu_memory`, which is bytes or a size such as "12GB". A count of `cpu_experts`
    puts that many layers' experts on the CPU instead. With `batch_invariant`, a prompt's result
    does not depend on its neighbours, nor on what is cached. `chat_template` replaces the file's. `progress`
    shows bars on a terminal, for loading and for long prompts.

    `draft` says who guesses tokens ahead, so that a step can give several: "auto" is lookup in the text so
    far, and the file's MTP head if it has one. The others are "none", "lookup", "head", and the file or `hf:`
    name of a head or of a small model with the same vocabulary. `draft_tokens` fixes the number of guesses,
    which otherwise follows their acceptance and the load.

    `lora` is an adapter to apply: a folder that PEFT has saved, or a GGUF file of llama.cpp's.
    """

    def __init__(
        self,
        path: Path,
        *,
        device: Device = "auto",
        context: int | None = None,
        sequences: int | None = None,
        cache_tokens: int | None = None,
        kv_type: KvType = "f16",
        cpu_experts: int | Literal["all", "auto"] = "auto",
        gpu_memory: int | str | None = None,
        threads: int = 0,
        precision: Precision = "fast",
        batch_invariant: bool = False,
        draft: Path = "auto",
        draft_tokens: int | None = None,
        lora: Path | None = None,
        tokenizer: Tokenizer | None = None,
        chat_template: str | None = None,
        progress: bool = False,
    ) -> None:
        self._loading = Loading(
            device=device,
            context=context,
            sequences=sequences,
            cache_tokens=cache_tokens,
            kv_type=kv_type,
            cpu_experts=cpu_experts,
            gpu_memory=gpu_memory,
            threads=threads,
            precision=precision,
            batch_invariant=batch_invariant,
            draft=draft,
            draft_tokens=draft_tokens,
            lora=lora,
            progress=progress,
        )
        if tokenizer is not None and chat_template is not None:
            raise ValueError("chat_template: give it to the tokenizer, since that is given")
        self._file = file = open_gguf(locate(path, lambda header: examine(header, self._loading, tokenizer)))
        self._loading.refuse_unknown(file)
        if tokenizer is None and has_vocabulary(file.metadata):
            tokenizer = Tokenizer(file.metadata, chat_template)
        self._tokenizer = tokenizer
        self._defaults = stored_settings(file.metadata)
        self._loaded = self._loading.load(file)

        facts = self._loaded.native.describe()
        self.architecture: str = facts["architecture"]
        self.device: str = facts["device"]
        self.context: int = facts["context"]
        self.sequences: int = facts["sequences"]
        self.cache_tokens: int = facts["cache_tokens"]
        self.placement: str = facts["placement"]
        self.drafters: str = facts["drafters"]
        self._vocabulary_size: int = facts["vocabulary"]
        self._suppressed = dict.fromkeys(suppressed_tokens(file.metadata, self._vocabulary_size), -math.inf)
        self._is_recurrent: bool = facts["recurrent"]
        self._is_on_host: bool = facts["host_memory"]
        self._room = Room(self.context, facts["trained_context"])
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

    def stream(self, prompt: Prompt, **options: Any) -> Reply:
        """Starts the answer to one prompt: a user's text, a list of messages, or a list of token ids.

        These options say how it is asked:

            raw=False                    continues a text without the chat template, as token ids always are
            system=None                  a system message
            template_options=None        variables of the template, such as {"enable_thinking": False}
            reasoning_effort=None        sets those for thinking
            tools=None, tool_choice="auto", parallel_tool_calls=True        as in OpenAI's chat API

        These are the settings, with the defaults that hold unless the file recommends others:

            max_tokens=None, stop=()     a string or several, before which the answer ends
            temperature=0.8              0 is greedy
            top_k=40                     0 keeps all tokens
            top_p=0.95, min_p=0.05, seed=None
            repetition_penalty=1         a factor against the tokens of the prompt and the answer
            presence_penalty=0           taken off the logits of the answer's tokens
            frequency_penalty=0          the same, for each time that a token came
            logit_bias={}                added to logits, by token id; -math.inf forbids a token
            allowed_tokens=None          the only ids that may come
            log_probabilities=None       N gives each token's, with those of the N likeliest
            json_schema=None             a dict, which the answer will satisfy
            ignore_eos=False             goes on past the tokens that end an answer
            cache_group=0                only requests of one group share cached prefixes
        """
        return next(self._streams(prompt, **options))

    def _streams(self, prompt: Prompt, **options: Any) -> Iterator[Reply]:
        """Any number of answers, with seeds that follow each other. The prompt is tokenized once."""
        [question], chosen = self._ask([prompt], **options)
        ids = self._room.fitting(question.ids())
        while True:
            yield self._reply(question, ids, chosen, _MOST_UNREAD)
            if chosen.seed is not None:
                chosen = replace(chosen, seed=(chosen.seed + 1) % 2**64)

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """The ids that `stream` would give the model for the same arguments, however many they are."""
        [question], _ = self._ask([prompt], **options)
        return list(question.ids())

    def replies(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> list[Reply]:
        """Runs prompts together to their ends, and gives the `Reply` of each. The options are `stream`'s."""
        questions, chosen = self._ask(as_prompts(prompts)[0], **options)
        openings = [self._room.fitting(question.ids()) for question in questions]
        replies: list[Reply] = []
        with contextlib.ExitStack() as running:

            def started() -> Iterator[Reply]:
                for question, ids in zip(questions, openings, strict=True):
                    replies.append(running.enter_context(self._reply(question, ids, chosen, most_unread=0)))
                    yield replies[-1]

            # A request with a grammar holds a thread, so it starts only when it can run.
            is_bound = any(_is_bound(question.tools, chosen) for question in questions)
            read_all(started() if is_bound else list(started()), self.sequences)
        return replies

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> str: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[str]: ...
    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> str | list[str]:
        """The answer to a prompt, or a list of answers, without the thinking. The options are `stream`'s.

        A list of dicts is one conversation, and a list of integers is one prompt. It warns of an answer that
        the context cut, or that `max_tokens` ended while the model was thinking. `replies` tells the rest.
        """
        listed, is_one = as_prompts(prompts)
        replies = self.replies(listed[0] if is_one else listed, **options)
        for number, reply in enumerate(replies, 1):
            if shortfall := reply._shortfall():
                length = reply.cached_tokens + reply.prompt_tokens
                warn(f"prompt {number} of {len(replies)}, with {length} tokens: {shortfall[0]}", shortfall[1])
        return replies[0].text if is_one else [reply.text for reply in replies]

    def logits(self, ids: Sequence[int], last: int | None = None) -> NDArray[np.float32]:
        """The logits after each of the ids, or after the `last` few, as [tokens, vocabulary]."""
        ids = self._room.fitting(int(number) for number in ids)
        for number in (min(ids), max(ids)):
            as_count("ids", number, 0, self._vocabulary_size - 1)
        count = len(ids) if last is None else as_count("last", last, 0, len(ids))
        request = Request(self._engine(), ids, max_tokens=0, logit_rows=count)
        try:
            request.wait(shows_progress=False)
        finally:
            request.cancel()
        request.update.raise_failure()
        return np.reshape(request.update.logits, (count, self._vocabulary_size))

    def statistics(self) -> dict[str, int]:
        """The requests that run and wait, the cache's pages, and the steps, tokens and drafts so far."""
        return self._engine().native.statistics()

    def _engine(self) -> Engine:
        """The child of a fork gets its own, since it lacks the thread. On a GPU it gets an error instead."""
        if self._loaded.native.is_lost and self._is_on_host:
            same = replace(
                self._loading, context=self.context, sequences=self.sequences, cache_tokens=self.cache_tokens
            )
            self._loaded = same.load(self._file)
        return self._loaded

    def _ask(
        self,
        prompts: Iterable[Prompt],
        /,
        *,
        raw: bool = False,
        system: str | None = None,
        template_options: TemplateOptions | None = None,
        reasoning_effort: str | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        **settings: Any,
    ) -> tuple[list[Question], Settings]:
        """Reads the options of `stream`."""
        chosen = self._settings(settings)
        has_channels = bool(self.tokenizer._vocabulary.channel_markers)
        options = with_effort(template_options, reasoning_effort, has_channels)
        offer = Toolset(tools, tool_choice, parallel_tool_calls)
        return [Question(self.tokenizer, one, raw, system, options, offer) for one in prompts], chosen

    def _settings(self, given: dict[str, Any]) -> Settings:
        chosen = replace(self._defaults, **given)
        chosen.require_ids_below(self._vocabulary_size)
        chosen.logit_bias = {**self._suppressed, **chosen.logit_bias}
        return chosen

    def _request(
        self,
        question: Question,
        ids: list[int],
        settings: Settings,
        most_unread: int = _MOST_UNREAD,
        answered: int = 0,
    ) -> Request:
        """The last of the ids may be so many tokens of the answer."""
        engine, ends = self._engine(), () if settings.ignore_eos else self.tokenizer.end_tokens
        points = question.resume_points(ids) if self._is_recurrent else []
        return Request(
            engine,
            ids,
            self._guide(question, ids, settings, answered) if _is_bound(question.tools, settings) else None,
            max_tokens=settings.max_tokens,
            end_tokens=[number for number in ends if number < self._vocabulary_size],
            sampling=settings.sampling(),
            allowed_tokens=settings.allowed_tokens,
            log_probabilities=settings.log_probabilities,
            resume_points=points,
            cache_group=settings.cache_group,
            most_unread=most_unread,
        )

    @cached_property
    def _masks(self) -> Masks:
        return Masks(self.tokenizer)

    def _guide(self, question: Question, ids: list[int], settings: Settings, answered: int) -> _native.Guide:
        tools, grammar, length = question.tools, Grammar(self.tokenizer), len(ids) - answered
        name = "tools" if tools.is_forced else "json_schema or tools" if tools.schemas else "json_schema"
        if settings.ignore_eos or settings.allowed_tokens is not None:
            raise ValueError(f"{name}: a schema goes with neither ignore_eos nor allowed_tokens")
        if not tools.is_forced:
            grammar.allow_json(settings.json_schema, is_raw=not question.messages)
        if tools.schemas:
            grammar.allow_calls(self.tokenizer._history.format, tools)
        text = grammar.text(ids[:length] if question.messages else None)
        return start_guide(self._masks.matcher(text, name, ids[length:]))

    def _reader(self, question: Question, ids: list[int], settings: Settings) -> Reader:
        if question.tools.schemas:
            form = self.tokenizer._history.format
            return CallReader(self.tokenizer, ids, form, question.tools, _is_bound(question.tools, settings))
        return (AnswerReader if question.messages else Reader)(self.tokenizer._vocabulary, ids)

    def _reply(self, question: Question, ids: list[int], settings: Settings, most_unread: int) -> Reply:
        return Reply(
            self._request(question, ids, settings, most_unread),
            self._reader(question, ids, settings),
            settings,
        )
