"""A conversation, which keeps its cache between turns."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from gatefuse._advice import AdvisedError
from gatefuse.llm._generation import Job, Outcome, shared_length
from gatefuse.llm._model import Model
from gatefuse.llm._reply import Reply
from gatefuse.llm._settings import Settings


class Chat:
    """`messages` holds the conversation. When the context fills, the oldest turns are dropped from it, and
    `on_drop` is told how many."""

    def __init__(
        self, model: Model, *, system: str | None = None, on_drop: Callable[[int], object] | None = None
    ) -> None:
        self.messages: list[dict[str, str]] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        self._model = model
        self._on_drop = on_drop

    def send(self, text: str, **settings: Any) -> Reply:
        """The reply, with the settings of `Model.stream`. As much of it as is iterated over is remembered."""
        model = self._model
        chosen = replace(model._defaults, **settings)
        question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        # A message that can never fit must not cost the turns before it.
        alone = model._room.fitting(
            model.tokenizer._chat_ids([*self.messages[: self._first_turn()], question])
        )
        model._make_room(len(alone), chosen.max_tokens)
        try:
            prompt = self._prompt([*self.messages, question], 0)
        except AdvisedError:
            # Some templates refuse a turn that was stopped before any answer.
            if self.messages[-1:] != [answer]:
                raise
            prompt = self._prompt([*self.messages[:-2], question], 0)
        self.messages.append(answer)

        def remember(piece: str) -> None:
            answer["content"] += piece

        outcome = Outcome()
        return Reply(
            self._tokens(prompt, chosen, outcome), outcome, model._reader(prompt, raw=False), remember
        )

    def clear(self) -> None:
        """Forgets all but the system message."""
        del self.messages[self._first_turn() :]

    def _first_turn(self) -> int:
        return int(bool(self.messages) and self.messages[0]["role"] == "system")

    def _prompt(self, messages: list[dict[str, str]], answered: int) -> list[int]:
        """Keeps as many of the messages as fit beside so many tokens of an answer, and gives their ids."""
        tokenizer, first, dropped = self._model.tokenizer, self._first_turn(), 0
        ids, room = tokenizer.encode_chat(messages), self._model.context - answered
        while len(ids) > room and len(messages) - first > 2:
            # Dropping costs a new prefill, so it makes room for more than the next token.
            room = self._model.context * 3 // 4 - answered
            # The template renders only whole conversations, so its own tokens are shared out evenly.
            sizes = [len(tokenizer.encode(message["content"], False, control=False)) for message in messages]
            framing = max(len(ids) - sum(sizes), 0) / len(messages)
            excess, end = float(len(ids) - room), first
            while excess > 0 and len(messages) - end > 2:
                excess -= sizes[end] + sizes[end + 1] + 2 * framing
                end += 2
            messages, dropped = messages[:first] + messages[end:], dropped + (end - first) // 2
            ids = tokenizer.encode_chat(messages)
        self.messages[:] = messages
        if dropped and self._on_drop is not None:
            self._on_drop(dropped)
        return ids

    def _tokens(self, prompt: list[int], settings: Settings, outcome: Outcome) -> Iterator[int]:
        """An answer that fills the context goes on, if older turns can make room for it."""
        model, answered = self._model, list[int]()
        while len(prompt) + len(answered) <= model.context:
            budget = None if settings.max_tokens is None else settings.max_tokens - len(answered)
            job = Job(prompt + answered, settings.sampling(), budget, outcome, self._stable(prompt))
            outcome.ending = None
            yield from model._tokens([job], is_quiet=bool(answered))
            if outcome.ending != "context":
                return
            answered, answer = job.ids[len(prompt) :], self.messages[-1]
            prompt = self._prompt(self.messages[:-1], len(answered))
            self.messages.append(answer)
        outcome.ending = "context"

    def _stable(self, prompt: list[int]) -> int:
        """Only a recurrent state, which cannot rewind, needs to know where the next prompt will differ."""
        if not self._model._scheduler.is_recurrent:
            return 0
        return shared_length(
            self._model.tokenizer.encode_chat(self.messages[:-1], opens_answer=False), prompt[:-1]
        )
