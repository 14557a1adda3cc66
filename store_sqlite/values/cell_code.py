"""A cell as the store sees it: named functions to call inside a transaction."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from cellkeep.store_sqlite.values.events import Broadcast


@attrs.frozen(kw_only=True)
class MethodCode:
    """`check` turns JSON into the arguments that `run` takes after its `Frame`."""

    cell: str
    # As callers write it, such as "sensor.record".
    name: str
    is_public: bool
    check: Callable[[dict[str, Any]], dict[str, Any]]
    run: Callable[[Any, dict[str, Any]], Any]
    # Turns a Python caller's arguments into JSON. Its second argument says whether secrets may be.
    to_json: Callable[[dict[str, Any], bool], dict[str, Any]] = lambda given, _: given
    returns: Any = attrs.field(default=Any, eq=False)
    # Its docstring, and the JSON Schema of its arguments.
    about: str = ""
    schema: Mapping[str, Any] = attrs.field(factory=dict, eq=False)


@attrs.frozen(kw_only=True)
class MigrationCode:
    """`run` takes a `Frame`. `digest` shows an edit; it is empty if there is no source to read."""

    title: str
    digest: str
    run: Callable[[Any], object]


@attrs.frozen(kw_only=True)
class CellCode:
    name: str
    migrations: tuple[MigrationCode, ...]
    methods: Mapping[str, MethodCode]
    # Each hook takes one argument, named "given".
    on_connect: MethodCode | None
    on_disconnect: MethodCode | None
    on_send_refused: MethodCode | None


@attrs.frozen
class Connection:
    """An open websocket. `caller` is the subject of its token."""

    id: str
    caller: str | None


@attrs.frozen
class Addressed:
    """A broadcast for some connections, by their ids, and for all readers of some callers."""

    event: Broadcast
    connections: frozenset[str]
    callers: frozenset[str]


@attrs.define(eq=False)
class Socket:
    """A connection in memory. Methods see it once it `is_admitted`, perhaps by a `cell`."""

    connection: Connection
    is_admitted: bool = False
    cell: CellCode | None = None
    claims: dict[str, Any] | None = None
