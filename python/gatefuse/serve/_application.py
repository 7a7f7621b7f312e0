"""The server's routes."""

import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gatefuse.llm import Model
from gatefuse.llm._settings import as_count
from gatefuse.serve import _tokens
from gatefuse.serve._anthropic import CountQuery, MessageQuery
from gatefuse.serve._bodies import Body
from gatefuse.serve._chat_completions import ChatQuery
from gatefuse.serve._completions import CompletionQuery
from gatefuse.serve._dialect import Query
from gatefuse.serve._guard import Keys, SiteGuard
from gatefuse.serve._responses import ResponseQuery
from gatefuse.serve._service import Endpoint, Exchange, Service
from gatefuse.serve._wire import Json, Refusal, json_response

_DIALECTS: dict[str, type[Query]] = {
    "/v1/chat/completions": ChatQuery,
    "/v1/completions": CompletionQuery,
    "/v1/responses": ResponseQuery,
    "/v1/messages": MessageQuery,
}
_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    "/chat.js": ("chat.js", "text/javascript"),
}
# The browser then refuses to load anything from elsewhere, and to take any string as markup.
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def _page_route(path: str, name: str, kind: str) -> Route:
    data = (files("gatefuse.serve") / "page" / name).read_bytes()

    async def part(request: Request) -> Response:
        return Response(data, headers=_PAGE_HEADERS, media_type=kind)

    return Route(path, part)


def _token_route(service: Service, path: str, kind: type[Body], work: Callable[[Model, Body], Json]) -> Route:
    async def handle(query: Body, exchange: Exchange) -> Json:
        return await service.in_thread(work, service.model, query)

    return Route(path, Endpoint(service, kind, handle), methods=["POST"])


def _fact_routes(service: Service) -> list[Route]:
    name, context, created = service.name, service.model.context, int(time.time())
    for_openai = {"object": "model", "created": created, "owned_by": "gatefuse", "max_model_len": context}
    for_anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, timezone.utc).isoformat(),
        "max_input_tokens": context,
        "lifecycle": "active",
    }
    facts = {"id": name, **for_openai, **for_anthropic}

    async def health(request: Request) -> Response:
        return json_response({"status": "ok"})

    async def models(request: Request) -> Response:
        service.keys.cache_group(request.headers)
        return json_response(
            {"object": "list", "data": [facts], "has_more": False, "first_id": name, "last_id": name}
        )

    async def model(request: Request) -> Response:
        service.keys.cache_group(request.headers)
        if request.path_params["name"] != name:
            raise Refusal(404, f"the only model is {name!r}", "model", "model_not_found")
        return json_response(facts)

    async def metrics(request: Request) -> Response:
        service.keys.cache_group(request.headers)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return [
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
    ]


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return error.response(request.scope)
    assert isinstance(error, HTTPException)
    refusal = Refusal(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
    response = refusal.response(request.scope)
    response.headers.update(error.headers or {})
    return response


def application(
    model: Model,
    name: str,
    *,
    keys: Sequence[str] = (),
    hosts: Sequence[str] = (),
    origins: Sequence[str] = (),
    queue: int = 1024,
) -> Starlette:
    """An ASGI application for one asyncio loop, which serves the model under a name.

    With `keys`, a request must bring one of them. `hosts` are further names by which clients may reach it,
    and `origins` are the web pages that may use it. Up to `queue` answers wait beyond those that run.
    """
    for option, given in (("hosts", hosts), ("origins", origins)):
        if isinstance(given, str):
            raise ValueError(f"{option}: expected a list, got one string")
    service = Service(model, name, Keys(keys), as_count("queue", queue, 0))
    routes = [
        *(
            Route(path, Endpoint(service, kind, service.answer), methods=["POST"])
            for path, kind in _DIALECTS.items()
        ),
        _token_route(service, "/v1/messages/count_tokens", CountQuery, _tokens.count_tokens),
        _token_route(service, "/tokenize", _tokens.TextQuery, _tokens.tokenize),
        _token_route(service, "/detokenize", _tokens.IdsQuery, _tokens.detokenize),
        *_fact_routes(service),
        *(_page_route(path, *part) for path, part in _PAGE.items()),
    ]
    middleware = [
        Middleware(SiteGuard, hosts, origins),
        Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
    ]
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={Refusal: _refused, HTTPException: _refused}
    )
