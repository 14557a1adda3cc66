"""All that the runtime, the server and the clients need to know about how to treat an operation."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.values.errors import ForbiddenError

TokenScope = Literal[
    "read",  # It changes nothing, and is refused if it tries.
    "chat",  # What a user of a chat may do: send, stop, answer client tools.
    "approve",  # Deciding on an approval.
    "state",  # Writing state, alarms or a board.
    "invoke",  # Calling a cell's public methods.
    "admin",  # No session token may do it.
]
Arguments = Mapping[str, Any]


@attrs.frozen
class Policy:
    # What a token needs for it.
    scope: TokenScope
    # How the mailbox treats it. `Lane` says what each kind means.
    lane: Lane = Lane.REQUEST
    # Doing it twice is the same as doing it once, so a client may send it again after a break.
    repeatable: bool = attrs.field(default=False, kw_only=True)
    # The argument that makes it repeatable. A client makes up a value if its caller gave none.
    id_argument: str | None = attrs.field(default=None, kw_only=True)
    # It changes nothing, though its scope is not "read".
    only_reads: bool = attrs.field(default=False, kw_only=True)
    # It stores input for an agent, whose middleware must see that first.
    takes_input: bool = attrs.field(default=False, kw_only=True)
    # The argument that is a user's JSON value, which must come back as it went in.
    stores: str | None = attrs.field(default=None, kw_only=True)
    # For one that grants a lease: whether an earlier answer may be given again.
    is_still_held: Callable[[Any, Any], bool] = attrs.field(
        default=lambda tx, answer: True, kw_only=True
    )
    # It touches only a few rows, so with small arguments it needs no thread.
    is_small: bool = attrs.field(default=False, kw_only=True)
    # It need not wait while the `authorize` hook considers the socket's earlier writes.
    overtakes: bool = attrs.field(default=False, kw_only=True)
    # Its `data` is raw bytes, which have their own limit, and which clients move over HTTP.
    transfer: Literal["upload", "download"] | None = attrs.field(default=None, kw_only=True)
    # Gives the scope that some arguments need in place of `scope`.
    scope_for: Callable[[Arguments], TokenScope | None] = attrs.field(
        default=lambda arguments: None, kw_only=True
    )
    # Gives the lane that some arguments need in place of `lane`.
    lane_for: Callable[[Arguments], Lane | None] = attrs.field(
        default=lambda arguments: None, kw_only=True
    )
    # Raises if only the admin token may send these arguments.
    token_check: Callable[[Arguments], None] = attrs.field(
        default=lambda arguments: None, kw_only=True
    )

    def with_id(self, arguments: dict[str, Any], new_id: Callable[[], str]) -> dict[str, Any]:
        """The arguments as they must be sent, so that they may be sent again."""
        if self.id_argument is None or arguments.get(self.id_argument) is not None:
            return arguments
        return {**arguments, self.id_argument: new_id()}


def approvals_need_their_scope(arguments: Arguments) -> TokenScope | None:
    return None if arguments.get("approved") is None else "approve"


def a_condition_needs_its_lane(arguments: Arguments) -> Lane | None:
    return None if arguments.get("idle_for") is None else Lane.DELETE_IF_IDLE


def only_as_the_user(arguments: Arguments) -> None:
    if isinstance(input := arguments.get("input"), list):
        roles = [message.get("role", "user") for message in input if isinstance(message, dict)]
        if any(role != "user" for role in roles):
            raise ForbiddenError("This token may only send messages as the user.", cause="role")
