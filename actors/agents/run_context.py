"""What a custom run can reach: a tool's context, with text and recorded steps."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import trio

from cellkeep.actors.agents import user_code
from cellkeep.actors.agents.context import Noted, Scope, ToolContext
from cellkeep.actors.models.model import Reply
from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import (
    describe,
)
from cellkeep.store_sqlite.records import Message
from cellkeep.store_sqlite.rules import steps

if TYPE_CHECKING:
    from cellkeep.actors.agents.run_task import RunTask


_current_step: contextvars.ContextVar[tuple[RunContext, Scope, str] | None]
_current_step = contextvars.ContextVar("step", default=None)


class RunContext(ToolContext):
    """What a custom run gets. After a crash its function starts again from the top.

    Changes to state and alarms land with the next step to finish, or with the end of the run.
    """

    def __init__(
        self,
        task: RunTask,
        messages: tuple[Message, ...],
        recorded: dict[str, tuple[bool, Any]],
        reply: Reply,
    ) -> None:
        key = codec.digest(task.actor.session_id, task.run.turn_id)
        super().__init__(task, Scope.begin(task, key), None)
        self.messages = messages
        self._recorded = recorded
        self._reply = reply
        self._uses: Counter[str] = Counter()

    @property
    def _scope(self) -> Scope:
        step = _current_step.get()
        return step[1] if step is not None and step[0] is self else self._own_scope

    async def text(self, text: str) -> None:
        """Stream text. All of it becomes one message when the run ends."""
        await self._reply.text(text)

    def emit(self, name: str, data: Any = None) -> Noted:
        """Put a `custom` event on the stream, unless an earlier attempt got past this point."""
        replaying = self._recorded and self._scope is self._own_scope
        return Noted() if replaying else super().emit(name, data)

    async def step(self, name: str, function: Callable[..., Any], /, *arguments: Any) -> Any:
        """Call a plain or async function once per turn, and return its result as JSON.

        After a crash a recorded step returns, or raises, as it did before. One that was cut off
        runs again, with the same `idempotency_key`. A name that is used again is a further step.
        """
        enclosing = _current_step.get()
        within = enclosing[2] if enclosing is not None and enclosing[0] is self else ""
        given_name = codec.repair(str(name))
        name = f"{within}{codec.to_text(given_name)}"
        self._uses[name] += 1
        path = f"{name}#{self._uses[name]}"
        if path in self._recorded:
            await trio.lowlevel.checkpoint()
            return self._replay(path)
        task, outer = self._task, self._scope
        scope = Scope.begin(task, codec.digest(self._own_scope.key, path))
        token = _current_step.set((self, scope, path))
        try:
            bound = functools.partial(function, *arguments)
            result = await user_code.call(task.host, self.session_id, path, bound, task.admit)
        except Exception as error:
            await task.commit(steps.record_raised, path, _remember(error))
            raise
        finally:
            scope.open = False
            _current_step.reset(token)
        result = self._checked(result, f"The result of step {path}")
        earlier, outer.effects = outer.effects, steps.Effects()
        await task.commit(steps.record_step, path, given_name, result, earlier + scope.effects)
        outer.state_json, outer.version = task.actor.view.state_json, task.actor.view.head.version
        return result

    def _replay(self, path: str) -> Any:
        raised, result = self._recorded.pop(path)
        for inner in [other for other in self._recorded if other.startswith(f'{path}"')]:
            del self._recorded[inner]
        if raised:
            raise _recall(*result)
        # They landed with this step the first time.
        self._scope.effects = steps.Effects()
        return result


def _remember(error: Exception) -> Any:
    classes = [[kind.__module__, kind.__qualname__] for kind in type(error).__mro__]
    return codec.repair([classes, describe(error).partition(": ")[2][:10_000]])


def _recall(classes: list[list[str]], text: str) -> Exception:
    """An exception that the same `except` clauses catch. Of its data, only the text is kept."""
    for module, name in classes:
        kind = getattr(sys.modules.get(module), name, None)
        if isinstance(kind, type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):
                error = kind.__new__(kind, text)
                error.args, error.message = (text,), text  # type: ignore[attr-defined]
                return error
    return Exception(text)
