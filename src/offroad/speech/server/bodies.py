"""Reads requests' bodies within the limits, and checks their fields."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Annotated, Any, ClassVar, Self

import msgpack
from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from offroad.speech.server import limits
from offroad.speech.server.errors import ApiError, unavailable

Speed = Annotated[float, Field(ge=0.25, le=4)]
SampleRate = Annotated[int, Field(ge=8000, le=96000)]


class Fields(BaseModel):
    """A field is honoured or refused. Null is the same as leaving it out."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    IGNORED: ClassVar[tuple[str, ...]] = ()  # upstream's S2-Pro ignores them too
    IDLE: ClassVar[Mapping[str, object]] = {}  # accepted only at these defaults, which clients send unasked

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in cls.IGNORED and value != cls.IDLE.get(name)
        }

    @classmethod
    def of(cls, given: object) -> Self:
        if not isinstance(given, dict):
            raise ApiError("the body must be an object with named fields")
        try:
            return cls.model_validate(given)
        except ValidationError as invalid:
            error = invalid.errors(include_url=False, include_input=False)[0]
            path = ".".join(map(str, error["loc"]))[:100]
            reason = {
                "extra_forbidden": "this server cannot honour the field",
                "model_type": "it must be an object with named fields",
            }.get(error["type"], error["msg"])
            raise ApiError(f"{path}: {reason}", path.partition(".")[0]) from None


def _too_large(what: str) -> ApiError:
    return ApiError(f"the body is too large: the limit is {what}", None, 413, "request_too_large")


class Reader:
    def __init__(self) -> None:
        self._arriving = 0

    async def read(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError("a compressed body is not accepted", None, 415)
        most = f"{limits.BODY_BYTES >> 20} MiB"
        if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
            raise _too_large(most)
        body = bytearray()
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for piece in request.stream():  # a chunked body states no length
                    body += piece
                    self._arriving += len(piece)
                    if len(body) > limits.BODY_BYTES:
                        raise _too_large(most)
                    if self._arriving > limits.ARRIVING_BYTES and len(body) > 1 << 16:
                        raise unavailable("too many large requests are arriving at once", "overloaded")
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {limits.BODY_SECONDS} seconds", None, 408) from None
        finally:
            self._arriving -= len(body)
        return bytes(body)

    @asynccontextmanager
    async def held(self, request: Request) -> AsyncIterator[bytes]:
        """For a route with no queue to bound it: the body counts as arriving until the work is done."""
        body = await self.read(request)
        self._arriving += len(body)
        try:
            yield body
        finally:
            self._arriving -= len(body)


def parse(body: bytes, headers: Headers) -> object:
    """msgpack if the request says so, and otherwise JSON, since `curl -d` calls everything a form."""
    values = 0

    def counted(container: Any) -> Any:  # an empty list takes a byte or two here, and 56 once parsed
        nonlocal values
        if (values := values + 1 + len(container)) > limits.BODY_VALUES:
            raise _too_large(f"{limits.BODY_VALUES:,} values")
        return container

    packed = "msgpack" in headers.get("content-type", "").lower()
    try:
        if packed:
            return msgpack.unpackb(
                body, list_hook=counted, object_hook=counted, max_array_len=4096, max_map_len=256
            )
        counted(range(sum(map(body.count, b",[{"))))
        return json.loads(body)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        raise ApiError(f"the body is not valid {'msgpack' if packed else 'JSON'}: {error}") from None


async def form(body: bytes, headers: Headers) -> dict[str, str | bytes]:
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError("the body must be multipart/form-data", None, 415)

    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(body), 1 << 14):
            yield body[start : start + (1 << 14)]
            await asyncio.sleep(0)  # the parser runs in the event loop

    try:
        parts = await MultiPartParser(headers, pieces(), max_files=2, max_fields=16).parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(f"the body is not a valid form: {getattr(error, 'message', error)}") from None
    try:
        for name, part in parts.items():
            if len(parts.getlist(name)) > 1:
                raise ApiError(f"{name}: it is given more than once", name)
            # The parser reads what is not UTF-8 as Latin-1, whatever it is.
            if isinstance(part, str) and not part.isascii() and part.encode() not in body:
                raise ApiError(f"{name}: it is not UTF-8 text", name)
        return {name: part if isinstance(part, str) else await part.read() for name, part in parts.items()}
    finally:
        await parts.close()
