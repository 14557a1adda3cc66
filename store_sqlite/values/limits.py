"""The bounds that keep one session or client from using up the process."""

import math
from typing import Any

import attrs

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, TooLargeError

_KIB = 1024
_MIB = 1024 * _KIB


@attrs.frozen(kw_only=True)
class Limits:
    """Sizes are in bytes and times in seconds.

    `awake_sessions` and `connections` default to what the descriptor limit allows. With no
    `keep_` limit, nothing is ever dropped.
    """

    request_bytes: int = 4 * _MIB
    json_depth: int = 64
    state_bytes: int = _MIB
    artifact_bytes: int = 256 * _MIB
    inline_result_bytes: int = 64 * _KIB
    mailbox: int = 256
    queued_inputs: int = 100
    alarms: int = 1000
    signals: int = 1000
    tool_threads: int = 8
    child_depth: int = 5
    recoveries: int = 3
    cell_bytes: int = 512 * _MIB
    query_bytes: int = 16 * _MIB
    cache_bytes: int = 1024 * _MIB
    awake_sessions: int | None = None
    connections: int | None = None
    keep_days: float | None = None
    keep_events: int | None = None
    keep_messages: int | None = None
    idle_seconds: float = 30.0
    shutdown_grace_seconds: float = 5.0
    stall_seconds: float = 30.0
    method_seconds: float = 10.0
    middleware_seconds: float = 60.0
    request_id_seconds: float = 3600.0

    def __attrs_post_init__(self) -> None:
        if self.awake_sessions == 1:
            raise InvalidRequestError("awake_sessions must be 2 or more: a parent and its child.")
        for field in attrs.fields(Limits):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            least = 0 if name in ("idle_seconds", "shutdown_grace_seconds") else 1e-9
            if not (isinstance(value, int | float) and value >= least):
                raise InvalidRequestError(
                    f"The limit {name} must be a positive number, not {value!r}."
                )
            if not name.endswith(("_seconds", "_days")) and isinstance(value, float):
                if value < math.inf and not value.is_integer():
                    raise InvalidRequestError(f"The limit {name} must be whole, not {value!r}.")
                object.__setattr__(self, name, int(min(value, 2**53)))


def checked_for_storing(value: Any, what: str, limits: Limits) -> Any:
    checked = codec.checked(codec.repair(value), what, limits.json_depth)
    if len(codec.encode(checked)) > limits.request_bytes:
        raise TooLargeError(f"{what} is over the limit of {limits.request_bytes} bytes.")
    return checked
