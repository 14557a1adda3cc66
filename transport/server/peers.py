"""What a node asks of its peers: their lists, and taking the sends that are for them."""

from typing import Any

import msgspec
import trio
from starlette.requests import Request

from cellkeep.actors.runtime.node.host import Host
from cellkeep.actors.runtime.node.listing import Query, merge_pending, merge_sessions
from cellkeep.store_sqlite.disk.shard import Shard, slot_of
from cellkeep.store_sqlite.rules.delivery.sends import Received
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError, WrongNodeError
from cellkeep.store_sqlite.values.stored import Send
from cellkeep.transport.client.endpoint import Endpoint

SENDS_PATH = "/v1/sends"


class ForwardedSends(msgspec.Struct):
    to: str
    calls: list[Send]


async def _peers_of(host: Host) -> tuple[str, ...]:
    # Read afresh, so that a node learns of a new peer without a restart.
    shard = await trio.to_thread.run_sync(Shard.load, host.folder.root) or host.pool.shard
    return shard.peers if shard else ()


class Forwarder:
    """Finds a slot's owner by asking each peer in turn, beginning with the last that had it."""

    def __init__(self, host: Host, admin_token: str | None) -> None:
        self._host = host
        self._token = admin_token
        self._owners: dict[int, str] = {}

    async def forward(self, session_id: str, calls: list[Send]) -> Received:
        slot, body = slot_of(session_id), codec.encode(ForwardedSends(session_id, calls))
        failure: CellkeepError = WrongNodeError(f"No peer owns the session {session_id!r}.")
        peers = await _peers_of(self._host)
        for address in sorted(peers, key=lambda peer: peer != self._owners.get(slot)):
            peer = Endpoint(address, self._token, None)
            try:
                async with peer.http("POST", SENDS_PATH, content=body) as answer:
                    self._owners[slot] = address
                    return msgspec.json.decode(await answer.aread(), type=Received)
            except WrongNodeError:
                continue
            except CellkeepError as error:
                failure = error
        raise failure


async def with_peers(request: Request, query: Query, own: Any) -> Any:
    """A peer that is down fails the list, because a list with holes would mislead."""
    host = request.app.state.gate.host
    if host.pool.shard is None or "local" in request.query_params:
        return own
    token = request.headers.get("authorization", "").partition(" ")[2]
    pages, failures = [own], []

    async def ask(address: str) -> None:
        asked = {**request.query_params, "local": "1"}
        try:
            async with Endpoint(address, token, None).http(
                "GET", f"/v1/{query.of}", params=asked
            ) as answer:
                pages.append(msgspec.json.decode(await answer.aread(), type=type(own)))
        except CellkeepError as error:
            failures.append(error)

    async with trio.open_nursery() as nursery:
        for address in await _peers_of(host):
            nursery.start_soon(ask, address)
    if failures:
        raise failures[0]
    return (merge_sessions if query.of == "sessions" else merge_pending)(pages, query.limit)
