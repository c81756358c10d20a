"""What the arena's server and the decision service share: who may ask, how they refuse, and how they listen."""

import base64
import hmac
import ipaddress
import resource
import socket
from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field

from ope.errors import InputError, needing

with needing("serve"):
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.exceptions import RequestValidationError
    from fastapi.responses import JSONResponse
    from starlette.datastructures import Headers
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_REQUEST = 2**22
_BACKLOG = 4096  # connections that may wait to be accepted
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none is closed just as it is reused
Label = Annotated[str, Field(min_length=1, max_length=200, pattern=r"\S")]


class Body(BaseModel):
    """A request's body. A field that is misspelled is refused, and not dropped."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def is_loopback(host: str | None) -> bool:
    """Return whether a host name or address can be reached only from this machine."""
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def check_host(host: str, token: str | None) -> None:
    if not (token or is_loopback(host)):
        raise InputError("Other machines could reach that address, so it needs a token. Give --token-file PATH.")


def guard(app: FastAPI, token: str | None) -> None:
    """Make the app check each request's sender and size, and give the cause when a body is not valid."""
    app.add_middleware(_Guard, token=token)

    @app.exception_handler(RequestValidationError)
    def refuse_request(_: Request, error: RequestValidationError) -> JSONResponse:
        """Name the faults without repeating the input, which may be personal or may not be valid JSON."""
        faults = [f"{'.'.join(map(ascii, each['loc'][1:])) or 'body'}: {each['msg']}" for each in error.errors()[:5]]
        hint = " Send JSON, with Content-Type: application/json." if isinstance(error.body, bytes) else ""
        return JSONResponse({"detail": "; ".join(faults).replace("'", "") + hint}, 422)


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Return a listening socket, and its URL. With port 0, the system picks a free one."""
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as cause:
        raise InputError(f"Cannot listen on {host}, port {port} ({cause.strerror}). Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets this only on its own sockets.
    return listener, f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"


def run(app: FastAPI, listener: socket.socket, log_level: str = "info") -> None:
    """Serve until the process is told to stop."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # Each waiting client holds a file, and the usual limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    config = uvicorn.Config(app, log_level=log_level, backlog=_BACKLOG, timeout_keep_alive=_KEEP_ALIVE_SECONDS)
    with suppress(KeyboardInterrupt):  # uvicorn raises it again, once it has finished the requests that it had.
        uvicorn.Server(config).run([listener])


class _Guard:
    """Middleware that checks who sent a request, and its size, before anything parses it.

    With a token, the request must carry it. Without one, the Host and Origin headers must name loopback, so that a
    web page in the user's browser cannot reach the server.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(Headers(scope=scope)):
            return await refusal(scope, receive, send)
        body, more = bytearray(), True
        while more:
            message = await receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MAX_REQUEST:
                detail = f"The request is over the limit of {MAX_REQUEST:,} bytes. Send less at once."
                return await JSONResponse({"detail": detail}, 413)(scope, receive, send)
        waiting = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return waiting.pop() if waiting else await receive()

        return await self._app(scope, replay, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        """Return the response that refuses a request with these headers, or None if it is allowed."""
        if self._token is None:
            urls = (f"//{headers.get('host')}", headers.get("origin", "//localhost"))
            with suppress(ValueError):
                if all(is_loopback(urlsplit(url).hostname) for url in urls):
                    return None
            return JSONResponse({"detail": "With no token, this server answers only to localhost."}, 403)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":  # from a browser's prompt, with any name and the token as the password
            with suppress(ValueError):
                given = base64.b64decode(given).decode().partition(":")[2]
        if hmac.compare_digest(given.encode(), self._token.encode()):
            return None
        detail = "Send the token, as Authorization: Bearer TOKEN."
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Basic"})
