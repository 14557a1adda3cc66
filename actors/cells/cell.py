"""The description of a cell: its migrations and its methods."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from cellkeep.actors.bridges import user_code
from cellkeep.actors.cells import migrations as migrating
from cellkeep.actors.cells.context import CellContext
from cellkeep.actors.cells.method import Method, check_is_plain
from cellkeep.actors.cells.migrations import Migration
from cellkeep.actors.tools.tool import check_name
from cellkeep.store_sqlite.cells.frames import Frame
from cellkeep.store_sqlite.disk.forking import unless_forked
from cellkeep.store_sqlite.values.cell_code import CellCode, MethodCode, MigrationCode
from cellkeep.store_sqlite.values.errors import InvalidRequestError

P = ParamSpec("P")
R = TypeVar("R")
Hook = TypeVar("Hook", bound=Callable[..., object])


class _MakesMethod(Protocol):
    def __call__(self, function: Callable[Concatenate[CellContext, P], R], /) -> Method[P, R]: ...


class Cell:
    """A kind of session that has your own tables and methods.

    migrations: SQL scripts, or functions of `ctx`. Each runs once in each session, in order, before
        its next method. Only ever add to the end of this list.
    """

    def __init__(self, name: str, migrations: Iterable[Migration] = ()) -> None:
        check_name("cell", name)
        if isinstance(migrations, str) or not isinstance(migrations, Iterable):
            raise InvalidRequestError("migrations must be a list, as in migrations=[...].")
        self.name = name
        self._migrations = tuple(migrations)
        self._methods: dict[str, Method[..., Any]] = {}
        self._hooks: dict[str, Callable[..., object]] = {}
        for number, migration in enumerate(self._migrations, 1):
            if not isinstance(migration, str):
                check_is_plain(migration, f"Migration {number} of {name}, if it is not SQL text,")
                if migrating.title_of(migration) == "<lambda>":
                    raise InvalidRequestError(
                        f"Migration {number} of {name} is a lambda, in which no edit could be"
                        " noticed. Define it with def."
                    )
        # Now, since the source of a function may be edited while the process runs.
        self._digests = [migrating.digest_of(migration) for migration in self._migrations]

    def __repr__(self) -> str:
        return f"<Cell {self.name}>"

    @overload
    def method(self, function: Callable[Concatenate[CellContext, P], R], /) -> Method[P, R]: ...
    @overload
    def method(self, /, *, public: bool = False) -> _MakesMethod: ...
    def method(self, function: Any = None, /, *, public: bool = False) -> Any:
        """Make a plain function of `ctx` a method. Its arguments are checked by their type hints.

        public: a session token that was made for this cell may call it.
        """
        if function is None:
            return functools.partial(self.method, public=public)
        made: Method[..., Any] = Method(self, function, public)
        if self._methods.setdefault(made.name, made) is not made:
            raise InvalidRequestError(f"Two methods are named {made.name}.")
        return made

    def on_connect(self, function: Hook) -> Hook:
        """Run `function(ctx)` or `function(ctx, connection)` as a method when a websocket opens.

        If it raises, the socket is refused.
        """
        return self._hook("on_connect", function)

    def on_disconnect(self, function: Hook) -> Hook:
        """As `on_connect`, for when that socket closes. A crash or a shutdown does not run it."""
        return self._hook("on_disconnect", function)

    def on_send_refused(self, function: Hook) -> Hook:
        """Run `function(ctx, refusal)` as a method when a send from this session is refused.

        `refusal` is the `SendRefused` event, and the two commit together.
        """
        return self._hook("on_send_refused", function)

    def _hook(self, name: str, function: Hook) -> Hook:
        check_is_plain(function, f"{self.name}.{name}")
        if len(inspect.signature(function).parameters) > 2:
            raise InvalidRequestError(f"{self.name}.{name} takes ctx and at most one more.")
        if self._hooks.setdefault(name, function) is not function:
            raise InvalidRequestError(f"The cell {self.name} already has an {name}.")
        return function


def register(cells: Iterable[Cell], implied: Iterable[Cell], deps: Any) -> dict[str, CellCode]:
    """The cells by name, as the store calls them. `implied` are those of agents' tools."""
    if not isinstance(cells, Iterable):
        raise InvalidRequestError(f"cells must be a list, as in cells=[...], not {cells!r}.")
    found: dict[str, Cell] = {}
    for cell in (*cells, *implied):
        if not isinstance(cell, Cell):
            raise InvalidRequestError(f"{cell!r} is not a Cell.")
        if found.setdefault(cell.name, cell) is not cell:
            raise InvalidRequestError(f"Two different cells are named {cell.name!r}.")
    return {name: _Binding(cell, deps).code() for name, cell in found.items()}


class _Binding:
    """A cell in one runtime."""

    def __init__(self, cell: Cell, deps: Any) -> None:
        self._cell = cell
        self._deps = deps
        # Threads are used again, and one method's context variables must reach no other.
        self._context = contextvars.copy_context()

    def code(self) -> CellCode:
        cell = self._cell
        return CellCode(
            name=cell.name,
            migrations=tuple(map(self._migration, cell._migrations, cell._digests)),
            methods={name: self._method(method) for name, method in cell._methods.items()},
            on_connect=self._hook("on_connect"),
            on_disconnect=self._hook("on_disconnect"),
            on_send_refused=self._hook("on_send_refused"),
        )

    def _call(self, function: Callable[..., Any], frame: Frame, *arguments: Any) -> Any:
        with user_code.contained():
            ctx = CellContext(frame, self._deps)
            return unless_forked(self._context.copy().run, function, ctx, *arguments)

    def _migration(self, migration: Migration, digest: str) -> MigrationCode:
        run = functools.partial(self._call, migrating.function_of(migration))
        return MigrationCode(title=migrating.title_of(migration), digest=digest, run=run)

    def _method(self, method: Method[..., Any]) -> MethodCode:
        return MethodCode(
            cell=self._cell.name,
            name=method.name,
            is_public=method._is_public,
            check=method._check,
            run=functools.partial(self._call, method._run),
            to_json=method._to_json,
            returns=method._parameters.returns,
            about=inspect.getdoc(method._function) or "",
            schema=method._parameters.schema(),
        )

    def _hook(self, name: str) -> MethodCode | None:
        if (function := self._cell._hooks.get(name)) is None:
            return None
        wanted = len(inspect.signature(function).parameters) - 1

        def run(frame: Frame, checked: dict[str, Any]) -> None:
            self._call(function, frame, *[checked["given"]][:wanted])

        cell = self._cell.name
        return MethodCode(cell=cell, name=f"{cell}.{name}", is_public=False, check=dict, run=run)
