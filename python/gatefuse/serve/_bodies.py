"""Reads a request's body within the limits, and has the kinds of field that all dialects share."""

import asyncio
import contextlib
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import Request

from gatefuse.serve._wire import Refusal

BODY_BYTES = 16 << 20
ALL_BODIES_BYTES = 1 << 30
BODY_SECONDS = 60
_MOST_ITEMS = 4096
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class Fields(BaseModel):
    """An object of a request. A null counts as absent, and unknown fields are left alone."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("expected an object")
        return {name: value for name, value in given.items() if value is not None}


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or kind not in _TEXT_PARTS:
            raise ValueError(f"only text is supported, got a part of the type {kind!r}")
        if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
            raise ValueError("expected a string in each part")
        texts.append(text)
    return "\n".join(texts)


def only(*harmless: object) -> BeforeValidator:
    """For a field that asks for what the server cannot do, unless it has one of these values."""

    def checked(value: object) -> object:
        if value not in harmless:
            raise ValueError("this server does not support it")
        return value

    return BeforeValidator(checked)


Item = TypeVar("Item")
Body = TypeVar("Body", bound=Fields)

Text: TypeAlias = Annotated[str, BeforeValidator(_joined)]  # a string, or a list of parts
Items: TypeAlias = Annotated[list[Item], Field(fail_fast=True, max_length=_MOST_ITEMS)]
Unsupported: TypeAlias = Annotated[Any, only(False, "", [])]


class Bodies:
    """Counts the bytes of all open requests, since a queue full of the largest would take 16 GiB."""

    def __init__(self) -> None:
        self._bytes = 0

    async def read(self, request: Request, held: contextlib.ExitStack) -> bytes:
        """The bytes count until `held` is closed."""
        too_large = Refusal(413, f"the body is larger than {BODY_BYTES} bytes")
        if int(request.headers.get("content-length", 0)) > BODY_BYTES:
            raise too_large
        size = 0

        @held.callback
        def give_back() -> None:
            self._bytes -= size

        async def read() -> bytes:
            nonlocal size
            data = bytearray()
            async for chunk in request.stream():
                size += len(chunk)
                self._bytes += len(chunk)
                if size > BODY_BYTES:
                    raise too_large
                if self._bytes > ALL_BODIES_BYTES:
                    problem = f"the bodies of the open requests have more than {ALL_BODIES_BYTES} bytes"
                    raise Refusal(429, problem, code="rate_limit_exceeded")
                data += chunk
            return bytes(data)

        try:
            return await asyncio.wait_for(read(), BODY_SECONDS)
        except asyncio.TimeoutError:
            raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} s") from None


def parsed(kind: type[Body], data: bytes) -> Body:
    try:
        return kind.model_validate(from_json(data, allow_inf_nan=False, cache_strings="keys"))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise Refusal(400, f"{field or 'the body'}: {problem}", field or None) from None
    except ValueError as error:
        raise Refusal(400, f"the body is no valid JSON: {error}") from None
