"""Turns a request away for where it comes from, for its key or for its size."""

import hmac
import re
from collections.abc import Callable
from hashlib import sha256

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.serve.failures import Failure, Refusal
from pipeline.serve.settings import Settings, is_loopback

MAX_BODY_BYTES = 8 << 20

_HOST_AND_PORT = re.compile(r"(?:\[([\da-f:.]+)]|([\w.-]+))(?::\d+)?")

Check = Callable[[Settings, Scope, Headers], Failure | None]


def guards(settings: Settings) -> list[Middleware]:
    """Outermost first. A browser's preflight has no key, so CORS comes before the key."""
    cors = Middleware(
        CORSMiddleware,
        allow_origins=sorted(settings.allowed_origins),
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
    )
    return [
        Middleware(_Guard, _check_site, settings),
        *([cors] if settings.allowed_origins else []),
        Middleware(_Guard, _check_key, settings),
        Middleware(_JsonBody),
    ]


class _Guard:
    def __init__(self, app: ASGIApp, check: Check, settings: Settings) -> None:
        self._app = app
        self._check = check
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._check(self._settings, scope, Headers(scope=scope))
        await (Refusal(failure) if failure else self._app)(scope, receive, send)


def _check_site(settings: Settings, scope: Scope, headers: Headers) -> Failure | None:
    """Any web page can send requests to loopback, under its own name too (DNS rebinding)."""
    host = headers.get("host", "").lower()
    parts = _HOST_AND_PORT.fullmatch(host)
    name = (parts[1] or parts[2]) if parts else ""
    ours = {settings.host, scope["server"][0], *settings.allowed_hosts}
    if not is_loopback(name) and ours.isdisjoint({name, "*"}):
        message = f"The host {host!r:.100} is not this server's. Allow it with --allow-host."
        return Failure(403, message, "host_not_allowed")
    own_origin = f"http://{host}"
    origin = headers.get("origin", own_origin).lower()
    if origin != own_origin and settings.allowed_origins.isdisjoint({origin, "*"}):
        message = f"The origin {origin!r:.100} is foreign. Allow it with --allow-origin."
        return Failure(403, message, "origin_not_allowed")
    return None


def _check_key(settings: Settings, scope: Scope, headers: Headers) -> Failure | None:
    if settings.api_key is None or scope["path"] == "/health":
        return None
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Digests are equally long, so the time taken does not tell the key's length either.
    given, wanted = (sha256(key.encode()).digest() for key in (token.strip(), settings.api_key))
    if hmac.compare_digest(given, wanted) and scheme.lower() == "bearer":
        return None
    message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
    return Failure(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


class _JsonBody:
    """Treats every body as JSON, because curl -d labels it a form, and limits its size.

    A web page can post a form too, but ``_check_site`` has already refused foreign origins.
    FastAPI's own size limit answers in plain text, which clients cannot read.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = MutableHeaders(scope=scope)
        headers["content-type"] = "application/json"
        declared = int(headers.get("content-length", 0))
        received = 0

        async def counting_receive() -> Message:
            nonlocal received
            _check_size(declared)
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        await self._app(scope, counting_receive, send)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less."
        raise Failure(413, message, "request_too_large")
