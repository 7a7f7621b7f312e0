"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from gatefuse.llm import CallPiece, Tokenizer
from gatefuse.llm._reader import AnyPiece
from gatefuse.serve._bodies import Fields, Items, Text, Unsupported
from gatefuse.serve._dialect import (
    Choice,
    Effort,
    Generation,
    SingleQuery,
    Stops,
    Writer,
    call,
    conversation,
    function,
)
from gatefuse.serve._wire import Json, Refusal, named_event, new_id

_STOP_REASONS = {
    "stop": "stop_sequence",
    "tool_calls": "tool_use",
    "max_tokens": "max_tokens",
    "context": "model_context_window_exceeded",
}


class _TextBlock(Fields):
    type: Literal["text"]
    text: str


class _ThinkingBlock(Fields):
    type: Literal["thinking"]
    thinking: str


class _CallBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = ""
    is_error: bool = False


_Block = Annotated[_TextBlock | _ThinkingBlock | _CallBlock | _ResultBlock, Field(discriminator="type")]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[_Block],
        BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
    ]

    def translated(self) -> Iterator[Json]:
        """Each result is a message of its own."""
        if not self.content and self.role != "assistant":
            raise ValueError(f"messages: one of the role {self.role} needs a content")
        texts, thoughts, calls, is_answer = [], [], [], self.role == "assistant"
        for block in self.content:
            if isinstance(block, _TextBlock):
                texts.append(block.text)
            elif isinstance(block, _ThinkingBlock) and is_answer:
                thoughts.append(block.thinking)
            elif isinstance(block, _CallBlock) and is_answer:
                calls.append(call(block.id, block.name, block.input))
            elif isinstance(block, _ResultBlock) and not is_answer:
                content = f"Error: {block.content}" if block.is_error else block.content
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            else:
                raise ValueError(f"messages: one of the role {self.role} cannot hold a {block.type} block")
        if texts or is_answer:
            more = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
            yield {"role": self.role, "content": "\n".join(texts)} | {
                key: more[key] for key in more if more[key]
            }


class _Tool(Fields):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] = Field(default_factory=list)

    def translated(self) -> Json:
        examples = [f"Example input: {json.dumps(one, ensure_ascii=False)}" for one in self.input_examples]
        return function(self.name, "\n".join(filter(None, (self.description, *examples))), self.input_schema)


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translated(self) -> str | Json:
        if self.type == "tool":
            return function(self.name, None, None)
        return "required" if self.type == "any" else self.type


class _Thinking(Fields):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"]
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputOptions(Fields):
    effort: Effort | None = None
    format: _Format | None = None


class CountQuery(SingleQuery):
    messages: Items[_Message]
    system: Text = ""
    max_tokens: int | None = None
    stop_sequences: Stops | None = None
    thinking: _Thinking = _Thinking(type="disabled")
    output_config: _OutputOptions = _OutputOptions()
    output_format: _Format | None = None  # where the beta had it
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()

    container: Unsupported = None
    mcp_servers: Unsupported = None

    def generation(self) -> Generation:
        messages = [one for message in self.messages for one in message.translated()]
        if not messages:
            raise ValueError("messages: expected at least one")
        system = [{"role": "system", "content": self.system}] if self.system else []
        form, thinks = self.output_config.format or self.output_format, self.thinking.type != "disabled"
        switches = {"enable_thinking": True, "thinking": True} if thinks else {}
        options = self.options(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            reasoning_effort=self.output_config.effort if thinks else "none",
            template_options=switches | (self.chat_template_kwargs or {}),
            json_schema=form and form.definition,
            tools=[tool.translated() for tool in self.tools],
            tool_choice=self.tool_choice.translated(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
        )
        return Generation([conversation(system + messages)], options)

    def writer(self, choices: Sequence[Choice], model: str, tokenizer: Tokenizer) -> Writer:
        return _Writer(choices, model, tokenizer, shows_thinking=self.thinking.display != "omitted")


class MessageQuery(CountQuery):
    max_tokens: int

    def generation(self) -> Generation:
        if self.messages and self.messages[-1].role == "assistant":
            raise ValueError("messages: the last is the assistant's, and continuing it is not supported")
        return super().generation()


def _empty_block(piece: AnyPiece) -> Json:
    if isinstance(piece, CallPiece):
        return {
            "type": "tool_use",
            "id": piece.id,
            "name": piece.name,
            "input": {},
            "caller": {"type": "direct"},
        }
    if piece.thinking:
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": "", "citations": None}


def _whole_block(piece: AnyPiece) -> Json:
    if isinstance(piece, CallPiece):
        return _empty_block(piece) | {"input": json.loads(piece.arguments)}
    return _empty_block(piece) | {"thinking" if piece.thinking else "text": piece.text}


def _delta(piece: AnyPiece) -> Json:
    if isinstance(piece, CallPiece):
        return {"type": "input_json_delta", "partial_json": piece.arguments}
    if piece.thinking:
        return {"type": "thinking_delta", "thinking": piece.text}
    return {"type": "text_delta", "text": piece.text}


class _Writer(Writer):
    def __init__(
        self, choices: Sequence[Choice], model: str, tokenizer: Tokenizer, shows_thinking: bool
    ) -> None:
        super().__init__(choices, model, tokenizer)
        self._choice, self._shows_thinking = choices[0], shows_thinking
        self._block: Json | None = None  # that is under way, as it began
        self._index = 0

    def whole(self) -> Json:
        content = [_whole_block(piece) for piece in self._shown(self._choice.whole_pieces())]
        return self._message() | self._stop() | {"content": content}

    def opening(self) -> bytes:
        return named_event({"type": "message_start", "message": self._message()})

    def pieces(self, choice: Choice, pieces: Sequence[AnyPiece]) -> bytes:
        data = b""
        for piece in self._shown(pieces):
            if (block := _empty_block(piece)) != self._block:
                data += self.ending(choice)
                data += named_event(
                    {"type": "content_block_start", "index": self._index, "content_block": block}
                )
                self._block = block
            data += named_event({"type": "content_block_delta", "index": self._index, "delta": _delta(piece)})
        return data

    def ending(self, choice: Choice) -> bytes:
        if self._block is None:
            return b""
        self._block, self._index = None, self._index + 1
        return named_event({"type": "content_block_stop", "index": self._index - 1})

    def closing(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return named_event(delta) + named_event({"type": "message_stop"})

    def failure(self, refusal: Refusal) -> bytes:
        return named_event(refusal.for_anthropic())

    def _shown(self, pieces: Sequence[AnyPiece]) -> list[AnyPiece]:
        return [one for one in pieces if self._shows_thinking or not one.thinking]

    def _message(self) -> Json:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "usage": self._usage() | {"service_tier": None, "cache_creation": None, "inference_geo": None},
            **dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container")),
        }

    def _stop(self) -> Json:
        reply = self._choice.reply
        reason = _STOP_REASONS.get(reply.ending or "", "end_turn")
        return {
            "stop_reason": reason,
            "stop_sequence": reply.stop_string,
            "stop_details": None,
            "container": None,
        }

    def _usage(self) -> Json:
        reply = self._choice.reply
        return {
            "input_tokens": self._choice.prompt_tokens - reply.cached_tokens,  # here, only those not cached
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(reply.ids),
            "output_tokens_details": {"thinking_tokens": self._choice.thinking_tokens},
            "server_tool_use": None,
        }
