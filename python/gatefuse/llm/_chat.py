"""A conversation, which keeps its cache between turns."""

from collections.abc import Callable, Iterator
from typing import Any

from gatefuse.llm._generation import Job, Settings, require_room, shared_length
from gatefuse.llm._model import Model
from gatefuse.llm._reply import Piece, Reply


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
        chosen = Settings(**settings)
        question = {"role": "user", "content": text}
        # A message that can never fit must not cost the turns before it.
        alone = self._model.tokenizer.encode_chat([*self.messages[: self._first_turn()], question])
        require_room(alone, self._model.context)
        self._model.tokenizer.encode_chat([*self.messages, question])  # the template may refuse
        answer = {"role": "assistant", "content": ""}
        self.messages += [question, answer]
        job = self._job(Reply(), chosen)
        pieces = self._model._pieces(job.reply, job.ids, self._tokens(job, chosen), raw=False)

        def remembered() -> Iterator[Piece]:
            for piece in pieces:
                answer["content"] = job.reply.text
                yield piece

        job.reply._pieces = remembered()
        return job.reply

    def _first_turn(self) -> int:
        return int(bool(self.messages) and self.messages[0]["role"] == "system")

    def _has_older_turns(self) -> bool:
        return len(self.messages) - self._first_turn() > 2

    def _job(self, reply: Reply, settings: Settings) -> Job:
        """For the rest of the last answer."""
        encode, context = self._model.tokenizer.encode_chat, self._model.context
        ids, dropped = encode(self.messages[:-1]) + reply.ids, 0
        # Dropping costs a new prefill, so it makes room for more than the next token.
        while self._has_older_turns() and len(ids) > (context * 3 // 4 if dropped else context):
            del self.messages[self._first_turn() : self._first_turn() + 2]
            ids, dropped = encode(self.messages[:-1]) + reply.ids, dropped + 1
        if dropped and self._on_drop is not None:
            self._on_drop(dropped)
        budget = None if settings.max_tokens is None else settings.max_tokens - len(reply.ids)
        stable = shared_length(encode(self.messages[:-1], opens_answer=False), ids[:-1])
        return Job(ids, settings.sampling(), budget, reply, stable)

    def _tokens(self, job: Job, settings: Settings) -> Iterator[int]:
        while len(job.ids) <= self._model.context:
            job.reply.ending = None
            yield from (token for _, token in self._model._scheduler.run([job]))
            if job.reply.ending != "context":
                return
            job = self._job(job.reply, settings)
