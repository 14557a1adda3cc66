"""The routes of the AI SDK's `useChat`. Of the client's messages, only the last is read."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from cellkeep.actors.api.handles import Session, Turn
from cellkeep.store_sqlite.values.errors import (
    AnswerConflictError,
    InvalidRequestError,
    NotFoundError,
    RunStartRejectedError,
)
from cellkeep.store_sqlite.values.events import MessageAdded
from cellkeep.store_sqlite.values.records import Message, Snapshot
from cellkeep.transport.adapters import ai_sdk_messages as ui
from cellkeep.transport.adapters import following
from cellkeep.transport.adapters.ai_sdk_stream import Translator
from cellkeep.transport.adapters.chat_body import chat_body
from cellkeep.transport.adapters.files import Files
from cellkeep.transport.adapters.following import HISTORY_LIMIT, Chunk
from cellkeep.transport.server.responses import EventSourceResponse, json_response
from cellkeep.transport.server.routes import guarded, whole_number
from cellkeep.transport.server.visitor import Visitor

_REMEMBERED_PAGES = 10_000


class _ChatRequest(TypedDict):
    id: str
    messages: Annotated[list[ui.UIMessage], Meta(min_length=1)]
    trigger: NotRequired[Literal["submit-message", "regenerate-message"]]
    messageId: NotRequired[str | None]
    onBusy: NotRequired[Literal["reject", "enqueue", "interrupt", "supersede", "steer"]]


async def chat(request: Request, visitor: Visitor) -> Response:
    async with chat_body(request, visitor, "id") as body:
        asked = following.read_request(body, _ChatRequest, "the AI SDK's chat protocol")
        session, last = visitor.session(asked["id"]), asked["messages"][-1]
        if (agent := request.path_params["agent"]) not in request.app.state.gate.agents:
            raise NotFoundError(f"There is no agent {agent!r}.", cause="unknown_agent")
        if last["role"] == "assistant":
            before = await session.snapshot(HISTORY_LIMIT)
            await _submit_answers(session, before, last)
            return _stream(visitor, session, before, None, last)
        if last["role"] != "user":
            raise InvalidRequestError(
                "The last message must be the user's, or a reply with answers."
            )
        context = following.without(body, *_ChatRequest.__annotations__) or None
        turn, message_id = await _enter(session, agent, asked, context), last["id"]
        del asked, last, context
    await following.until_started(turn)
    return _stream(visitor, session, await session.snapshot(HISTORY_LIMIT), message_id)


async def resume(request: Request, visitor: Visitor) -> Response:
    session = visitor.session(request.path_params["id"])
    snapshot = await session.snapshot(HISTORY_LIMIT)
    # After a recovery, a client may be holding half of a reply that has since been finished.
    lacked = _lacking(request).pop(_page_of(request), None)
    if (run := snapshot.run) is None or not (
        run.live or run.entry == "recover" or run.turn_id == lacked
    ):
        return Response(status_code=204)
    return _stream(visitor, session, snapshot, None)


async def messages(request: Request, visitor: Visitor) -> Response:
    session = visitor.session(request.path_params["id"])
    snapshot = await session.snapshot(whole_number(request, "limit", HISTORY_LIMIT))
    # The turn may end before the page asks for the stream, and the page must still get its reply.
    (lacking := _lacking(request)).pop(_page_of(request), None)
    if snapshot.run is not None and snapshot.run.live:
        lacking[_page_of(request)] = snapshot.run.turn_id
    if len(lacking) > _REMEMBERED_PAGES:
        del lacking[next(iter(lacking))]
    return json_response({"messages": await ui.history(snapshot, Files(visitor, session.id))})


def _lacking(request: Request) -> dict[int, str]:
    """For each page that has loaded its messages in mid-turn, that turn."""
    state = request.app.state
    lacking: dict[int, str] = getattr(state, "lacking_replies", {})
    state.lacking_replies = lacking
    return lacking


def _page_of(request: Request) -> int:
    return hash((request.path_params["id"], *map(request.headers.get, ("authorization", "cookie"))))


async def stop(request: Request, visitor: Visitor) -> Response:
    return json_response(await visitor.session(request.path_params["id"]).interrupt())


async def _enter(
    session: Session, agent: str, asked: _ChatRequest, context: Chunk | None
) -> Turn | None:
    last, on_busy = asked["messages"][-1], asked.get("onBusy", "reject")
    regenerating = asked.get("trigger") == "regenerate-message"
    is_edit = asked.get("messageId") == last["id"]
    # If it never arrived, there is nothing to rewind.
    found = await following.find(session, last["id"]) if regenerating or is_edit else None
    if found is None:
        return await following.send(
            session, agent, [ui.as_input(session.id, last)], on_busy, context=context
        )
    if regenerating and (failed := await _failed_turn_of(session, found.message)):
        # It is the SDK's way to try again after an error, and must not repeat finished tools.
        await session.retry(turn_id=failed, context=context, careful=True)
        return None
    edit = None if regenerating else ui.as_input(session.id, last)
    await following.start_again(session, found, edit, on_busy, context=context)
    return None


async def _failed_turn_of(session: Session, message: Message) -> str | None:
    snapshot = await session.snapshot(HISTORY_LIMIT)
    asked = [each.id for each in snapshot.messages if each.role == "user"]
    is_its_own = snapshot.status == "failed" and asked[-1:] == [message.id]
    return snapshot.run.turn_id if is_its_own and snapshot.run else None


async def _submit_answers(session: Session, snapshot: Snapshot, reply: ui.UIMessage) -> None:
    parts = {part.get("toolCallId"): part for part in ui.parts_of(reply)}
    for pending in snapshot.pending:
        if (answer := ui.answer_in(parts.get(pending.call_id, {}), pending)) is not None:
            # If another tab answered first, the stream shows what came of that.
            with contextlib.suppress(AnswerConflictError):
                await session.submit(pending.call_id, **answer)


def _stream(
    visitor: Visitor,
    session: Session,
    snapshot: Snapshot,
    user_message_id: str | None,
    copy: ui.UIMessage | None = None,
) -> Response:
    asked = [message.id for message in snapshot.messages if message.role == "user"]
    user_message_id = user_message_id or next(reversed(asked), None)
    if user_message_id not in asked or (copy and copy["id"] != ui.reply_id(user_message_id)):
        raise RunStartRejectedError(
            "The conversation has moved on. Load its messages again.",
            cause="expected_mismatch_idle",
        )
    chunks = _chunks(
        visitor, session, snapshot, user_message_id, ui.parts_of(copy) if copy else None
    )
    frames = following.as_frames(
        chunks, lambda error: {"type": "error", "errorText": error.message}, b"data: [DONE]\n\n"
    )
    headers = {"x-vercel-ai-ui-message-stream": "v1"}
    return EventSourceResponse(frames, visitor, headers)


async def _chunks(
    visitor: Visitor,
    session: Session,
    snapshot: Snapshot,
    user_message_id: str,
    held: list[ui.UIPart] | None,
) -> AsyncIterator[list[Chunk]]:
    """The stored part of the reply that the client does not hold, then the rest as it comes."""
    translator = Translator({part["toolCallId"] for part in held or () if "toolCallId" in part})
    translator.note_children(snapshot.pending)
    steps_held = sum(part.get("type") == "step-start" for part in held or ())
    yield [{"type": "start", "messageId": ui.reply_id(user_message_id)}]
    ids = [message.id for message in snapshot.messages]
    for message in snapshot.messages[ids.index(user_message_id) + 1 :]:
        if message.role == "user":
            yield translator.finish(None)
            return
        steps_held -= message.role == "assistant"
        if message.role == "tool" or steps_held < 0:
            yield await _with_files(
                Files(visitor, session.id), message, translator.message(message)
            )
    known = {part.get("toolCallId") for part in held or ()}
    for pending in snapshot.pending:
        yield [] if pending.call_id in known else translator.pending(pending)
    async for event in following.rest_of_turn(session, snapshot):
        # The turn was steered. What follows answers that message, in the stream that sent it.
        if isinstance(event, MessageAdded) and event.message.role == "user":
            yield translator.finish(None)
            return
        if isinstance(event, MessageAdded):
            yield await _with_files(
                Files(visitor, session.id), event.message, translator.event(event)
            )
        else:
            yield translator.event(event)
    result = (await session.read_turn(snapshot.run.id)).result if snapshot.run else None
    yield translator.finish(result)


async def _with_files(files: Files, message: Message, chunks: list[Chunk]) -> list[Chunk]:
    """They go before the chunk that ends the step."""
    made = await files.made_by_the_model(message)
    return [*chunks[:-1], *({"type": "file", **file} for file in made), *chunks[-1:]]


ROUTES = [
    guarded("POST", "/v1/chat/{agent}", chat, signs_in=False),
    guarded("GET", "/v1/chat/{agent}/{id}/stream", resume),
    guarded("GET", "/v1/chat/{agent}/{id}/messages", messages),
    guarded("POST", "/v1/chat/{agent}/{id}/stop", stop),
]
