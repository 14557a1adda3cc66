"""The client: the runtime's own handles, over websockets."""

import contextlib
import functools
import secrets
import ssl
import urllib.parse
import weakref
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec
import trio

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.api.handles import Sessions
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.background import open_background
from cellkeep.actors.runtime.node.listing import Query
from cellkeep.actors.runtime.session.stream import Subscription
from cellkeep.store_sqlite.rules.reads import EventPage
from cellkeep.store_sqlite.rules.runs.entries import Abandoned
from cellkeep.store_sqlite.rules.runs.run_start import Started
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    RunStartAbandonedError,
    RunStartOutcomeUnknownError,
    TransportError,
    is_shutting_down,
)
from cellkeep.transport import wire
from cellkeep.transport.client import artifacts
from cellkeep.transport.client.endpoint import Endpoint
from cellkeep.transport.client.link import ConnectionLostError, Link, NotBegunError
from cellkeep.transport.lists import LABELS, LISTS
from cellkeep.transport.tokens import check_fits_a_header

_DEEPEST_JSON = 500
_LONGEST_ABANDON = 30.0
_SECONDS_BETWEEN_FETCHES = 0.25


class RemoteBackend:
    def __init__(self, endpoint: Endpoint, nursery: trio.Nursery, timeout: float) -> None:
        self.endpoint = endpoint
        self._nursery = nursery
        self._timeout = timeout
        self._links: dict[str, Link] = {}
        # Each lasts while it has a handle or a socket.
        self._for_users = weakref.WeakValueDictionary[str, RemoteBackend]()

    def acting_for(self, subject: str | None, claims: dict[str, Any] | None) -> "RemoteBackend":
        check_fits_a_header(claims)
        user = urllib.parse.quote(codec.encode({"caller": subject, "claims": claims}))
        endpoint = self.endpoint.with_header(wire.ACTING_FOR, user)
        return self._for_users.setdefault(
            user, RemoteBackend(endpoint, self._nursery, self._timeout)
        )

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        if (operation := find_operation(name)).policy.transfer is not None:
            return await artifacts.transfer(self.endpoint, session_id, operation, arguments)
        sent = operation.policy.with_id(arguments, lambda: secrets.token_hex(8))
        with trio.move_on_after(self._timeout):
            return await self._persist(session_id, name, sent)
        message = f"The server did not answer {name} within {self._timeout:g} s."
        minted = {key: sent[key] for key in sent if sent[key] is not arguments.get(key)}
        for key, value in minted.items():
            message += f" It may or may not have happened. Send it again with {key}={value!r}."
        retryable = operation.repeatable and not minted
        raise TransportError(message, cause="timeout", retryable=retryable, **minted)

    async def enter(
        self, session_id: str, name: str, arguments: dict[str, Any]
    ) -> tuple[Started, Feed]:
        # Minted out here, so that every resend is the same run.
        if (run_id := arguments.get("run_id")) is None:
            run_id = secrets.token_hex(8)
        feed = await self.subscribe(session_id, None)
        feed.listen()
        with trio.move_on_after(self._timeout) as bound:
            started = await self._persist(session_id, name, {**arguments, "run_id": run_id})
        if bound.cancelled_caught:
            started = await self._give_up(session_id, run_id)
        feed.start_at(started.run.start_seq or 1)
        return started, feed

    async def subscribe(self, session_id: str, after: str | int | None) -> Subscription:
        read = functools.partial(self._read_events, session_id)
        return Subscription(self._link(session_id).stream, read, after)

    async def listing(self, query: Query) -> Any:
        kind, names, _ = LISTS[query.of]
        given = {name: getattr(query, name) for name in names if name != LABELS}
        given |= {f"label.{name}": value for name, value in query.labels.items()}
        asked = {name: value for name, value in given.items() if value is not None}
        with trio.move_on_after(self._timeout):
            return msgspec.json.decode(await self._fetch(f"/v1/{query.of}", asked), type=kind)
        message = f"The server did not answer {query.of} within {self._timeout:g} s."
        raise TransportError(message, cause="timeout", retryable=True)

    async def _fetch(self, path: str, parameters: dict[str, Any]) -> bytes:
        """Like a session's link, it waits out a restart, but not an address that never answered."""
        while True:
            try:
                async with self.endpoint.http("GET", path, params=parameters) as response:
                    self.endpoint.note_reached()
                    return await response.aread()
            except CellkeepError as error:
                is_away = isinstance(error, TransportError) or is_shutting_down(error)
                if not (is_away and error.retryable and self.endpoint.was_reached):
                    raise
            await trio.sleep(_SECONDS_BETWEEN_FETCHES)

    async def _read_events(self, session_id: str, cursor: str) -> EventPage:
        page: EventPage = await self._persist(session_id, "read_events", {"after": cursor})
        return page

    async def _persist(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        """Send until there is an answer, as far as sending again is safe."""
        operation = find_operation(name)
        plain = codec.checked(arguments, f"The arguments of {name}", _DEEPEST_JSON)
        may_have_landed = False
        while True:
            try:
                answer = await self._link(session_id).request(name, plain)
                return msgspec.convert(answer, operation.result_type)
            except NotBegunError:
                continue
            except ConnectionLostError:
                if not operation.repeatable:
                    raise TransportError(
                        f"The connection broke, so {name} may or may not have happened."
                        " Read the session before you send it again.",
                        cause="connection_lost",
                    ) from None
                may_have_landed = True
            except CellkeepError as error:
                closing = (
                    isinstance(error, TransportError)
                    and error.cause == "closed"
                    and error.retryable
                )
                if operation.repeatable and (closing or error.details.get("outcome_unknown")):
                    may_have_landed = True
                # "Nothing was done" would be true only of this attempt, not of the one before.
                if not (is_shutting_down(error) or (may_have_landed and error.retryable)):
                    raise
            await trio.sleep(0.1)

    async def _give_up(self, session_id: str, run_id: str) -> Started:
        """The run-start fail-safe: turn no answer into a definite one, if the server can say."""
        outcome: Abandoned | None = None
        with (
            trio.move_on_after(min(self._timeout, _LONGEST_ABANDON)),
            contextlib.suppress(CellkeepError),
        ):
            outcome = await self._persist(session_id, "abandon", {"run_id": run_id})
        if outcome is None:
            raise RunStartOutcomeUnknownError(
                f"Run {run_id!r} may or may not have started. Send it again with the same run_id.",
                run_id=run_id,
            )
        if outcome.run is None:
            raise RunStartAbandonedError(
                f"Run {run_id!r} did not start within {self._timeout:g} s, and now never will."
                " Send it again with a new run_id.",
                run_id=run_id,
            )
        return Started(outcome.run, replayed=True)

    def _link(self, session_id: str) -> Link:
        link = self._links.get(session_id)
        if link is None or link.stream.error is not None:
            if self._nursery.cancel_scope.cancel_called:
                raise TransportError("The client has closed.", cause="closed")
            link = self._links[session_id] = Link(self.endpoint, session_id)
            self._nursery.start_soon(self._keep, session_id, link)
        return link

    async def _keep(self, session_id: str, link: Link) -> None:
        await link.keep_connected()
        if self._links.get(session_id) is link:
            del self._links[session_id]


class Client(Sessions):
    """A connection to a server. `connect` makes one."""


@contextlib.asynccontextmanager
async def connect(
    url: str,
    token: str | None = None,
    *,
    timeout: float = 120.0,
    ssl_context: ssl.SSLContext | None = None,
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[Client]:
    """Use a server's sessions. Each one reconnects by itself, and resumes from its cursor.

    `timeout` bounds each operation, in seconds. An entry that gets no answer by then is abandoned.
    `headers` go with every request, such as the cookie of an app that has cellkeep mounted.
    """
    async with connect_to(Endpoint(url, token, ssl_context, headers=headers), timeout) as client:
        yield client


@contextlib.asynccontextmanager
async def connect_to(endpoint: Endpoint, timeout: float) -> AsyncIterator[Client]:
    async with open_background() as nursery:
        yield Client(RemoteBackend(endpoint, nursery, timeout))
