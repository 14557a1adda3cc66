"""A model for tests that says what it is told to."""

import re
from collections.abc import Callable
from typing import Any

import attrs
import trio

from cellkeep.actors.awaiting import resolved
from cellkeep.actors.models.model import ModelRequest, Reply
from cellkeep.store_sqlite.values.errors import ModelError


@attrs.frozen
class ScriptedCall:
    name: str
    arguments: dict[str, Any]


def call(name: str, /, **arguments: Any) -> ScriptedCall:
    """A tool call, for a `ScriptedModel` to make."""
    return ScriptedCall(name, arguments)


Step = str | ScriptedCall | Exception | Callable[..., Any] | list[Any]


class ScriptedModel:
    """Gives its nth step as a session's nth reply, so a recovered run gets the same reply again.

    A step is text, a `call(...)`, an exception to raise, a function `(request, reply)` that may
    be async and may return a step, or a list of these. With `each_turn`, the script starts again
    after each user message. `delay` is the pause after each word. `requests` keeps what it saw.
    """

    def __init__(self, *steps: Step, each_turn: bool = False, delay: float = 0.0) -> None:
        self._steps = steps
        self._each_turn = each_turn
        self._delay = delay
        self.requests: list[ModelRequest] = []

    async def generate(self, request: ModelRequest, reply: Reply) -> None:
        """Play the step that follows the replies in the history."""
        self.requests.append(request)
        position = 0
        for message in request.messages:
            if message.role == "user" and self._each_turn:
                position = 0
            position += message.role == "assistant"
        if position >= len(self._steps):
            raise ModelError(f"The script has {len(self._steps)} steps, and all are used.")
        await reply.usage()  # It costs nothing, unless a step says so.
        await self._play(self._steps[position], request, reply)

    async def _play(self, step: Step | None, request: ModelRequest, reply: Reply) -> None:
        if isinstance(step, str):
            for word in re.findall(r"\S+\s*|\s+", step):
                await reply.text(word)
                if self._delay:
                    await trio.sleep(self._delay)
        elif isinstance(step, ScriptedCall):
            await reply.tool_call(step.name, step.arguments)
        elif isinstance(step, Exception):
            raise step
        elif isinstance(step, list):
            for piece in step:
                await self._play(piece, request, reply)
        elif step is not None:
            await self._play(await resolved(step(request, reply)), request, reply)
