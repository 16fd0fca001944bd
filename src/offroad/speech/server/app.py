"""The application: who may call it, the routes for operators, and the page."""

import base64
import hashlib
import hmac
import os
import re
from importlib.resources import files

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offroad.speech.server import fish_api, openai_api
from offroad.speech.server.errors import ApiError, unavailable
from offroad.speech.server.service import Service

router = APIRouter()

_OPEN = ("/", "/health", "/v1/health", "/ready", "/metrics")
_PAGE = files("offroad").joinpath("speech", "server", "page.html").read_text("utf-8")


def _own(tag: str) -> str:
    """Lets the page's own element of this kind run, and no other."""
    (source,) = re.findall(f"<{tag}>(.*?)</{tag}>", _PAGE, re.DOTALL)
    return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_POLICY = (
    f"default-src 'none'; {_own('script')}; {_own('style')}; connect-src 'self' blob:; media-src blob:; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return HTMLResponse(_PAGE, headers={"content-security-policy": _POLICY})


@router.api_route("/health", methods=["GET", "HEAD"])
@router.api_route("/v1/health", methods=["GET", "POST"])
async def health() -> Response:
    return JSONResponse({"status": "ok"})


@router.api_route("/ready", methods=["GET", "HEAD"])
async def ready(request: Request) -> Response:
    if (state := request.app.state.service.state) != "ready":
        raise unavailable(f"the server is {state}", state)
    return JSONResponse({"status": state})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(
        generate_latest(request.app.state.service.metrics.registry), media_type="text/plain; version=0.0.4"
    )


def _digest(key: bytes) -> bytes:
    """Keys are compared by their digests, so that the time taken does not show even their length."""
    return hashlib.sha256(key).digest()


class _Gate:
    """Turns callers away before their bodies are read, and counts responses."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._responses = app, service.metrics.responses
        self._key = _digest(os.fsencode(key)) if (key := service.settings.api_key) else None

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if scope["path"] in _OPEN:
            return None
        if self._key is None:
            # Otherwise any site that the user visits could post a voice to a server on their own machine.
            if scope["method"] != "GET" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
                return ApiError("a page of another site may not call this server", None, 403)
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if (
            hmac.compare_digest(_digest(key.strip(" ").encode("latin-1")), self._key)
            and scheme.lower() == "bearer"
        ):
            return None
        message = "the API key is missing or wrong: send it as Authorization: Bearer KEY"
        return ApiError(message, None, 401, "invalid_api_key", {"WWW-Authenticate": "Bearer"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._responses.labels(getattr(scope.get("route"), "path", "none"), message["status"]).inc()
            await send(message)

        refusal = self._refusal(scope)
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, counted)


async def _as_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = ApiError(message, None, error.status_code, None, error.headers)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("the body ended early")
    elif not isinstance(error, ApiError):
        # uvicorn closes the connection after this, so a client must not use it again.
        error = ApiError("the server failed: its log says why", None, 500, None, {"Connection": "close"})
    return error.response(request.scope["path"])


def create(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.service = service
    for routes in (router, openai_api.router, fish_api.router):
        app.include_router(routes)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _as_response)
    app.add_middleware(_Gate, service=service)
    return app
