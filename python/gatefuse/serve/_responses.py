"""OpenAI's /v1/responses, without its stored state."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gatefuse.llm import CallPiece, Tokenizer
from gatefuse.llm._reader import AnyPiece
from gatefuse.serve._bodies import Fields, Items, Text, Unsupported
from gatefuse.serve._dialect import (
    Choice,
    Effort,
    Generation,
    SingleQuery,
    Writer,
    conversation,
    earlier_call,
    function,
)
from gatefuse.serve._openai import AllowedTools, schema_of, token_entries
from gatefuse.serve._wire import Json, Refusal, named_event, new_id


class _Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class _Thought(Fields):
    text: str


class _Reasoning(Fields):
    type: Literal["reasoning"]
    content: Items[_Thought] = Field(default_factory=list)
    summary: Items[_Thought] = Field(default_factory=list)


class _Call(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: Text


_InputItem = Annotated[
    _Message | _Reasoning | _Call | _Result,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message", **item} if isinstance(item, dict) else item),
]
_Input = Annotated[
    Items[_InputItem],
    BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
]


class _Tool(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _NamedTool(Fields):
    type: Literal["function"]
    name: str


class _Allowing(AllowedTools):
    type: Literal["allowed_tools"]


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    definition: Json | None = Field(default=None, alias="schema")


class _TextOptions(Fields):
    format: _Format = _Format()


class _ReasoningOptions(Fields):
    effort: Effort | None = None


class ResponseQuery(SingleQuery):
    input: _Input
    instructions: str | None = None
    max_output_tokens: int | None = None
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | _Allowing = "auto"
    parallel_tool_calls: bool = True
    include: Items[str] = Field(default_factory=list)
    top_logprobs: int = 0
    metadata: Json = Field(default_factory=dict)

    background: Unsupported = None
    context_management: Unsupported = None
    conversation: Unsupported = None
    moderation: Unsupported = None
    previous_response_id: Unsupported = None
    prompt: Unsupported = None

    def generation(self) -> Generation:
        tools = [function(tool.name, tool.description, tool.parameters) for tool in self.tools]
        choice = self.tool_choice
        if isinstance(choice, _Allowing):
            tools, choice = choice.among(tools), choice.mode
        has_probabilities = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = self.options(
            max_tokens=self.max_output_tokens,
            log_probabilities=self.top_logprobs if has_probabilities else None,
            reasoning_effort=self.reasoning.effort,
            json_schema=schema_of(self.text.format.type, self.text.format.definition),
            tools=tools,
            tool_choice=choice if isinstance(choice, str) else function(choice.name, None, None),
            parallel_tool_calls=self.parallel_tool_calls,
        )
        return Generation([conversation(self._messages())], options)

    def writer(self, choices: Sequence[Choice], model: str, tokenizer: Tokenizer) -> Writer:
        return _Writer(self, choices, model, tokenizer)

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def answer() -> Json:
            """The items of one turn of the assistant make one message."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": []})
            return messages[-1]

        def add(key: str, text: str) -> None:
            answer().setdefault(key, []).append(text)

        for item in self.input:
            if isinstance(item, _Reasoning):
                if thoughts := item.content or item.summary:
                    add("reasoning_content", "\n\n".join(thought.text for thought in thoughts))
            elif isinstance(item, _Call):
                answer().setdefault("tool_calls", []).append(
                    earlier_call(item.call_id, item.name, item.arguments)
                )
            elif isinstance(item, _Result):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif item.role == "assistant":
                add("content", item.content)
            else:
                messages.append({"role": item.role, "content": item.content})
        for message in messages:
            for key in message.keys() & {"content", "reasoning_content"}:
                if isinstance(message[key], list):
                    message[key] = "\n\n".join(filter(None, message[key]))
        return messages


# For each type of item: how its id begins, and what its events and its part are called.
_NAMES = {
    "message": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "function_call": ("fc_", "function_call_arguments"),
}


@dataclass
class _Item:
    """Of the output, while it grows."""

    id: str
    kind: str
    call: CallPiece | None
    texts: list[str] = field(default_factory=list)
    probabilities: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        part = {"type": _NAMES[self.kind][1], "text": "".join(self.texts)}
        return (
            {**part, "annotations": [], "logprobs": self.probabilities[:]} if self.kind == "message" else part
        )

    def described(self, status: str) -> Json:
        head = {"id": self.id, "type": self.kind, "status": status}
        if self.call is not None:
            return head | {"call_id": self.call.id, "name": self.call.name, "arguments": "".join(self.texts)}
        own: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return {**head, **own, "content": [self.part()] if self.texts else []}


class _Writer(Writer):
    def __init__(
        self, query: ResponseQuery, choices: Sequence[Choice], model: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(choices, model, tokenizer)
        self._query, self._choice, self._id = query, choices[0], new_id("resp_")
        self._numbers = count()
        self._output: list[Json] = []
        self._item: _Item | None = None

    def whole(self) -> Json:
        self.pieces(self._choice, self._choice.whole_pieces())
        self.ending(self._choice)
        return self._response(self._status())

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def pieces(self, choice: Choice, pieces: Sequence[AnyPiece]) -> bytes:
        return b"".join([data for piece in pieces for data in self._add(piece)])

    def ending(self, choice: Choice) -> bytes:
        return b"".join(self._close(self._status()))

    def closing(self) -> bytes:
        return self._event(self._status(), response=self._response(self._status()))

    def failure(self, refusal: Refusal) -> bytes:
        error = {"code": "server_error", "message": refusal.message}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})

    def _about(self, item: _Item, name: str, /, **fields: Any) -> bytes:
        if item.call is None:
            fields["content_index"] = 0
        return self._event(name, item_id=item.id, output_index=len(self._output), **fields)

    def _add(self, piece: AnyPiece) -> Iterator[bytes]:
        if isinstance(piece, CallPiece):
            kind, text, own = "function_call", piece.arguments, piece._replace(arguments="", is_last=False)
        else:
            kind, text, own = "reasoning" if piece.thinking else "message", piece.text, None
        prefix, name = _NAMES[kind]
        if (item := self._item) is None or (item.kind, item.call) != (kind, own):
            yield from self._close("completed")
            item = self._item = _Item(new_id(prefix), kind, own)
            described = item.described("in_progress")
            yield self._event("output_item.added", output_index=len(self._output), item=described)
            if own is None:
                yield self._about(item, "content_part.added", part=item.part())
        item.texts.append(text)
        if kind == "message":
            entries = token_entries(self.tokenizer, self._choice.new_probabilities())
            item.probabilities += entries
            yield self._about(item, f"{name}.delta", delta=text, logprobs=entries)
        else:
            yield self._about(item, f"{name}.delta", delta=text)

    def _close(self, status: str) -> Iterator[bytes]:
        if (item := self._item) is None:
            return
        name, text = f"{_NAMES[item.kind][1]}.done", "".join(item.texts)
        if item.call is None:
            more = {"logprobs": item.probabilities} if item.kind == "message" else {}
            yield self._about(item, name, text=text, **more)
            yield self._about(item, "content_part.done", part=item.part())
        else:
            is_whole = any(one.id == item.call.id for one in self._choice.reply.tool_calls)
            status = "completed" if is_whole else "incomplete"
            yield self._about(item, name, name=item.call.name, arguments=text)
        yield self._event("output_item.done", output_index=len(self._output), item=item.described(status))
        self._output.append(item.described(status))
        self._item = None

    def _status(self) -> str:
        return "incomplete" if self._choice.reply.ending in ("max_tokens", "context") else "completed"

    def _usage(self) -> Json:
        choice = self._choice
        return {
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {"cached_tokens": choice.reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(choice.reply.ids),
            "output_tokens_details": {"reasoning_tokens": choice.thinking_tokens},
            "total_tokens": choice.prompt_tokens + len(choice.reply.ids),
        }

    def _response(self, status: str) -> Json:
        query, settings = self._query, self._choice.reply._settings
        echoed = {"instructions", "max_output_tokens", "metadata", "top_logprobs"}
        return {
            "id": self._id,
            "object": "response",
            "model": self.model,
            "status": status,
            "created_at": self.created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": None if status == "in_progress" else self._usage(),
            **query.model_dump(include=echoed | {"tools", "tool_choice", "parallel_tool_calls"}),
            "text": query.text.model_dump(by_alias=True, exclude_none=True),
            "reasoning": {"effort": query.reasoning.effort, "summary": None},
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "presence_penalty": settings.presence_penalty,
            "frequency_penalty": settings.frequency_penalty,
            "truncation": "disabled",
            "service_tier": "default",
            "store": False,
            "background": False,
            **dict.fromkeys(("error", "previous_response_id", "max_tool_calls")),
            **dict.fromkeys(("prompt_cache_key", "safety_identifier")),
        }
