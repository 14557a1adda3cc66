"""How a run reaches a board: through its own fence first, and under its own name."""

from collections.abc import Callable
from typing import Any

import attrs

from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.api.performing import perform
from cellkeep.actors.api.repeatable_reads import Asked, RepeatableReads
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.transaction import Caller
from cellkeep.store_sqlite.values import codec

WriteId = Callable[[Callable[[], str]], str]


class RunBackend:
    """`id_for` gives a request the id that it had in any earlier attempt at the call or step.

    With `write_id`, the writes that take no id land once too. It chooses their id, given the usual.
    """

    def __init__(
        self,
        port: Port,
        check_call_is_open: Callable[[], object],
        id_for: Callable[[str], str],
        write_id: WriteId | None = None,
        reads: RepeatableReads | None = None,
    ) -> None:
        self._write_id, self._reads = write_id, reads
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
            may_run_again=reads is not None,
            traceparent=run.span.id if run.span else None,
        )

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        kernel = self._port.kernel

        def request() -> str:
            what = f"The arguments of {name}"
            plain = codec.checked(arguments, what, kernel.limits.json_depth)
            plain.pop("typed", None)  # It changes only the form of the answer.
            return codec.digest(session_id, plain)

        def new_id() -> str:
            return self._id_for(request())

        async def send() -> Any:
            if session_id != self._port.session_id:
                await kernel.before_an_exchange()
            await self._port.pass_fence()
            self._check_call_is_open()
            return await perform(kernel, caller, session_id, name, sent)

        async def look_again() -> Any:
            looker = attrs.evolve(self._caller, is_trying_out=True)
            return await perform(kernel, looker, session_id, name, arguments)

        operation, caller = find_operation(name), self._caller
        sent = operation.policy.with_id(arguments, new_id)
        if self._write_id is not None and operation.needs_a_receipt:
            caller = attrs.evolve(caller, write_id=f"{name} {self._write_id(new_id)}")
        # An artifact never changes, and one that is added again is the same.
        if self._reads is None or operation.policy.transfer:
            return await send()
        return await self._reads.perform(Asked(operation, session_id, request(), send, look_again))
