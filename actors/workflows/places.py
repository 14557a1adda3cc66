"""What a run asks for, and the place in its journal that a replay finds for it."""

from typing import Any

import attrs

from cellkeep.store_sqlite.rules.journal import Record
from cellkeep.store_sqlite.values import codec


@attrs.frozen
class Step:
    """A step, a wait or a call. `is_beside` says that it is not in its owner's own task."""

    name: str
    within: str
    function: Any
    arguments: tuple[Any, ...]
    key: object
    is_beside: bool
    # The `Twins.ends` at which its task, or the one that made that task, last had a result.
    follows: int = attrs.field(default=0, kw_only=True)
    may_retry: bool = attrs.field(default=False, kw_only=True)
    # It is a wait or a call.
    is_wait: bool = attrs.field(default=False, kw_only=True)
    # It is a sleep side by side, and may have equals.
    is_interchangeable: bool = attrs.field(default=False, kw_only=True)

    @property
    def stem(self) -> str:
        return f"{self.within}{codec.to_text(self.name)}"


@attrs.frozen
class Place:
    """`note` is what to record beside the result, and `mark` what to store before the step runs."""

    path: str
    note: dict[str, Any]
    record: Record | None = None
    mark: str | None = None
    is_twin: bool = False
