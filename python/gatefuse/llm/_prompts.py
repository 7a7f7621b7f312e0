"""The kinds of prompt, their ids, and the context that they must fit."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any, TypeAlias

from gatefuse._advice import AdvisedError
from gatefuse.llm._messages import Message, TemplateOptions, require_prompt_size
from gatefuse.llm._settings import as_count
from gatefuse.llm._tokenizer import Tokenizer
from gatefuse.llm._tools import Toolset

Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]

_COUNTED_PAST = 4096  # for the message, so many tokens are counted beyond those that fit
_UNLIKE_ANY_TEXT = "\ue000"


class PromptTooLong(AdvisedError):
    pass


def as_prompts(given: Prompt | Iterable[Prompt]) -> tuple[list[Any], bool]:
    """The prompts, and whether that is one which was not in a list."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given], True
    items = list(given)
    is_one = bool(items) and isinstance(items[0], Mapping | Integral)
    return [items] if is_one else items, is_one


class Question:
    """A prompt of any kind. It has `messages`, unless it is continued as it is."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        raw: bool = False,
        system: str | None = None,
        template_options: TemplateOptions | None = None,
        tools: Toolset | None = None,
    ) -> None:
        if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
            expected = "a string, a list of messages or a list of token ids"
            raise ValueError(f"prompt: expected {expected}, got {type(prompt).__name__}")
        self._tokenizer, self._options = tokenizer, template_options
        self.tools = tools or Toolset()
        self._prompt: str | list[Any] = prompt if isinstance(prompt, str) else list(prompt)
        self.messages: list[Message] = []
        if isinstance(prompt, str):
            self.messages = [] if raw else [{"role": "user", "content": prompt}]
        elif self._prompt and isinstance(self._prompt[0], Mapping):
            self.messages = list[Any](self._prompt)
            if raw:
                raise AdvisedError("prompt: messages need the chat template", "leave out $raw")

        if template_options and not self.messages:
            raise ValueError("template_options: a raw prompt has no template")
        if self.tools.offered and not self.messages:
            raise ValueError("tools: a raw prompt has no place for them")
        if system is None:
            return
        if not self.messages:
            raise AdvisedError("system: a raw prompt has no place for it", "leave out $system or $raw")
        if self.messages[0].get("role") == "system":
            raise AdvisedError("system: the messages begin with one already", "leave out $system")
        self.messages.insert(0, {"role": "system", "content": system})

    def ids(self) -> Iterator[int]:
        if self.messages:
            return self._tokenizer._chat_ids(self.messages, True, self._options, self.tools.offered)
        if not isinstance(self._prompt, str):
            return (as_count("prompt", number, 0, len(self._tokenizer) - 1) for number in self._prompt)
        ids = self._tokenizer._text_ids(self._prompt)
        require_prompt_size([self._prompt])
        return ids

    def resume_points(self, ids: Sequence[int]) -> list[int]:
        """Where later prompts will probably leave these ids. A recurrent state cannot rewind to there.

        The next turn shares all messages, but many templates then rewrite the opening of this answer. Another
        conversation shares the system message and the tools.
        """
        others = [self.messages] if self.messages else []
        if self.messages and self.messages[0]["role"] == "system":
            others.append([self.messages[0], {"role": "user", "content": _UNLIKE_ANY_TEXT}])
        elif self.tools.offered:
            others.append([{"role": "user", "content": _UNLIKE_ANY_TEXT}])
        points = set()
        for messages in others:
            with contextlib.suppress(AdvisedError):  # if the template refuses these, only time is lost
                other = self._tokenizer._chat_ids(messages, False, self._options, self.tools.offered)
                points.add(_shared_length(other, ids[:-1]))
        return sorted(points - {0})


def _shared_length(first: Iterable[int], second: Iterable[int]) -> int:
    length = 0
    for own, other in zip(first, second, strict=False):
        if own != other:
            break
        length += 1
    return length


@dataclass(frozen=True)
class Room:
    context: int
    trained: int

    def fitting(self, tokens: Iterator[int]) -> list[int]:
        """A prompt that is far too long is refused before all of it is tokenized."""
        ids = list(islice(tokens, self.context + _COUNTED_PAST))
        if not ids:
            raise ValueError("prompt: expected at least one token, got none")
        if len(ids) <= self.context:
            return ids
        count = len(ids) if next(tokens, None) is None else f"more than {len(ids)}"
        advice = "shorten it, since that is all that the model was trained for"
        if self.context < self.trained:
            advice = f"shorten it, or raise $context up to the trained {self.trained}"
        raise PromptTooLong(f"prompt: it has {count} tokens, and the context holds {self.context}", advice)
