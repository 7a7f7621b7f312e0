"""A prompt's ids, and the context that they need."""

from collections.abc import Iterator
from itertools import islice

from gatefuse._advice import AdvisedError
from gatefuse._vocabulary import Metadata
from gatefuse.llm._tokenizer import Tokenizer, require_prompt_size

_DEFAULT_CONTEXT = 8192
_ANSWER_ROOM = 2048  # a prompt that leaves less of the default context for its answer gets a longer one
_COUNTED_PAST = 4096  # for the message, so many tokens are counted beyond those that fit


def prompt_ids(tokenizer: Tokenizer, prompt: str, raw: bool, system: str | None) -> Iterator[int]:
    if raw and system is not None:
        raise AdvisedError("system: a raw prompt has no place for it", "leave out $system or $raw")
    if raw:
        ids = tokenizer._text_ids(prompt)
        require_prompt_size([prompt])
        return ids
    opening = [] if system is None else [{"role": "system", "content": system}]
    return tokenizer._chat_ids([*opening, {"role": "user", "content": prompt}])


class Room:
    """The context that a model may have: the one that the caller gave, or any up to the trained length."""

    def __init__(self, metadata: Metadata, given: int | None) -> None:
        # The decoder refuses a file that lacks the key.
        trained = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        self.trained = trained if isinstance(trained, int) and trained > 0 else _DEFAULT_CONTEXT
        self.first = given or min(self.trained, _DEFAULT_CONTEXT)
        self.most = given or self.trained

    def fitting(self, tokens: Iterator[int]) -> list[int]:
        """A prompt that is far too long is refused before all of it is tokenized."""
        ids = list(islice(tokens, self.most + _COUNTED_PAST))
        if not ids:
            raise ValueError("prompt: expected at least one token, got none")
        if len(ids) <= self.most:
            return ids
        count = len(ids) if next(tokens, None) is None else f"more than {len(ids)}"
        advice = "shorten it, since that is all that the model was trained for"
        if self.most < self.trained:
            advice = f"shorten it, or raise $context up to the trained {self.trained}"
        raise AdvisedError(f"prompt: it has {count} tokens, and the context holds {self.most}", advice)

    def choices(self, context: int, prompt: int, max_tokens: int | None) -> list[int]:
        """The contexts for a prompt, from the best to the least that serves. The last may be today's."""
        answer = _ANSWER_ROOM if max_tokens is None else min(max_tokens, _ANSWER_ROOM)
        if prompt + answer <= context:
            return [context]
        # With some to spare, a slightly longer prompt does not load the model once more.
        wanted = (prompt + 2 * _ANSWER_ROOM, prompt + answer, prompt)
        return sorted({max(context, min(size, self.most)) for size in wanted}, reverse=True)
