"""How a run reaches a board: through its own fence first, and under its own name."""

from collections.abc import Callable
from typing import Any

from cellkeep.actors.api.local import perform
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.runtime.port import Port
from cellkeep.store_sqlite.transaction import Caller
from cellkeep.store_sqlite.values import codec


class RunBackend:
    """`id_for` gives a request the id that it had in any earlier attempt at the call or step."""

    def __init__(
        self, port: Port, check_call_is_open: Callable[[], object], id_for: Callable[[str], str]
    ) -> None:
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
            plain = codec.checked(arguments, f"The arguments of {name}", kernel.limits.json_depth)
            return self._id_for(codec.digest(session_id, plain))

        sent = find_operation(name).policy.with_id(arguments, new_id)
        await self._port.pass_fence()
        self._check_call_is_open()
        return await perform(kernel, self._caller, session_id, name, sent)
