"""Who may reach the server, and what each may do. Every route and socket passes through here."""

import base64
import contextlib
import ipaddress
import math
import re
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import trio

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.api.handles import Session
from cellkeep.actors.api.local_backend import LocalBackend
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.api.presence import check_is_welcome, present
from cellkeep.actors.api.visibility import SeenFeed, Sight
from cellkeep.actors.awaiting import resolved
from cellkeep.actors.background import open_background
from cellkeep.actors.bridges.user_code import contained
from cellkeep.actors.opening import Runtime
from cellkeep.actors.runtime.node.listing import Query
from cellkeep.actors.runtime.session.mailbox import Answer
from cellkeep.store_sqlite.rules.runs.run_start import Started
from cellkeep.store_sqlite.transaction import Caller
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.activities import traceparent_in
from cellkeep.store_sqlite.values.errors import (
    ForbiddenError,
    InvalidRequestError,
    OverloadedError,
    UnauthorizedError,
)
from cellkeep.store_sqlite.values.session_ids import check_session_id
from cellkeep.transport.tokens import Grant, read_token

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
    """One server's settings for who may connect. `admit` turns a request's token into `Access`."""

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
        self.agents = runtime._agents
        self.metrics = runtime._metrics
        self.authorize = authorize
        self.origins = [
            _clean_origin(o) for o in ([origins] if isinstance(origins, str) else origins)
        ]
        self.connections = 0
        # Of the long chats that are arriving.
        self.bytes_on_disk = 0
        self.url = ""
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
        origin = headers.get("origin")
        if origin is None or origin.lower() in self.origins:
            return
        if origin.lower().partition("://")[2] != authority.lower():
            raise ForbiddenError(
                f"Pages from {origin!r:.100} may not call this server. Use --allow-origin.",
                cause="origin",
            )

    def admit(self, headers: Mapping[str, str]) -> "Access":
        traceparent = traceparent_in(headers.get("traceparent", ""))
        if self._token is None:
            return Access(self, Grant(), traceparent)
        if (token := _bearer(headers)) is None:
            raise UnauthorizedError(
                "This server needs a token: give one with --token, as connect(url, token), or as"
                " 'Authorization: Bearer'."
            )
        return Access(self, read_token(self._token, token), traceparent)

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


async def _ask_hook(authorize: Authorize, asked: AccessRequest) -> bool:
    """In a task of its own, so that its context variables cannot reach the next request."""
    answer = Answer()

    async def ask() -> None:
        try:
            with contained():
                answer.give(bool(await resolved(authorize(asked))))
        except Exception as error:
            answer.give(error)

    async with open_background() as nursery:
        nursery.start_soon(ask)
        return bool(await answer.outcome())


def _bearer(headers: Mapping[str, str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    for protocol in map(str.strip, headers.get("sec-websocket-protocol", "").split(",")):
        if protocol.startswith(TOKEN_PROTOCOL):
            with contextlib.suppress(ValueError):
                return base64.urlsafe_b64decode(protocol[len(TOKEN_PROTOCOL) :] + "==").decode()
    return None


class Access:
    """The runtime as one token may use it."""

    def __init__(self, gate: Gate, grant: Grant, traceparent: str | None) -> None:
        self.grant, self.limits = grant, gate.host.limits
        self._gate = gate
        self._in_order = trio.Lock()
        # Whether a cell's `on_connect` has had its say, or will have when the socket opens.
        self.is_welcome = grant.session_id is None
        caller = Caller(
            grant.subject,
            grant.agent,
            remote=True,
            cell=grant.cell,
            claims=grant.claims,
            traceparent=traceparent,
            may_approve="approve" in grant.scopes,
        )
        self._local = LocalBackend(gate.host, caller)

    def session(self, session_id: str) -> Session:
        return Session(self, session_id)

    def until_expiry(self) -> trio.CancelScope:
        left = self.grant.expires_at - time.time()
        return trio.move_on_after(max(0, left) if left < math.inf else math.inf)

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        await self._permit_operation(session_id, name, arguments)
        sight = self._sight(session_id)
        result = await self._local.call(session_id, name, arguments)
        return sight.of_result(name, find_operation(name).policy.scope, result) if sight else result

    async def enter(
        self, session_id: str, name: str, arguments: dict[str, Any]
    ) -> tuple[Started, Feed]:
        await self._permit_operation(session_id, name, arguments)
        await self.permit("read", "read_events", session_id)
        started, feed = await self._local.enter(session_id, name, arguments)
        if sight := self._sight(session_id):
            return sight.of_result(name, "chat", started), SeenFeed(feed, sight)
        return started, feed

    async def subscribe(self, session_id: str, after: str | int | None) -> Feed:
        await self.permit("read", "read_events", session_id)
        feed, sight = await self._local.subscribe(session_id, after), self._sight(session_id)
        return SeenFeed(feed, sight) if sight else feed

    def _sight(self, session_id: str) -> Sight | None:
        caller = self._local.caller
        return (
            Sight(caller, self._gate.host.stream(session_id)) if caller.has_session_token else None
        )

    async def listing(self, query: Query) -> Any:
        await self.permit("admin", query.of)
        return await self._local.listing(query)

    def present(self, session_id: str, cell: str | None) -> AbstractAsyncContextManager[object]:
        """Be one of the session's connections. A session token cannot choose its cell."""
        caller = self._local.caller
        chosen = caller.cell if caller.has_session_token else cell
        return present(Call(self._gate.host, session_id, caller), chosen)

    async def permitted(self, session_id: str, name: str, arguments: dict[str, Any]) -> Call:
        """For a route that performs the operation `name` on a stream of bytes."""
        await self._permit_operation(session_id, name, arguments)
        return Call(self._gate.host, session_id, self._local.caller)

    async def permit(
        self,
        scope: str,
        operation: str,
        session_id: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        *,
        overtakes: bool = False,
    ) -> None:
        grant = self.grant
        if session_id is not None:
            check_session_id(session_id)
        if grant.session_id not in (None, session_id):
            raise ForbiddenError("This token opens only its own session.", cause="session")
        if scope not in grant.scopes:
            raise ForbiddenError(f"{operation} needs the scope {scope!r}.", cause="scope")
        if self._gate.authorize is not None:
            asked = AccessRequest(
                operation=operation,
                session_id=session_id,
                arguments=arguments or {},
                caller=grant.subject,
                is_admin=grant.session_id is None,
                claims=codec.copy(grant.claims or {}),
            )
            # One at a time, so that a socket's writes reach the mailbox in the order sent.
            may_overtake = overtakes or scope == "read"
            async with contextlib.nullcontext() if may_overtake else self._in_order:
                is_allowed = await _ask_hook(self._gate.authorize, asked)
            if not is_allowed:
                raise ForbiddenError(f"The server does not allow this {operation}.", cause="hook")
        if session_id is not None and not self.is_welcome:
            await check_is_welcome(Call(self._gate.host, session_id, self._local.caller))
            self.is_welcome = True

    async def _permit_operation(
        self, session_id: str, name: str, arguments: dict[str, Any]
    ) -> None:
        policy = find_operation(name).policy
        scope = policy.scope_for(arguments) or policy.scope
        await self.permit(scope, name, session_id, arguments, overtakes=policy.overtakes)
        if self.grant.session_id is not None:
            policy.token_check(arguments)
