"""The runtime as one caller may use it. Every route and socket reaches it through here."""

import contextlib
import time
import urllib.parse
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec
import trio
from starlette.requests import HTTPConnection

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.api.feeds import After
from cellkeep.actors.api.handles import Session
from cellkeep.actors.api.local_backend import LocalBackend
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.api.presence import check_is_welcome, present
from cellkeep.actors.awaiting import resolved
from cellkeep.actors.background import open_background
from cellkeep.actors.bridges.user_code import contained
from cellkeep.actors.runtime.node.listing import Query
from cellkeep.actors.runtime.session.mailbox import Answer
from cellkeep.store_sqlite.rules.runs.run_start import Started
from cellkeep.store_sqlite.transaction import Caller
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.activities import traceparent_in
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    ForbiddenError,
    InvalidRequestError,
    UnauthorizedError,
)
from cellkeep.store_sqlite.values.identities import checked_claims
from cellkeep.store_sqlite.values.session_ids import LEDGER_PREFIX, check_session_id
from cellkeep.transport import wire
from cellkeep.transport.access import Grant
from cellkeep.transport.server.gate import AccessRequest, Authorize, Gate


class _ActingFor(msgspec.Struct, forbid_unknown_fields=True):
    caller: str | None = None
    claims: dict[str, Any] | None = None


class Visitor:
    """It opens nothing until `sign_in`."""

    def __init__(self, gate: Gate, connection: HTTPConnection) -> None:
        self.grant, self.limits = Grant(), gate.host.limits
        self.prefix: str = connection.scope.get(wire.PREFIX, "")
        self.is_signed_in = False
        # Whether a cell's `on_connect` has had its say, or will have when the socket opens.
        self.is_welcome = False
        self._gate, self._connection = gate, connection
        self._in_order = trio.Lock()
        self._local: LocalBackend

    async def sign_in(self, session_id: str | None) -> None:
        """`session_id` is the session that the request is about, if it is about one."""
        if session_id is not None and self._gate.is_mounted:
            check_session_id(session_id)
        self._about, self._checked_at = session_id, trio.current_time()
        self.grant = grant = await self._gate.identify(self._connection, session_id)
        self.is_signed_in, self.is_welcome = True, grant.is_admin
        headers, subject, claims = self._connection.headers, grant.subject, grant.claims
        if wire.ACTING_FOR in headers:
            subject, claims = _acting_for(grant, headers[wire.ACTING_FOR])
        is_a_socket = self._connection.scope["type"] == "websocket"
        caller = Caller(
            subject,
            grant.agent,
            remote=True,
            cell=grant.cell,
            claims=claims,
            traceparent=traceparent_in(headers.get("traceparent", "")),
            may_approve="approve" in grant.scopes,
            connection=self._gate.host.platform.new_id() if is_a_socket else None,
        )
        self._local = LocalBackend(self._gate.host, caller)

    def session(self, session_id: str) -> Session:
        return Session(self, session_id)

    @contextlib.asynccontextmanager
    async def while_allowed(self) -> AsyncIterator[None]:
        """Cancel the block when the visitor's access ends, and then raise what says why."""
        ending: CellkeepError = UnauthorizedError("The token has expired.", cause="expired")

        async def keep_checking() -> None:
            nonlocal ending
            most = self._gate.recheck_seconds
            ending = CellkeepError("Your access could not be checked in time.", retryable=True)
            try:
                while True:
                    allowed.deadline = self._checked_at + most
                    await trio.sleep_until(self._checked_at + most / 2)
                    await self._check_again()
            except CellkeepError as error:
                ending = error
                allowed.cancel()

        with trio.move_on_after(max(0, self.grant.expires_at - time.time())) as allowed:
            async with open_background() as nursery:
                if self._gate.is_mounted:
                    nursery.start_soon(keep_checking)
                yield
        if allowed.cancelled_caught:
            raise ending

    async def _check_again(self) -> None:
        began = trio.current_time()
        if await self._gate.identify(self._connection, self._about) != self.grant:
            message = "Your access has changed. Connect again."
            raise UnauthorizedError(message, cause="access_changed", retryable=True)
        self._checked_at = began

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        await self._permit_operation(session_id, name, arguments)
        return await self._local.call(session_id, name, arguments)

    async def enter(
        self, session_id: str, name: str, arguments: dict[str, Any]
    ) -> tuple[Started, Feed]:
        await self._permit_operation(session_id, name, arguments)
        await self.permit("read", "read_events", session_id)
        return await self._local.enter(session_id, name, arguments)

    async def subscribe(
        self, session_id: str, after: After, may_follow: Callable[[], bool] = lambda: True
    ) -> Feed:
        """Unless it `may_follow`, the feed raises `WrongNodeError` when the session moves."""
        await self.permit("read", "read_events", session_id)
        return await self._local.subscribe(session_id, after, may_follow)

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
        """With no `session_id`, what is asked for must be harmless or need the scope "admin"."""
        grant = self.grant
        if session_id is not None:
            check_session_id(session_id)
            if not (grant.is_admin or grant.session_id == session_id):
                raise ForbiddenError("This token opens only its own session.", cause="session")
            if session_id.startswith(LEDGER_PREFIX) and not grant.is_admin:
                raise ForbiddenError("Only an admin may open a budget's session.", cause="session")
        if scope not in grant.scopes:
            raise ForbiddenError(f"{operation} needs the scope {scope!r}.", cause="scope")
        if self._gate.is_mounted and (
            trio.current_time() > self._checked_at + self._gate.recheck_seconds
        ):
            await self._check_again()  # It has waited that long for a turn.
        if self._gate.authorize is not None:
            asked = AccessRequest(
                operation=operation,
                session_id=session_id,
                arguments=arguments or {},
                caller=grant.subject,
                is_admin=grant.is_admin,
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
        if not self.grant.is_admin:
            policy.token_check(arguments)


def _acting_for(grant: Grant, header: str) -> tuple[str | None, dict[str, Any] | None]:
    if not grant.is_admin:
        raise ForbiddenError("Only an admin may act for another user.", cause="scope")
    try:
        given = msgspec.json.decode(urllib.parse.unquote(header), type=_ActingFor)
    except msgspec.DecodeError as error:
        raise InvalidRequestError(f"The header {wire.ACTING_FOR} is malformed: {error}.") from None
    return given.caller, checked_claims(given.claims)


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
