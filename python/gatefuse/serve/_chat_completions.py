"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from gatefuse.llm import CallPiece, LogProbability, Tokenizer
from gatefuse.llm._reader import AnyPiece
from gatefuse.serve._bodies import Fields, Items, Text, Unsupported, only
from gatefuse.serve._dialect import Choice, Effort, Generation, call, conversation, earlier_call, function
from gatefuse.serve._openai import AllowedTools, ChoicesQuery, ChoicesWriter, token_entries
from gatefuse.serve._wire import Json


class _Invocation(Fields):
    name: str
    arguments: str | Json


class _Call(Fields):
    id: str
    type: Literal["function"] = "function"
    function: _Invocation


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = Field(default=None, validation_alias=AliasChoices("content", "refusal"))
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Items[_Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    audio: Unsupported = None
    images: Unsupported = None  # where Ollama's clients put them
    function_call: Unsupported = None

    def translated(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"messages: one of the role {self.role} needs a content")
        if self.tool_call_id is None and self.role == "tool":
            raise ValueError("messages: one of the role tool needs a tool_call_id")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("messages: only the assistant's may have tool_calls")
        more = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [
                earlier_call(one.id, one.function.name, one.function.arguments) for one in self.tool_calls
            ],
            "tool_call_id": self.tool_call_id,
        }
        return {"role": self.role, "content": self.content or ""} | {
            key: more[key] for key in more if more[key]
        }


class _Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(Fields):
    type: Literal["function"]
    function: _Function

    def translated(self) -> Json:
        return function(self.function.name, self.function.description, self.function.parameters)


class _Allowing(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatQuery(ChoicesQuery):
    messages: Items[_Message]
    max_tokens: int | None = Field(
        default=None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: Effort | None = None
    tools: Items[_Tool] = Field(default_factory=list)
    # The model checks the other kinds.
    tool_choice: _Allowing | Json | str | None = Field(default=None, union_mode="left_to_right")
    parallel_tool_calls: bool | None = None

    modalities: Annotated[Any, only(["text"])] = None
    add_generation_prompt: Annotated[Any, only(True)] = None
    audio: Unsupported = None
    continue_final_message: Unsupported = None
    function_call: Unsupported = None
    functions: Unsupported = None
    moderation: Unsupported = None
    web_search_options: Unsupported = None

    def generation(self) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs: it needs logprobs to be true")
        tools, choice = [tool.translated() for tool in self.tools], self.tool_choice
        if isinstance(choice, _Allowing):
            tools, choice = choice.allowed_tools.among(tools), choice.allowed_tools.mode
        options = self.options(
            max_tokens=None if self.max_tokens == -1 else self.max_tokens,
            log_probabilities=self.top_logprobs if self.logprobs else None,
            reasoning_effort=self.reasoning_effort,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )
        return Generation([conversation(message.translated() for message in self.messages)], options, self.n)

    def writer(self, choices: Sequence[Choice], model: str, tokenizer: Tokenizer) -> ChoicesWriter:
        return _Writer(self, choices, model, tokenizer)


class _Writer(ChoicesWriter):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, query: ChatQuery, choices: Sequence[Choice], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(query, choices, model, tokenizer)
        self._begun_calls = set[tuple[int, int]]()

    def whole_choice(self, choice: Choice) -> Json:
        reply = choice.reply
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None, "annotations": []}
        if reply.thinking:
            message["reasoning_content"] = reply.thinking
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": [call(*one) for one in reply.tool_calls]}
        return {"message": message}

    def probabilities(self, choice: Choice, tokens: Sequence[LogProbability]) -> Json:
        return {"content": token_entries(self.tokenizer, tokens), "refusal": None}

    def opening(self) -> bytes:
        fields = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self.chunk(choice, fields, has_tokens=False) for choice in self.choices)

    def pieces(self, choice: Choice, pieces: Sequence[AnyPiece]) -> bytes:
        return b"".join([self.chunk(choice, {"delta": self._delta(choice, piece)}) for piece in pieces])

    def ending(self, choice: Choice) -> bytes:
        return self.chunk(choice, {"delta": {}}, is_last=True)

    def _delta(self, choice: Choice, piece: AnyPiece) -> Json:
        if not isinstance(piece, CallPiece):
            return {"reasoning_content" if piece.thinking else "content": piece.text}
        if (choice.index, piece.index) in self._begun_calls:
            return {"tool_calls": [{"index": piece.index, "function": {"arguments": piece.arguments}}]}
        self._begun_calls.add((choice.index, piece.index))
        return {"tool_calls": [{"index": piece.index, **call(piece.id, piece.name, piece.arguments)}]}
