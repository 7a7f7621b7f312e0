"""OpenAI's /v1/completions, which continues texts or token ids as they are."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from gatefuse.llm import LogProbability, Tokenizer
from gatefuse.llm._reader import AnyPiece
from gatefuse.serve._bodies import Unsupported, only
from gatefuse.serve._dialect import MOST_CHOICES, Choice, Generation
from gatefuse.serve._openai import ChoicesQuery, ChoicesWriter, token_entries
from gatefuse.serve._wire import Json


def _is_prompt(given: object) -> bool:
    return isinstance(given, str) or (isinstance(given, list) and set(map(type, given)) <= {int})


class CompletionQuery(ChoicesQuery):
    prompt: Any
    max_tokens: int = Field(default=16, validation_alias=AliasChoices("max_tokens", "n_predict"))
    logprobs: int | None = None

    best_of: Annotated[Any, only(1)] = None
    echo: Unsupported = None
    suffix: Unsupported = None

    def generation(self) -> Generation:
        prompts = (
            self.prompt if isinstance(self.prompt, list) and not _is_prompt(self.prompt) else [self.prompt]
        )
        if len(prompts) * self.n > MOST_CHOICES:
            raise ValueError(f"prompt: expected at most {MOST_CHOICES} answers to all of them together")
        if not all(map(_is_prompt, prompts)):
            raise ValueError("prompt: expected a string, a list of token ids, or a list of either")
        max_tokens = None if self.max_tokens == -1 else self.max_tokens
        options = self.options(raw=True, max_tokens=max_tokens, log_probabilities=self.logprobs)
        return Generation(prompts, options, self.n)

    def writer(self, choices: Sequence[Choice], model: str, tokenizer: Tokenizer) -> ChoicesWriter:
        return _Writer(self, choices, model, tokenizer)


class _Writer(ChoicesWriter):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, query: ChoicesQuery, choices: Sequence[Choice], model: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(query, choices, model, tokenizer)
        self._characters = [0] * len(choices)

    def whole_choice(self, choice: Choice) -> Json:
        return {"text": choice.reply.text}

    def probabilities(self, choice: Choice, tokens: Sequence[LogProbability]) -> Json:
        entries, offsets = token_entries(self.tokenizer, tokens), []
        for entry in entries:
            offsets.append(self._characters[choice.index])
            # A character counts with its first byte.
            self._characters[choice.index] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {one["token"]: one["logprob"] for one in (*entry["top_logprobs"], entry)} for entry in entries
            ],
            "text_offset": offsets,
        }

    def opening(self) -> bytes:
        return b""

    def pieces(self, choice: Choice, pieces: Sequence[AnyPiece]) -> bytes:
        return self.chunk(choice, {"text": "".join([one.text for one in pieces])})

    def ending(self, choice: Choice) -> bytes:
        return self.chunk(choice, {"text": ""}, is_last=True)
