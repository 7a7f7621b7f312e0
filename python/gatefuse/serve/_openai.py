"""What OpenAI's dialects have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from pydantic import Field

from gatefuse.llm import LogProbability, Tokenizer
from gatefuse.llm._tools import function_of
from gatefuse.serve._bodies import Fields, Items
from gatefuse.serve._dialect import MOST_CHOICES, Choice, Query, Stops, Writer
from gatefuse.serve._wire import Json, Refusal, event, new_id

_FINISH_REASONS = {"tool_calls": "tool_calls", "max_tokens": "length", "context": "length"}
_LEAST_LOG_PROBABILITY = -9999.0  # JSON has no infinity


def token_entry(tokenizer: Tokenizer, number: int, value: float) -> Json:
    # A model may have more rows of logits than its vocabulary has tokens.
    data = tokenizer._vocabulary.bytes_of(number) if number < len(tokenizer) else b""
    text = data.decode(errors="backslashreplace")
    return {"token": text, "logprob": max(value, _LEAST_LOG_PROBABILITY), "bytes": list(data)}


def token_entries(tokenizer: Tokenizer, tokens: Iterable[LogProbability]) -> list[Json]:
    return [
        token_entry(tokenizer, number, value)
        | {"top_logprobs": [token_entry(tokenizer, *other) for other in likeliest.items()]}
        for number, value, likeliest in tokens
    ]


def schema_of(kind: str, schema: Json | None) -> Json | None:
    if kind == "json_schema" and schema is None:
        raise ValueError("the format json_schema needs a schema")
    if kind == "json_object" and schema is None:
        return {"type": "object"}
    return None if kind == "text" else schema


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[Json]

    def among(self, tools: Sequence[Json]) -> list[Json]:
        names = {function_of(tool, "tool_choice")["name"] for tool in self.tools}
        if unknown := names - {tool["function"]["name"] for tool in tools}:
            raise ValueError(f"tool_choice: expected some of the tools, got {min(unknown)!r}")
        return [tool for tool in tools if tool["function"]["name"] in names]


class _NamedSchema(Fields):
    definition: Json = Field(alias="schema")


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    definition: Json | None = Field(default=None, alias="schema")  # where llama-server's clients put it


class _StreamOptions(Fields):
    include_usage: bool = False


class ChoicesQuery(Query):
    """Chat completions and completions."""

    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: Stops | None = None
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    stream_options: _StreamOptions = _StreamOptions()

    def options(self, **more: object) -> Json:
        form = self.response_format
        schema = schema_of(form.type, form.json_schema.definition if form.json_schema else form.definition)
        return super().options(stop=self.stop, json_schema=schema, **more)


class ChoicesWriter(Writer):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(
        self, query: ChoicesQuery, choices: Sequence[Choice], model: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(choices, model, tokenizer)
        self._copies, self._tells_usage = query.n, query.stream_options.include_usage
        kind = self.chunk_kind if query.stream else self.whole_kind
        self._head: Json = {
            "id": new_id(self.id_prefix),
            "object": kind,
            "created": self.created,
            "model": model,
        }
        if query.stream and self._tells_usage:
            self._head["usage"] = None

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...
    @abstractmethod
    def probabilities(self, choice: Choice, tokens: Sequence[LogProbability]) -> Json: ...

    def chunk(self, choice: Choice, fields: Json, has_tokens: bool = True, is_last: bool = False) -> bytes:
        return event({**self._head, "choices": [self._choice(choice, fields, has_tokens, is_last)]})

    def whole(self) -> Json:
        choices = [self._choice(choice, self.whole_choice(choice), is_last=True) for choice in self.choices]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def closing(self) -> bytes:
        usage = event({**self._head, "choices": [], "usage": self._usage()}) if self._tells_usage else b""
        return usage + b"data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> bytes:
        return event(refusal.for_openai())

    def _choice(self, choice: Choice, fields: Json, has_tokens: bool = True, is_last: bool = False) -> Json:
        tokens = choice.new_probabilities() if has_tokens else []
        return {
            "index": choice.index,
            "logprobs": self.probabilities(choice, tokens) if tokens else None,
            "finish_reason": _FINISH_REASONS.get(choice.reply.ending or "", "stop") if is_last else None,
            **fields,
        }

    def _usage(self) -> Json:
        firsts = self.choices[:: self._copies]  # a prompt counts once
        prompt = sum(choice.prompt_tokens for choice in firsts)
        answer = sum(len(choice.reply.ids) for choice in self.choices)
        drafts = [choice.reply.drafts for choice in self.choices]
        accepted = sum(counts.accepted_tokens for counts in drafts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(choice.reply.cached_tokens for choice in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.thinking_tokens for choice in self.choices),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(counts.drafted_tokens for counts in drafts) - accepted,
            },
        }
