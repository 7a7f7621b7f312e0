"""A conversation, whose earlier turns stay in the model's cache."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from gatefuse._advice import AdvisedError
from gatefuse.llm._messages import TemplateOptions
from gatefuse.llm._model import Model
from gatefuse.llm._prompts import Question
from gatefuse.llm._reply import Reply
from gatefuse.llm._requests import Request

Messages = list[dict[str, Any]]


class Chat:
    """`messages` holds the conversation. When the context fills, the oldest turns are dropped from it, and
    `on_drop` is told how many. A model serves any number of chats at once."""

    def __init__(
        self, model: Model, *, system: str | None = None, on_drop: Callable[[int], object] | None = None
    ) -> None:
        self.messages: Messages = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        self._model = model
        self._on_drop = on_drop
        self._reply: weakref.ref[Reply] | None = None

    def send(self, text: str, *, template_options: TemplateOptions | None = None, **settings: Any) -> Reply:
        """The reply, with the options of `Model.stream`. As much of it as is read is remembered, and the next
        message ends it."""
        model, options = self._model, template_options
        chosen = model._settings(settings)
        message, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        # A message that can never fit must not cost the turns before it.
        model._room.fitting(self._question([*self.messages[: self._first_turn()], message], options).ids())
        self._end_reply()
        try:
            prompt = self._prompt([*self.messages, message], 0, options)
        except AdvisedError:
            # Some templates refuse a turn that was stopped before any answer.
            if self.messages[-1:] != [answer]:
                raise
            prompt = self._prompt([*self.messages[:-2], message], 0, options)
        question = self._question(self.messages, options)
        self.messages.append(answer)

        def remember(piece: str) -> None:
            answer["content"] += piece

        def go_on(answered: list[int]) -> Request | None:
            """An answer that fills the context goes on, if older turns can make room for it."""
            ids = self._prompt(self.messages[:-1], len(answered), options) + answered
            shorter = self._question(self.messages, options)
            self.messages.append(answer)
            if len(ids) > model.context:
                return None
            budget = None if chosen.max_tokens is None else chosen.max_tokens - len(answered)
            return model._request(shorter, ids, replace(chosen, max_tokens=budget), answered=len(answered))

        request = model._request(question, prompt, chosen)
        reply = Reply(request, model._reader(question, prompt, chosen), chosen, remember, go_on)
        self._reply = weakref.ref(reply)
        return reply

    def clear(self) -> None:
        """Forgets all but the system message."""
        self._end_reply()
        del self.messages[self._first_turn() :]

    def _end_reply(self) -> None:
        if self._reply is not None and (reply := self._reply()) is not None:
            reply._abandon("the chat has been given other work since this reply began")

    def _first_turn(self) -> int:
        return int(bool(self.messages) and self.messages[0]["role"] == "system")

    def _question(self, messages: Messages, options: TemplateOptions | None) -> Question:
        return Question(self._model.tokenizer, messages, template_options=options)

    def _prompt(self, messages: Messages, answered: int, options: TemplateOptions | None) -> list[int]:
        """Keeps as many of the messages as fit beside so many tokens of an answer, and gives their ids."""
        tokenizer, first, dropped = self._model.tokenizer, self._first_turn(), 0
        ids, room = tokenizer.encode_chat(messages, template_options=options), self._model.context - answered
        while len(ids) > room and len(messages) - first > 1:
            # Dropping costs a new prefill, so it makes room for more than the next token.
            room = self._model.context * 3 // 4 - answered
            # The template renders only whole conversations, so its own tokens are shared out evenly.
            sizes = [
                len(tokenizer.encode(one.get("content") or "", False, control=False)) for one in messages
            ]
            framing = max(len(ids) - sum(sizes), 0) / len(messages)
            later_turns = [at for at in range(first + 1, len(messages)) if messages[at]["role"] == "user"]
            excess, end = float(len(ids) - room), first
            for start, end in pairwise([first, *later_turns]):
                excess -= sum(sizes[start:end]) + (end - start) * framing
                dropped += 1
                if excess <= 0:
                    break
            messages = messages[:first] + messages[end:]
            ids = tokenizer.encode_chat(messages, template_options=options)
        self.messages[:] = messages
        if dropped and self._on_drop is not None:
            self._on_drop(dropped)
        return ids
