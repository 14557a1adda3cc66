"""What an AG-UI request asks for: a new turn, a new reply, or only to follow.

The protocol has no word for "regenerate". A client that dropped its last reply sends the same
as one that lost its connection before the reply came. So the guess must be harmless: only the
model's last reply is written again, and calls that ran keep their results. To rewind any further,
a client must say `forwardedProps.rewind`.
"""

import contextlib
from typing import Any

from starlette.requests import Request

from cellkeep.actors.agents.agent import Agent
from cellkeep.actors.api.handles import Session, Turn
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    InvalidRequestError,
    NotFoundError,
    RunStartRejectedError,
)
from cellkeep.store_sqlite.values.records import Message
from cellkeep.transport.adapters import ag_ui_messages, following
from cellkeep.transport.adapters.ag_ui_messages import ClientMessage, RunInput
from cellkeep.transport.adapters.following import HISTORY_LIMIT, Chunk

_REMEMBERED_RUNS = 10_000


async def enter(
    request: Request, session: Session, asked: RunInput, *, answered: bool
) -> Turn | None:
    """Return the turn that new messages started, if there were any."""
    name, props = request.path_params["agent"], asked.get("forwardedProps") or {}
    agent = request.app.state.gate.agents.get(name)
    offered = _client_tools(asked, agent) | {"context": asked.get("context") or None}
    # The answers have set the turn going again, and a message that came with them follows it.
    on_busy = props.get("onBusy", "enqueue" if answered else "reject")
    said = [m for m in asked["messages"] if m["role"] in ("user", "assistant", "tool")]
    run_id = codec.digest(session.id, asked["runId"], said[-1]["id"] if said else None)
    is_repeat = _note_request(request, codec.digest(session.id, asked["runId"]))
    if new := await _new_messages(session, said):
        input = [ag_ui_messages.as_input(session.id, message, asked["runId"]) for message in new]
        return await following.send(session, name, input, on_busy, **offered)
    if not said or answered or asked.get("resume") or await _is_known_run(session, run_id):
        return None
    found = await following.find(session, said[-1]["id"]) if said[-1]["role"] == "user" else None
    if found and asked["runId"] == ag_ui_messages.sent_in(found.message):
        return None
    if found and props.get("rewind") is True:
        edit = ag_ui_messages.as_input(session.id, said[-1], asked["runId"])
        await following.start_again(session, found, edit, on_busy, run_id=run_id, **offered)
    elif found and not is_repeat and _is_edited(said[-1], found.message, agent):
        raise InvalidRequestError(
            f"The message {found.message.id!r} is stored with other text. To edit it, send"
            ' forwardedProps: {"rewind": true}. To load the history, send no messages.'
        )
    # Only the built-in loop can answer again. A workflow would take all its steps again.
    elif not is_repeat and agent is not None and agent.model is not None:
        await _reply_again(session, said[-1], run_id=run_id, **offered)
    return None


def _is_edited(sent: ClientMessage, stored: Message, agent: Agent | None) -> bool:
    """With `on_input`, the stored text may always have differed from the client's."""
    if agent is not None and any(hasattr(each, "on_input") for each in agent.middleware):
        return False
    return ag_ui_messages.text_of(sent) != stored.text


def _client_tools(asked: RunInput, agent: Agent | None) -> Chunk:
    tools = [
        {name: value for name, value in tool.items() if value is not None}
        for tool in asked.get("tools") or ()
        if agent is not None and agent._allows_client_tool(tool["name"])
    ]
    return {"client_tools": tools} if tools else {}


def _note_request(request: Request, key: str) -> bool:
    """Whether this run has asked before. One that only followed has left no trace in the file."""
    state = request.app.state
    seen = state.ag_ui_runs = getattr(state, "ag_ui_runs", {})
    is_repeat, seen[key] = key in seen, None
    if len(seen) > _REMEMBERED_RUNS:
        del seen[next(iter(seen))]
    return is_repeat


async def _new_messages(session: Session, said: list[ClientMessage]) -> list[ClientMessage]:
    new: list[ClientMessage] = []
    for message in reversed(said):
        if message["role"] != "user" or await following.find(session, message["id"]):
            break
        # An earlier message may be queued, or rewound. The last is sent again as a replay.
        # One that is too large to read has been refused already.
        if new and (message.get("isOutline") or await _is_known_run(session, message["id"])):
            break
        new.insert(0, message)
    return new


async def _reply_again(session: Session, last: ClientMessage, **options: Any) -> None:
    """Only if the client's list ends inside the latest turn, and that turn has ended."""
    now = await session.snapshot(HISTORY_LIMIT)
    asked_at = [at for at, message in enumerate(now.messages) if message.role == "user"]
    if not asked_at or (now.run is not None and now.run.live):
        return
    turn = now.messages[asked_at[-1] :]
    answers_a_call = last["role"] == "tool" and last.get("toolCallId") in [
        m.call_id for m in turn[1:]
    ]
    if last["id"] != turn[0].id and not answers_a_call:
        return
    end = await session.find_message(turn[-1].id)
    checkpoint_id = end.checkpoint_before if turn[-1].role == "assistant" else end.checkpoint_after
    if checkpoint_id is not None:
        expect: Any = {"run_id": now.run.id if now.run else None}
        await session.resume(checkpoint_id=checkpoint_id, expect=expect, **options)


async def _is_known_run(session: Session, run_id: str) -> bool:
    with contextlib.suppress(NotFoundError, RunStartRejectedError):
        return bool(await session.read_turn(run_id))
    return False
