"""What a dialect is: a `Query` that translates to a `Generation`, and a `Writer` that translates back."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field

from gatefuse.llm import CallPiece, LogProbability, Piece, Reply, Tokenizer
from gatefuse.llm._prompts import Prompt
from gatefuse.llm._reader import AnyPiece
from gatefuse.serve._bodies import Fields, Unsupported, only
from gatefuse.serve._wire import Json, Refusal

MOST_CHOICES = 64

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Each token is compared with each of them.
Stops: TypeAlias = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(fail_fast=True, max_length=32),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]
_Biases: TypeAlias = Annotated[dict[Annotated[int, Field(strict=False)], float], Field(fail_fast=True)]


@dataclass
class Generation:
    """The one request type: `copies` answers to each prompt, with the options of `Model.stream`."""

    prompts: Sequence[Prompt]
    options: Json
    copies: int = 1


@dataclass
class Choice:
    """One of a request's answers."""

    index: int
    reply: Reply
    thinking_tokens: int = 0
    _told: int = 0

    @property
    def prompt_tokens(self) -> int:
        return self.reply._requests[0].length

    def new_probabilities(self) -> list[LogProbability]:
        new = self.reply.log_probabilities[self._told :]
        self._told += len(new)
        return new

    def whole_pieces(self) -> list[AnyPiece]:
        """The answer at its end, in as few pieces as can be."""
        texts = [Piece(self.reply.thinking, thinking=True), Piece(self.reply.text)]
        calls = [CallPiece(index, *call, is_last=True) for index, call in enumerate(self.reply.tool_calls)]
        return [*(piece for piece in texts if piece.text), *calls]


class Writer(ABC):
    """Gives either `whole`, or a stream: `opening`, each choice's `pieces` and `ending`, then `closing`."""

    def __init__(self, choices: Sequence[Choice], model: str, tokenizer: Tokenizer) -> None:
        self.choices, self.model, self.tokenizer = choices, model, tokenizer
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Json: ...
    @abstractmethod
    def opening(self) -> bytes:
        """It is asked for with the first token, when the cached tokens are known."""

    @abstractmethod
    def pieces(self, choice: Choice, pieces: Sequence[AnyPiece]) -> bytes: ...
    @abstractmethod
    def ending(self, choice: Choice) -> bytes: ...
    @abstractmethod
    def closing(self) -> bytes: ...
    @abstractmethod
    def failure(self, refusal: Refusal) -> bytes:
        """It takes the place of the rest of the stream."""


class Query(Fields):
    """A request for an answer. Every dialect takes these fields, also where its own API lacks them."""

    model: str
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    # Clients of other servers send -1 for "all tokens", and for "any seed".
    top_k: Annotated[int, AfterValidator(lambda count: 0 if count == -1 else count)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = -1
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: _Biases = Field(default_factory=dict)
    ignore_eos: bool | None = None
    chat_template_kwargs: Json | None = None

    # Other servers' ways to shape a prompt or an answer, or to keep it private. None may pass unnoticed.
    allowed_token_ids: Unsupported = None
    bad_words: Unsupported = None
    stop_token_ids: Unsupported = None
    chat_template: Unsupported = None
    documents: Unsupported = None
    lora: Unsupported = None
    prompt_logprobs: Unsupported = None
    grammar: Unsupported = None
    json_schema: Unsupported = None
    structured_outputs: Unsupported = None
    guided_choice: Unsupported = None
    guided_grammar: Unsupported = None
    guided_json: Unsupported = None
    guided_regex: Unsupported = None
    cache_salt: Unsupported = None

    @abstractmethod
    def generation(self) -> Generation: ...
    @abstractmethod
    def writer(self, choices: Sequence[Choice], model: str, tokenizer: Tokenizer) -> Writer: ...

    def options(self, **more: object) -> Json:
        """Those that are absent keep the model's defaults."""
        factor = self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty
        options = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "min_p": self.min_p,
            "seed": None if self.seed == -1 else self.seed % 2**64,
            "repetition_penalty": factor,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": self.logit_bias,
            "ignore_eos": self.ignore_eos,
            "template_options": self.chat_template_kwargs,
        }
        return {name: value for name, value in (options | more).items() if value is not None}


class SingleQuery(Query):
    """Of a dialect with one answer. Whoever comes from chat completions may still send these."""

    n: Annotated[Any, only(1)] = None
    response_format: Annotated[Any, only({"type": "text"})] = None
    stop: Unsupported = None


def function(name: str, description: str | None, parameters: Json | None) -> Json:
    """A tool, as templates expect it."""
    fields = {"name": name, "description": description, "parameters": parameters}
    return {
        "type": "function",
        "function": {key: value for key, value in fields.items() if value is not None},
    }


def call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def earlier_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """A client sends back what was streamed of a broken call. Refusing that would end its conversation."""
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (RecursionError, ValueError):
        value = None
    return call(call_id, name, value if isinstance(value, dict) else {"invalid_json": arguments})


def conversation(messages: Iterable[Json]) -> list[Json]:
    """The messages in a form that all templates take, and of which none drops any.

    Many take instructions only at the start, and only once, and some want the speakers to take turns.
    """
    groups: list[tuple[Json, list[str]]] = []
    for message in messages:
        if message["role"] in ("system", "developer"):
            is_at_start = not groups or groups[-1][0]["role"] == "system"
            message = message | {"role": "system" if is_at_start else "user"}
        last = groups[-1][0] if groups else {}
        if message["role"] in ("system", "user") and all(
            message.get(key) == last.get(key) for key in ("role", "name")
        ):
            groups[-1][1].append(message["content"])
        else:
            groups.append((message, [message["content"]]))
    if not groups:
        raise ValueError("messages: expected at least one")
    return [message | {"content": "\n\n".join(texts)} for message, texts in groups]
