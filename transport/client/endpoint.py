"""A server's address and token, and the two ways to reach it."""

from __future__ import annotations

import contextlib
import copy
import ssl
import urllib.parse
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any

import trio
import trio_websocket

from cellkeep.store_sqlite.disk.forking import keep_from_children
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    TransportError,
    describe,
    error_from_wire,
)
from cellkeep.transport import wire

if TYPE_CHECKING:
    import httpx2

_IS_SECURE = {"http": False, "ws": False, "https": True, "wss": True}


class Endpoint:
    def __init__(
        self,
        url: str,
        token: str | None,
        ssl_context: ssl.SSLContext | None,
        *,
        is_unseen: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        url = url.strip()
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            usable = parts.scheme in _IS_SECURE and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise InvalidRequestError(f"{url!r} is not an address like http://127.0.0.1:8484.")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidRequestError("The token holds characters that no token has.")
        self._reached: set[bool] = set()
        # Its sockets ask not to count among a cell's connections.
        self.is_unseen = is_unseen
        self._is_secure = _IS_SECURE[parts.scheme]
        self._rest = f"{'s' * self._is_secure}://{parts.netloc}{parts.path.rstrip('/')}"
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        for name, text in (headers or {}).items():
            if not ((line := f"{name}: {text}").isascii() and line.isprintable()):
                raise InvalidRequestError(f"The header {name!r} must be printable ASCII.")
            self._headers[name.lower()] = str(text).strip()
        self._ssl = ssl_context or (ssl.create_default_context() if self._is_secure else None)

    @property
    def was_reached(self) -> bool:
        """By it, or by any of its copies."""
        return bool(self._reached)

    def note_reached(self) -> None:
        self._reached.add(True)

    def with_header(self, name: str, text: str) -> Endpoint:
        other = copy.copy(self)
        other._headers = self._headers | {name: text}
        return other

    def unreachable(self, reason: str) -> TransportError:
        return TransportError(
            f"Cannot reach http{self._rest} ({reason}). Is the server running?",
            cause="unreachable",
            retryable=True,
        )

    async def open_websocket(
        self, nursery: trio.Nursery, path: str, largest_frame: int
    ) -> trio_websocket.WebSocketConnection:
        parts = urllib.parse.urlsplit(f"http{self._rest}{path}")
        port = parts.port or (443 if self._is_secure else 80)
        plain = await trio.open_tcp_stream(parts.hostname or "", port)
        keep_from_children(plain.socket)
        stream: trio.abc.Stream = plain
        try:
            if self._is_secure and self._ssl is not None:
                stream = trio.SSLStream(
                    stream, self._ssl, server_hostname=parts.hostname, https_compatible=True
                )
                await stream.do_handshake()
            return await trio_websocket.wrap_client_stream(
                nursery,
                _AnswerExpected(stream),  # type: ignore[arg-type]
                parts.netloc,
                f"{parts.path}?{parts.query}",
                extra_headers=[
                    (name.encode(), text.encode()) for name, text in self._headers.items()
                ],
                max_message_size=largest_frame,
                receive_buffer_size=64 * 1024,
            )
        except BaseException:
            await trio.aclose_forcefully(stream)
            raise

    @contextlib.asynccontextmanager
    async def http(self, method: str, path: str, **options: Any) -> AsyncIterator[httpx2.Response]:
        import httpx2

        try:
            async with (
                httpx2.AsyncClient(
                    verify=self._ssl or False, headers=self._headers, timeout=60, trust_env=False
                ) as client,
                client.stream(method, f"http{self._rest}{path}", **options) as response,
            ):
                if response.status_code not in (200, 206, 416):
                    raise error_from_response(response.status_code, await response.aread())
                yield response
        except httpx2.HTTPError as error:
            raise self.unreachable(describe(error)) from None


class _AnswerExpected(wire.StreamWrapper):
    """The websocket library would wait for ever for a handshake whose connection has closed."""

    _answered = False

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if self._answered:
            return await super().receive_some(max_bytes)
        with contextlib.suppress(trio.BrokenResourceError):
            if data := await super().receive_some(max_bytes):
                self._answered = True
                return data
        raise ConnectionResetError("The connection closed without an answer.")


def error_from_response(status: int, body: bytes) -> CellkeepError:
    try:
        return error_from_wire(codec.decode(body)["error"])
    except (ValueError, KeyError, TypeError):
        # A proxy in front of a server that is restarting answers like this.
        return TransportError(
            f"The server answered {status}, and not as cellkeep would.", retryable=status >= 500
        )
