"""The AG-UI protocol. A thread is a session, and a request is one stretch of a turn."""

import datetime
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from cellkeep.actors.api.handles import Session
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.events import MessageAdded
from cellkeep.store_sqlite.values.records import PendingCall, Snapshot, TurnResult
from cellkeep.transport.adapters import ag_ui_entries, ag_ui_messages, following
from cellkeep.transport.adapters.ag_ui_messages import Resume, RunInput
from cellkeep.transport.adapters.ag_ui_stream import Translator
from cellkeep.transport.adapters.chat_body import chat_body, whole
from cellkeep.transport.adapters.files import Files
from cellkeep.transport.adapters.following import HISTORY_LIMIT, Chunk
from cellkeep.transport.server.responses import EventSourceResponse
from cellkeep.transport.server.routes import guarded
from cellkeep.transport.server.visitor import Visitor

# Bytes of files. The stock client gives up at 10 MB, and a stream may repeat the history.
_IN_A_HISTORY, _IN_A_REPLY = 512 * 1024, 4 * 1024 * 1024
_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


async def run_agent(request: Request, visitor: Visitor) -> Response:
    async with chat_body(request, visitor, "threadId") as body:
        asked = following.read_request(body, RunInput, "AG-UI")
        session, props = visitor.session(asked["threadId"]), asked.get("forwardedProps") or {}
        # State sent without the version that it came from would be a blind write.
        if props.get("stateVersion") is not None and "state" in asked:
            await session.save_state(asked["state"], props["stateVersion"])
        answered = await _submit_answers(session, asked)
        turn = await ag_ui_entries.enter(request, session, asked, answered=answered)
        ids = {"threadId": asked["threadId"], "runId": asked["runId"]}
        held = {message["id"]: message["role"] for message in asked["messages"]}
        del asked, props
    await following.until_started(turn)
    snapshot = await session.snapshot(HISTORY_LIMIT)
    history = await ag_ui_messages.history(
        snapshot.messages, Files(visitor, session.id, _IN_A_HISTORY)
    )
    frames = following.as_frames(
        _chunks(visitor, session, snapshot, Translator(history, held), ids),
        lambda error: {"type": "RUN_ERROR", "message": error.message, "code": error.code},
    )
    return EventSourceResponse(frames, visitor)


async def _submit_answers(session: Session, asked: RunInput) -> bool:
    pending = {call.call_id: call for call in (await session.snapshot(0)).pending}
    answers: dict[str, Chunk] = {}
    for entry in asked.get("resume") or ():
        if call := pending.pop(entry["interruptId"], None):
            answers[call.call_id] = _answer_in(entry, call)
    for message in asked["messages"]:
        call = pending.pop(message.get("toolCallId", ""), None)
        if call is not None and call.kind == "client_tool":
            error = whole(message).get("error")
            answers[call.call_id] = (
                {"error": error} if error else {"result": message.get("content")}
            )
    for call_id, answer in answers.items():
        await session.submit(call_id, **answer)
    return bool(answers)


def _answer_in(entry: Resume, call: PendingCall) -> dict[str, Any]:
    payload, cancelled = entry.get("payload"), entry["status"] == "cancelled"
    if call.kind == "client_tool":
        return {"error": "The user cancelled."} if cancelled else {"result": payload}
    if cancelled or isinstance(payload, bool):
        return {"approved": payload is True and not cancelled}
    if isinstance(payload, dict) and "approved" in payload:
        return payload
    raise InvalidRequestError('Resolve an approval with the payload {"approved": true or false}.')


async def _chunks(
    visitor: Visitor, session: Session, snapshot: Snapshot, translator: Translator, ids: Chunk
) -> AsyncIterator[list[Chunk]]:
    yield [
        {"type": "RUN_STARTED", **ids},
        *translator.opening(),
        {"type": "STATE_SNAPSHOT", "snapshot": snapshot.state},
    ]
    async for event in following.rest_of_turn(session, snapshot):
        yield translator.event(event)
        if isinstance(event, MessageAdded):
            about = {"messageId": event.message.id}
            made = await Files(visitor, session.id, _IN_A_REPLY).made_by_the_model(event.message)
            yield [{"type": "CUSTOM", "name": "file", "value": about | file} for file in made]
    result = (await session.read_turn(snapshot.run.id)).result if snapshot.run else None
    now = await session.snapshot(0)
    yield [
        *translator.take_back(),
        {"type": "STATE_SNAPSHOT", "snapshot": now.state},
        {"type": "CUSTOM", "name": "stateVersion", "value": now.version},
        _ending(result, ids),
    ]


def _ending(result: TurnResult | None, ids: Chunk) -> Chunk:
    finished = {"type": "RUN_FINISHED", **ids}
    if result is None:
        return finished
    if result.error is not None:
        return {"type": "RUN_ERROR", "message": result.error.message, "code": result.error.code}
    if asks := [
        _interrupt(call) for call in result.pending if call.kind == "approval" or call.child
    ]:
        return {**finished, "outcome": {"type": "interrupt", "interrupts": asks}}
    if result.pending:
        waiting = [call.call_id for call in result.pending]
        return {**finished, "outcome": {"type": "success", "pendingToolCallIds": waiting}}
    if result.status != "completed":
        return {**finished, "outcome": {"type": "cancelled"}}
    return finished if result.output is None else {**finished, "result": result.output}


def _interrupt(call: PendingCall) -> Chunk:
    shown = f"{call.name}({codec.to_text(call.arguments)})"
    interrupt: Chunk = {"id": call.call_id, "reason": "input_required", "message": shown}
    if call.kind == "approval":
        interrupt |= {"reason": "tool_call", "responseSchema": _APPROVAL_SCHEMA}
    if call.child is None:
        interrupt["toolCallId"] = call.call_id
    if call.deadline is not None:
        interrupt["expiresAt"] = datetime.datetime.fromtimestamp(call.deadline, datetime.UTC)
    return interrupt


ROUTES = [guarded("POST", "/v1/ag-ui/{agent}", run_agent, signs_in=False)]
