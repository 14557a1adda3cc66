"""What middleware can reach."""

import collections
import contextlib
import functools
from collections.abc import Iterable
from typing import Any, Literal, cast

from cellkeep.actors.api.board import Board
from cellkeep.actors.api.local_backend import LocalCalls
from cellkeep.actors.api.run_backend import RunBackend
from cellkeep.actors.bridges.way_back import WayBack
from cellkeep.actors.middleware.hooks import Hook, Timer
from cellkeep.actors.models.attempts import ask_patiently, recorded
from cellkeep.actors.models.metering import Meter
from cellkeep.actors.models.model import Model, ModelRequest, Reply
from cellkeep.actors.models.names import check_model, resolve_model
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.session.model_call_log import CallNotes
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.rules.runs import run_table
from cellkeep.store_sqlite.rules.transcript import message_log, middleware_memory
from cellkeep.store_sqlite.transaction import Caller, Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, NotFoundError
from cellkeep.store_sqlite.values.limits import checked_for_storing
from cellkeep.store_sqlite.values.model_calls import Sent
from cellkeep.store_sqlite.values.records import NO_USAGE, Message, Part, Usage
from cellkeep.store_sqlite.values.spent import Spent
from cellkeep.store_sqlite.values.stored import NewInput, Screened, StoredRun

_RETRIES = 5


class Context:
    """What middleware and the key of a budget may know."""

    def __init__(self, kernel: Kernel, session_id: str, asker: NewInput | StoredRun) -> None:
        self._request = ModelRequest(
            instructions="", messages=(), tools=(), session_id=session_id, kernel=kernel
        )
        self.session_id: str = session_id
        self.agent: str = asker.agent
        self.caller: str | None = asker.caller
        self.claims: dict[str, Any] = codec.copy(asker.claims) if asker.claims else {}
        self.context: Any = codec.copy(asker.context)
        self.deps: Any = kernel.services.deps

    async def read_file(self, part: Part) -> bytes:
        """The bytes of a message's file part."""
        return await self._request.read_file(part)

    async def ask(
        self, model: Model | str, input: str | Iterable[Message], *, instructions: str = ""
    ) -> Message:
        """Ask a model something aside. The reply is neither streamed nor stored."""
        check_model(model)
        if isinstance(input, str):
            input = [Message(id="", role="user", text=input)]
        request = self._request.replace(instructions=instructions, messages=input, model=model)
        return await self._ask(resolve_model(model), request, Reply("", "", lambda event: None))

    async def _ask(self, model: Model, request: ModelRequest, reply: Reply) -> Message:
        if (error := await ask_patiently(model, request, reply, _RETRIES)) is not None:
            raise error
        return reply._message()


class InputContext(Context):
    """The first argument of `on_input`. There is no run yet.

    It has `session_id` and `agent`, and `caller`, `claims`, `context` and `deps` as a tool has.
    What `ask` spends counts as that of the turn which the input starts.
    """

    def __init__(self, kernel: Kernel, given: NewInput, meter: Meter | None) -> None:
        super().__init__(kernel, given.session_id, given)
        self._kernel, self._given, self._meter, self._way_back = kernel, given, meter, WayBack()
        self._unstored = {artifact.id: data for artifact, data in given.files}
        self._now, self._spent = kernel.platform.now, list[Spent]()

    def board(self, id: str | None = None) -> Board:
        """The methods and shared state of the session `id`, or of this one, as for a tool.

        What it writes stays, even if the input is then refused, or is a repeat.
        """
        given, id = self._given, self.session_id if id is None else id
        if given.holds_its_session and id == self.session_id:
            raise InvalidRequestError(
                "This input comes from a method or a tool of the session, which waits for on_input."
                " So on_input can use only other sessions' boards."
            )
        backend = LocalCalls(self._kernel, Caller(given.caller, claims=given.claims))
        return cast("Board", self._way_back.board(backend, id))

    async def read_file(self, part: Part) -> bytes:
        """The bytes of a message's file part, even if they came with this input."""
        if part.artifact_id in self._unstored:
            return self._unstored[part.artifact_id]
        return await super().read_file(part)

    async def _ask(self, model: Model, request: ModelRequest, reply: Reply) -> Message:
        notes = reply._notes = CallNotes(self._now, None, None)
        reply._meter = self._meter
        try:
            message = await super()._ask(model, request, reply)
            notes.end(message.finish_reason)
        finally:
            if notes.spent != NO_USAGE:
                self._spent.append(Spent(self.agent, notes.model, notes.spent))
        return message

    def _with_what_was_spent(self, messages: tuple[Message, ...]) -> Screened:
        usage = sum((call.usage for call in self._spent), NO_USAGE)
        return Screened(messages, usage, tuple(self._spent))


class MiddlewareContext(Context):
    """The first argument of `around_model` and `around_tool`.

    It has `session_id`, `run_id` and `agent`, and `caller`, `claims`, `context` and `deps` as a
    tool has. What `ask` spends counts as the turn's.
    """

    def __init__(self, port: Port, hook: Hook, timer: Timer, key: str | None = None) -> None:
        """`key` is the same each time that the hook is called for one tool call."""
        super().__init__(port.kernel, port.session_id, port.run)
        self._port, self._hook, self._timer = port, hook, timer
        self.run_id: str = port.run.id
        self._key, self._way_back = key, WayBack()
        self._requests = collections.Counter[str]()

    def board(self, id: str | None = None) -> Board:
        """The methods and shared state of the session `id`, or of this one, as for a tool.

        If `around_tool` runs again for a call, the methods that it has invoked do not.
        """
        backend = RunBackend(self._port, self._port.check_fence, self._id_for)
        return cast("Board", self._way_back.board(backend, self.session_id if id is None else id))

    def _id_for(self, request: str) -> str:
        self._key = self._key or self._port.kernel.platform.new_id()
        self._requests[request] += 1
        return codec.digest(self._key, request, self._requests[request])

    @property
    def state(self) -> Any:
        """A copy of the session's state."""
        return self._port.view.state.value()

    async def usage(self, per: Literal["turn", "session"] = "turn") -> Usage:
        """The tokens spent so far, with those of sub-agents."""
        if per not in ("turn", "session"):
            raise InvalidRequestError(f"per is 'turn' or 'session', not {per!r}.")
        return await spent_by(self._port, per)

    async def remember(self, key: str, value: Any) -> None:
        """Store JSON under `key` now. A rewind past this point brings the old value back."""
        key, value = checked_for_storing([str(key), value], "The note", self._port.kernel.limits)
        await self._port.commit(middleware_memory.remember, key, value)

    async def recall(self, key: str) -> Any:
        """What `remember` last stored under `key` in this session, or `None`."""
        return await self._port.read(lambda tx: middleware_memory.recall(tx, str(key)))

    async def messages(
        self, *, after: str | None = None, before: str | None = None, limit: int = 100
    ) -> list[Message]:
        """The oldest `limit` stored messages between two ids, which are not themselves included.

        If retention has dropped `after`, they start with the oldest that remains.
        """
        return await self._port.read(functools.partial(_between, after, before, limit))

    async def _ask(self, model: Model, request: ModelRequest, reply: Reply) -> Message:
        with self._timer.paused(), recorded(self._port, reply, self._hook.owner) as record:
            record.sent = Sent((), 0, added=len(request.messages))
            message = await super()._ask(model, request, reply)
            record.end(message.finish_reason)
        return message


async def spent_by(port: Port, per: str) -> Usage:
    if per not in port.earlier_usage:
        port.earlier_usage[per] = await port.read(
            lambda tx: run_table.usage_of_other_runs(tx, port.run, of_its_turn=per == "turn")
        )
    run = port.check_fence()
    stored = port.earlier_usage[per] + run.usage + run.child_usage
    return sum((call.spent for call in port.model_calls), stored)


def _between(after: str | None, before: str | None, limit: int, tx: Transaction) -> list[Message]:
    start = message_log.first_position(tx)
    with contextlib.suppress(NotFoundError):
        start = start if after is None else message_log.position_of(tx, after) + 1
    end = tx.head.message_count if before is None else message_log.position_of(tx, before)
    return message_log.between(tx, start, min(end, start + limit))
