"""Who may reach the server: from which sites, and with what proof of who they are."""

import base64
import contextlib
import ipaddress
import math
import re
import urllib.parse
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
from starlette.requests import HTTPConnection

from cellkeep.actors.opening import Runtime
from cellkeep.store_sqlite.values.errors import (
    ForbiddenError,
    InvalidRequestError,
    OverloadedError,
    UnauthorizedError,
)
from cellkeep.transport.access import ADMIN, Access, Grant
from cellkeep.transport.tokens import read_token

# A browser cannot set a socket's headers, and a URL ends up in logs; a subprotocol does neither.
TOKEN_PROTOCOL = "cellkeep.token."
_SMALL_REQUEST = 64 * 1024
_LARGE_REQUESTS_AT_ONCE = 8


@attrs.frozen(kw_only=True)
class AccessRequest:
    """What the `authorize` hook is asked, once the token's own checks have passed."""

    operation: str
    session_id: str | None
    arguments: Mapping[str, Any]
    caller: str | None
    is_admin: bool
    claims: Mapping[str, Any] = attrs.Factory(dict)


Authorize = Callable[[AccessRequest], bool | Awaitable[bool]]
Authenticate = Callable[[HTTPConnection, str | None], Access | Awaitable[Access | None] | None]
Identify = Callable[[HTTPConnection, str | None], Awaitable[Grant]]


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _hostname(authority: str) -> str:
    try:
        return urllib.parse.urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _clean_origin(origin: str) -> str:
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([\w.:\[\]-]{2,})/?", origin.strip().lower())
    if found is None:
        raise InvalidRequestError(f"{origin!r} is not an origin, such as https://app.example.com.")
    usual_port = {"http": ":80", "https": ":443"}.get(found[1], "")
    return f"{found[1]}://{found[2].removesuffix(usual_port)}"


class Gate:
    """One server's settings for who may connect. `identify` says what a request may open."""

    def __init__(
        self,
        runtime: Runtime,
        bound_to: str,
        token: str | None,
        origins: Iterable[str],
        hosts: Iterable[str],
        authorize: Authorize | None,
    ) -> None:
        self.host = runtime._host
        self.folder = runtime._host.storage.home
        self.agents = runtime._agents
        self.metrics = runtime._metrics
        self.authorize = authorize
        self.origins = [
            _clean_origin(o) for o in ([origins] if isinstance(origins, str) else origins)
        ]
        # Of the long chats that are arriving.
        self.bytes_on_disk = 0
        self.url = ""
        self.identify: Identify = self._by_token
        self.is_mounted = False
        # Set when a shutdown begins, and when the process no longer takes connections.
        self.is_stopping = self.is_leaving = False
        # How long a stream may go on before `identify` must have vouched for it again.
        self.recheck_seconds = math.inf
        self._hosts = {_hostname(name) for name in ([hosts] if isinstance(hosts, str) else hosts)}
        self._token = token.strip() if token is not None else None
        self._any_host = not (is_loopback(bound_to) or self._hosts)
        self._held_bytes = 0
        if self._token is not None and not (
            self._token and self._token.isascii() and self._token.isprintable()
        ):
            raise InvalidRequestError("The admin token must be printable ASCII, and not empty.")
        if self._token is None and not is_loopback(bound_to):
            raise InvalidRequestError(
                f"Listening on {bound_to!r} would let anyone on the network run your agents."
                " Set an admin token (--token or CELLKEEP_TOKEN)."
            )

    @classmethod
    def for_a_mount(
        cls, runtime: Runtime, identify: Identify, origins: Iterable[str], recheck_seconds: float
    ) -> "Gate":
        """The app around it decides which host names it answers to."""
        gate = cls(runtime, "localhost", None, origins, (), None)
        gate.identify, gate.recheck_seconds = identify, recheck_seconds
        gate.is_mounted = gate._any_host = True
        return gate

    @property
    def needs_token(self) -> bool:
        return self._token is not None

    def check_site(self, headers: Mapping[str, str]) -> None:
        """Keep out other sites' pages, and names that were pointed at this machine."""
        authority = headers.get("host", "")
        name = _hostname(authority)
        if not (self._any_host or is_loopback(name) or name in self._hosts):
            raise ForbiddenError(
                f"This server does not answer to {name!r:.100}. Allow it with --allow-host.",
                cause="host",
            )
        if (origin := headers.get("origin")) is None:
            # An image or a script tag sends the user's cookie, and no origin.
            is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
            is_foreign &= "/".join(headers.get("referer", "").split("/")[:3]) not in self.origins
            if self.is_mounted and is_foreign and headers.get("sec-fetch-mode") != "navigate":
                raise ForbiddenError("Another site's page may not embed this.", cause="origin")
        elif origin.lower() not in self.origins and (
            origin.lower().partition("://")[2] != authority.lower()
        ):
            advice = "Add it to allowed_origins." if self.is_mounted else "Use --allow-origin."
            raise ForbiddenError(
                f"Pages from {origin!r:.100} may not call this server. {advice}", cause="origin"
            )

    async def _by_token(self, connection: HTTPConnection, session_id: str | None) -> Grant:
        if self._token is None:
            return ADMIN
        if (token := bearer_in(connection.headers)) is None:
            raise UnauthorizedError(
                "This server needs a token: give one with --token, as connect(url, token), or as"
                " 'Authorization: Bearer'."
            )
        return read_token(self._token, token)

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[Callable[[int], None]]:
        """Bound the memory in large requests. Small ones always get through."""
        held, most = 0, _LARGE_REQUESTS_AT_ONCE * self.host.limits.request_bytes

        def grow_to(size: int) -> None:
            nonlocal held
            more = (size if size > _SMALL_REQUEST else 0) - held
            if more and self._held_bytes + more > most:
                raise OverloadedError("Too many large requests at once. Try again.", cause="memory")
            self._held_bytes, held = self._held_bytes + more, held + more

        try:
            grow_to(size)
            yield grow_to
        finally:
            self._held_bytes -= held


def bearer_in(headers: Mapping[str, str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    for protocol in map(str.strip, headers.get("sec-websocket-protocol", "").split(",")):
        if protocol.startswith(TOKEN_PROTOCOL):
            with contextlib.suppress(ValueError):
                return base64.urlsafe_b64decode(protocol[len(TOKEN_PROTOCOL) :] + "==").decode()
    return None
