"""`around_model`: the request on its way in, and the message on its way out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import trio
from msgspec.structs import replace

from cellkeep.actors.middleware import budget
from cellkeep.actors.middleware.context import MiddlewareContext
from cellkeep.actors.middleware.hooks import Hook, Timer, call_hook, hooks_for
from cellkeep.actors.models.model import ModelRequest, Reply
from cellkeep.actors.models.model_step import ModelAnswer, ModelCall, ModelStep, why_unfinished
from cellkeep.actors.models.names import check_model
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.events import Partial, Preview
from cellkeep.store_sqlite.values.records import Message


async def call_model(port: Port, call: ModelCall) -> tuple[ModelAnswer, frozenset[str] | None]:
    """Give the answer and, if middleware had a say in them, the names of the tools on offer."""
    await budget.check_ancestors(port)
    step = await ModelStep.prepare(port, call)
    if not (hooks := hooks_for("around_model", port.middleware)):
        return await step.ask(step.request, port.preview), None
    return await _Chain(port, step, hooks).run()


@attrs.frozen
class _Exchange:
    request: ModelRequest
    answer: ModelAnswer


class _Chain:
    def __init__(self, port: Port, step: ModelStep, hooks: Sequence[Hook]) -> None:
        self._port, self._step, self._hooks = port, step, hooks
        self._exchanges: list[_Exchange] = []
        self._innermost_request = step.request
        # Only the newest streaming call may write, or two replies would be joined.
        self._streaming: object = None
        self._dry_run: trio.CancelScope | None = None

    async def run(self) -> tuple[ModelAnswer, frozenset[str]]:
        message = await self._pass_on(0, self._step.request, True)
        own = self._that_gave(message, lambda each: each)
        # A changed message most likely came from the last call that made the same tool calls.
        like = self._that_gave(message, lambda each: each.tool_calls)
        source = next(reversed(own or like or self._exchanges), None)
        if own and self._streaming is own[-1].request:
            answer = own[-1].answer
        else:
            answer = await self._written_anew(message, source, is_unchanged=bool(own))
        request = source.request if source else self._innermost_request
        return answer, frozenset(spec.name for spec in request.tools)

    def _that_gave(self, message: Message, part: Callable[[Message], object]) -> list[_Exchange]:
        """Two requests with different tools may get equal replies, so the very object wins."""
        parts = [(each, part(each.answer.written.message)) for each in self._exchanges]
        very = [each for each, theirs in parts if theirs is part(message)]
        return very or [each for each, theirs in parts if theirs == part(message)]

    async def _pass_on(self, index: int, request: ModelRequest, may_stream: bool) -> Message:
        self._innermost_request = request
        if index == len(self._hooks):
            if self._dry_run is not None:
                self._dry_run.cancel()
                await trio.lowlevel.checkpoint()
            return await self._ask(request, may_stream)
        port, hook, has_passed_on = self._port, self._hooks[index], False
        timer = Timer(port.kernel.limits.middleware_seconds)

        async def call_next(changed: ModelRequest, *, stream: bool = True) -> Message:
            nonlocal has_passed_on
            self._check(changed)
            has_passed_on = True
            with timer.paused():
                return await self._pass_on(index + 1, changed, may_stream and stream)

        ctx = MiddlewareContext(port, hook, timer)
        message = await call_hook(hook, timer, port.session_id, ctx, request, call_next)
        if not (isinstance(message, Message) and message.role == "assistant"):
            kind = (
                f"{message.role}'s Message"
                if isinstance(message, Message)
                else type(message).__name__
            )
            raise hook.failure(f"must return the assistant's Message, but gave a {kind}.")
        try:
            codec.checked(message, "Its message", port.kernel.limits.json_depth, codec.encode)
        except InvalidRequestError as error:
            raise hook.failure(f"returned what cannot be stored. {error}") from None
        if message.tool_calls and not has_passed_on:
            await self._find_the_tools(index + 1, request)
        return message

    async def _find_the_tools(self, index: int, request: ModelRequest) -> None:
        """A cache must not get round a filter behind it, so the rest runs up to the model."""
        outer, self._dry_run = self._dry_run, trio.CancelScope()
        try:
            with self._dry_run:
                await self._pass_on(index, request, False)
        finally:
            self._dry_run = outer

    def _check(self, request: Any) -> None:
        if not isinstance(request, ModelRequest):
            raise InvalidRequestError(f"call_next takes the request, not {type(request).__name__}.")
        check_model(request.model or "")
        known = {spec.name for spec in self._step.all_tools}
        if foreign := [spec.name for spec in request.tools if spec.name not in known]:
            raise InvalidRequestError(
                f"The tool {foreign[0]} is not the agent's. Add it to tools=."
            )

    async def _ask(self, request: ModelRequest, may_stream: bool) -> Message:
        request = attrs.evolve(request)  # An object of its own, to know this call by.
        if may_stream:
            self._take_back()
            self._streaming = request
        answer = await self._step.ask(request, functools.partial(self._show, request))
        self._exchanges.append(_Exchange(request, answer))
        return answer.written.message

    def _show(self, request: ModelRequest, event: Preview) -> None:
        self._port.check_fence()
        if self._streaming is request:
            self._port.preview(event)

    def _take_back(self) -> None:
        if self._streaming is not None:
            run_id, message_id = self._port.run.id, self._step.message_id
            self._port.preview(Partial(run_id=run_id, message_id=message_id, text="", reasoning=""))
            self._streaming = None

    async def _written_anew(
        self, message: Message, source: _Exchange | None, *, is_unchanged: bool
    ) -> ModelAnswer:
        """Subscribers have not seen this message, and middleware may have made it."""
        self._take_back()
        reply = Reply(self._port.run.id, self._step.message_id, self._port.preview)
        for part in message.parts:
            if part.type == "text":
                await reply.text(part.text)
            elif part.type == "reasoning":
                await reply.reasoning(part.text, signature=part.signature, redacted=part.redacted)
        if source is not None and is_unchanged:
            return source.answer
        made = {a.id: data for each in self._exchanges for a, data in each.answer.written.files}
        for part in message.parts:
            if part.artifact_id in made:
                await reply.file(made[part.artifact_id], part.media_type, name=part.name)
        for call in message.tool_calls:
            await reply.tool_call(call.name, call.arguments, id=call.id)
        await reply.finish(message.finish_reason or "stop")
        # It keeps no `source_data`, which may repeat the very text that was replaced.
        written = source.answer.written if source else self._step.written(reply._message())
        anew = attrs.evolve(
            reply._message(),
            usage=written.message.usage,
            metadata=codec.copy(message.metadata),
        )
        return ModelAnswer(
            replace(written, message=anew, files=tuple(reply._files)), why_unfinished(reply)
        )
