"""JSON, server-sent events and errors, as they go to a client."""

import secrets
from collections.abc import Mapping
from typing import Any, TypeAlias

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Scope

Json: TypeAlias = dict[str, Any]

_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}
_OPENAI_KINDS = {429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body, inf_nan_mode="null"), status, headers, "application/json")


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % to_json(body, inf_nan_mode="null")


def named_event(body: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), to_json(body, inf_nan_mode="null"))


class Refusal(Exception):
    """Why a request gets no answer. Clients act on `code`, so it is one of OpenAI's."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field, self.code = status, field, code
        self.message = message[:1000].encode(errors="replace").decode()  # it may quote the request

    def for_openai(self) -> Json:
        kind = _OPENAI_KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}, "request_id": None}

    def response(self, scope: Scope) -> Response:
        is_anthropic = "/v1/messages" in scope["path"] or b"anthropic-version" in dict(scope["headers"])
        body = self.for_anthropic() if is_anthropic else self.for_openai()
        return json_response(body, self.status, _HEADERS.get(self.status))
