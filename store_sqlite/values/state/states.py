"""A session's state as a value, and the changes to it. A change costs what it changes."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    InvalidRequestError,
    StepCommitConflictError,
    describe,
)
from cellkeep.store_sqlite.values.state import patches
from cellkeep.store_sqlite.values.state.working_copy import StateTree
from cellkeep.store_sqlite.values.user.closures import Freezer

_is_editing = contextvars.ContextVar("is_editing", default=False)


class State(codec.Encoded):
    """It never changes, and any thread may use it. Two with the same `token` are equal.

    It is either JSON, or another state and a patch, which is applied when someone reads it whole.
    """

    __slots__ = ("_source", "_spare", "most_bytes", "token")

    def __init__(self, json: bytes = b"{}") -> None:
        self._source: bytes | tuple[State, bytes] = json
        self.most_bytes = len(json)
        self.token = object()
        # The working copy that the last change left. All the states that follow share this.
        self._spare: dict[object, StateTree] = {}

    def patched(self, patch: bytes, token: object = None) -> "State":
        later = State.__new__(State)
        later._source, later._spare = (self, patch), self._spare
        later.most_bytes, later.token = self.most_bytes + len(patch), token or object()
        return later

    def json(self) -> bytes:
        tree = self._spare.pop(self.token, None) if isinstance(self._source, tuple) else None
        if tree is not None and tree.is_intact:
            self._source = json = tree.json()
            self.most_bytes, self._spare[self.token] = len(json), tree
        later, state = [], self
        while isinstance(source := state._source, tuple):
            state = source[0]
            later.append(source[1])
        if later:
            holder = {"": codec.decode(source)}
            patches.apply(holder, codec.decode(patches.joined(later[::-1])))
            self._source = source = codec.encode(holder[""])
            self.most_bytes = len(source)
        return source

    def value(self) -> Any:
        """A copy of its own, for the caller."""
        return codec.decode(self.json())

    def digest(self) -> str:
        return codec.digest(self.json())

    def edited(
        self, function: Callable[[Any], Any], depth: int, *, may_edit: bool = True
    ) -> tuple["State", bytes]:
        """The state that `function` makes of this one, and the patch."""
        tree = self._spare.pop(self.token, None)
        self._spare.clear()
        if tree is None or not tree.is_intact:
            tree = StateTree(self.value())
        later = self.patched(patch := tree.edit(function, depth, may_edit=may_edit))
        self._spare[later.token] = tree
        return later, patch

    def replaced(self, value: Any, depth: int) -> tuple["State", bytes]:
        return self.edited(lambda _: value, depth, may_edit=False)


Edit = Callable[[State, Freezer], tuple[State, bytes]]


class Change(msgspec.Struct, frozen=True):
    """A run's change, which is held until a commit.

    `patch` leads from the state whose token is `before` to `after`. On any other state, `edit`
    makes the change anew. With a `version`, the session must have that.
    """

    edit: Edit
    version: int | None = None
    before: object = None
    after: object = None
    patch: bytes = b"[]"


def update(function: Callable[[Any], Any], freezer: Freezer, depth: int) -> Change:
    """Whenever the change is made, `function` sees its variables as they are now."""
    frozen, context = freezer.freeze(function), contextvars.copy_context()

    def edit(state: State, freezer: Freezer) -> tuple[State, bytes]:
        # Through another copy, since it may change its variables, and run once more.
        copy = freezer.freeze(frozen)
        return edited(state, lambda value: context.copy().run(copy, value), depth)

    return Change(edit)


def replacement(json: bytes, depth: int, version: int | None, basis: str | None = None) -> Change:
    """`basis` is the digest of the only state that it may replace."""

    def edit(state: State, _: Freezer) -> tuple[State, bytes]:
        if basis is not None and basis != state.digest():
            raise StepCommitConflictError(
                "save_state was stale: the state has changed since it was read. Use update_state,"
                " which works on the latest state."
            )
        return state.replaced(codec.decode(json), depth)

    return Change(edit, version)


def made(change: Change, state: State, later: State, patch: bytes) -> Change:
    return Change(change.edit, change.version, state.token, later.token, patch)


def edited(state: State, function: Callable[[Any], Any], depth: int) -> tuple[State, bytes]:
    def contained(value: Any) -> Any:
        token = _is_editing.set(True)
        try:
            return function(value)
        except BaseException as error:
            raise InvalidRequestError(
                f"The function given to update_state raised {describe(error).removesuffix('.')}."
            ) from error
        finally:
            _is_editing.reset(token)

    return state.edited(contained, depth)


def check_is_not_editing() -> None:
    if _is_editing.get():
        raise InvalidRequestError(
            "In update_state, read the function's argument. ctx.state may be older than that."
        )


def applied(state: State, changes: Iterable[Change]) -> tuple[State, list[Change]]:
    """The state after `changes`, and those as they turned out."""
    outcomes, freezer = [], Freezer()
    for change in changes:
        if change.before is state.token:
            later = state.patched(change.patch, change.after)
        else:
            later, patch = change.edit(state, freezer)
            change = made(change, state, later, patch)
        state = later
        outcomes.append(change)
    return state, outcomes


class StoredState(msgspec.Struct, frozen=True):
    """The state as of the event `seq`. `debt` counts the patches since it was last stored whole."""

    seq: int
    state: State
    debt: int = 0


# What a patch costs a reader, beside its bytes.
PATCH_OVERHEAD = 256
# The bodies of the events that make up the state as of one event, in order.
CHAIN = """WITH RECURSIVE chain(seq, body) AS (SELECT seq, body FROM _ck_events WHERE seq = ?
    UNION ALL SELECT earlier.seq, earlier.body FROM chain
    JOIN _ck_events AS earlier ON earlier.seq = json_extract(chain.body, '$.base'))
    SELECT body FROM chain ORDER BY seq"""


class _Body(msgspec.Struct):
    seq: int
    state: msgspec.Raw = msgspec.Raw()
    base: int | None = None
    patch: msgspec.Raw = msgspec.Raw()


def base_of(body: str) -> int | None:
    """The event that an event's patch follows, if it has one."""
    return codec.unpack(body, _Body).base if '"base":' in body else None


def followed_by(earlier: StoredState | None, body: str) -> StoredState:
    """The state as of the `state_changed` event `body`, whose patch follows `earlier`."""
    event = codec.unpack(body, _Body)
    if event.base is None:
        return StoredState(event.seq, State(bytes(event.state)))
    if earlier is None or earlier.seq != event.base:
        raise msgspec.DecodeError(f"the state of event {event.seq} needs event {event.base}")
    debt = earlier.debt + len(patch := bytes(event.patch)) + PATCH_OVERHEAD
    return StoredState(event.seq, earlier.state.patched(patch), debt)


def from_chain(bodies: Iterable[str]) -> StoredState:
    stored = functools.reduce(followed_by, bodies, None)
    if stored is None:
        raise msgspec.DecodeError("the event that holds its state is missing")
    return stored
