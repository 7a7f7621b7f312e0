"""Takes a request from its arrival to its end: the key, the queue, the work, and whatever goes wrong."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from gatefuse._advice import Advised
from gatefuse.llm import Model, Reply
from gatefuse.llm._prompts import PromptTooLong
from gatefuse.serve._bodies import Bodies, Body, parsed
from gatefuse.serve._delivery import Delivery
from gatefuse.serve._dialect import Choice, Generation, Query
from gatefuse.serve._guard import Keys
from gatefuse.serve._metrics import Metrics
from gatefuse.serve._wire import Json, Refusal, json_response

_THREADS = 3  # a long prompt leaves the others free, and more would only take turns from the event loop
_LEFT = 499  # as proxies count a client that left

_Result = TypeVar("_Result")
_log = logging.getLogger("gatefuse.serve")


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    # The advice is for whoever runs the model.
    message = error.args[0] if isinstance(error, Advised) else str(error)
    if isinstance(error, PromptTooLong):
        return Refusal(400, f"prompt is too long:{message.partition(':')[2]}", code="context_length_exceeded")
    if isinstance(error, ValueError):
        return Refusal(400, message)
    _log.error("a request failed", exc_info=error)
    return Refusal(500, message or type(error).__name__)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@dataclass
class Exchange:
    """One request that was let in. What is entered into `held` lasts until it ends."""

    cache_group: int
    delivery: Delivery
    held: contextlib.ExitStack


class Service:
    def __init__(self, model: Model, name: str, keys: Keys, queue: int) -> None:
        self.model, self.name, self.keys = model, name, keys
        self.metrics = Metrics(lambda: model.statistics() | {"open": self._open})
        self._open, self._most_open = 0, model.sequences + queue
        self.bodies = Bodies()
        self._threads = ThreadPoolExecutor(_THREADS, "gatefuse-prepare")

    async def in_thread(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        if self._open + count > self._most_open:
            problem = f"the queue is full, since the server takes {self._most_open} answers at a time"
            raise Refusal(429, problem, code="rate_limit_exceeded")
        self._open += count
        try:
            yield
        finally:
            self._open -= count

    async def answer(self, query: Query, exchange: Exchange) -> Json | None:
        generation = await self.in_thread(query.generation)
        count = len(generation.prompts) * generation.copies
        if count > self._most_open:  # so waiting would not help
            raise Refusal(400, f"n: the server takes at most {self._most_open} answers at a time", "n")
        exchange.held.enter_context(self.places(count - 1))
        # If the client leaves meanwhile, these are dropped, which ends them too.
        replies = await self.in_thread(self._start, generation, exchange.cache_group)
        choices = [Choice(index, exchange.held.enter_context(one)) for index, one in enumerate(replies)]
        writer = query.writer(choices, self.name, self.model.tokenizer)
        if not query.stream:
            return await exchange.delivery.whole(writer)
        await exchange.delivery.stream(writer)
        return None

    def _start(self, generation: Generation, cache_group: int) -> list[Reply]:
        replies, options = list[Reply](), generation.options
        with contextlib.ExitStack() as started:
            for prompt in generation.prompts:
                streams = self.model._streams(prompt, cache_group=cache_group, **options)
                replies += map(started.enter_context, islice(streams, generation.copies))
            started.pop_all()
        return replies


@dataclass
class Endpoint(Generic[Body]):
    """An ASGI application for one kind of body. `handle` gives the response, unless it has streamed one."""

    service: Service
    kind: type[Body]
    handle: Callable[[Body, Exchange], Awaitable[Json | None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self.service, Request(scope, receive)
        delivery, status = Delivery(send, service.metrics), _LEFT
        try:
            with contextlib.ExitStack() as held:
                exchange = Exchange(service.keys.cache_group(request.headers), delivery, held)
                held.enter_context(service.places(1))
                body = await self._unless_left(await service.bodies.read(request, held), exchange, receive)
            if body is not None:
                await json_response(body)(scope, receive, send)
            status = 200
        except (ClientDisconnect, ConnectionError):
            pass
        except Exception as error:
            refusal = _as_refusal(error)
            status = refusal.status
            await delivery.refuse(refusal, scope, receive)
        finally:
            service.metrics.requests.labels(status).inc()

    async def _unless_left(self, data: bytes, exchange: Exchange, receive: Receive) -> Json | None:
        async def handled() -> Json | None:
            return await self.handle(await self.service.in_thread(parsed, self.kind, data), exchange)

        work = asyncio.ensure_future(handled())
        watchers = [asyncio.ensure_future(one) for one in (_departure(receive), exchange.delivery.watch())]
        try:
            await asyncio.wait([work, *watchers], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        finally:
            for task in (work, *watchers):
                task.cancel()
            await asyncio.gather(work, *watchers, return_exceptions=True)
