"""How a run reaches a board: through its own fence first, and under its own name."""

from collections.abc import Callable
from typing import Any, Literal

import attrs

from cellkeep.actors.api.local import perform
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.runtime.port import Port
from cellkeep.store_sqlite.transaction import Caller
from cellkeep.store_sqlite.values import codec

# Which of a board's writes land only once, beside those that have an id anyway. A step that runs
# again must not be given its earlier claim or lock, which may have ended.
Receipts = Literal["none", "values", "all"]


class RunBackend:
    """`id_for` gives a request the id that it had in any earlier attempt at the call or step."""

    def __init__(
        self,
        port: Port,
        check_call_is_open: Callable[[], object],
        id_for: Callable[[str], str],
        receipts: Receipts = "none",
    ) -> None:
        self._receipts = receipts
        self._port = port
        self._check_call_is_open = check_call_is_open
        self._id_for = id_for
        run = port.run
        self._caller = Caller(
            subject=run.caller,
            claims=run.claims,
            run_id=run.id,
            run_session=port.session_id,
            run_agent=run.agent,
            traceparent=run.span.id if run.span else None,
        )

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        kernel = self._port.kernel

        def new_id() -> str:
            what = f"The arguments of {name}"
            plain = codec.checked(arguments, what, kernel.limits.json_depth)
            plain.pop("typed", None)  # A step that an older release began made the same request.
            return self._id_for(codec.digest(session_id, plain))

        operation, caller = find_operation(name), self._caller
        sent = operation.policy.with_id(arguments, new_id)
        has_receipt = {"none": False, "values": operation.policy.stores, "all": True}[
            self._receipts
        ]
        if has_receipt and not (operation.is_read or operation.policy.id_argument):
            caller = attrs.evolve(caller, write_id=f"{name} {new_id()}")
        await self._port.pass_fence()
        self._check_call_is_open()
        return await perform(kernel, caller, session_id, name, sent)
