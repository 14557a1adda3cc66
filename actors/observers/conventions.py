"""An activity as a span's name and attributes, in OpenTelemetry's GenAI semantic conventions."""

import json
from typing import Any

from cellkeep.store_sqlite.values.activities import Activity
from cellkeep.store_sqlite.values.model_calls import NewModelCall
from cellkeep.store_sqlite.values.records import Message

_OPERATIONS = {"turn": "invoke_agent", "model": "chat", "tool": "execute_tool"}
_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "seed")


def name_of(activity: Activity) -> str:
    return f"{_OPERATIONS.get(activity.kind, activity.kind)} {activity.name}"


def attributes_of(session_id: str, activity: Activity) -> dict[str, Any]:
    name, facts, content = activity.name, activity.facts, activity.content
    found: dict[str, Any] = {
        "gen_ai.conversation.id": session_id,
        "gen_ai.operation.name": _OPERATIONS.get(activity.kind),
        "error.type": activity.error,
    }
    if activity.kind == "turn":
        found |= {"gen_ai.agent.name": name, **_messages(content.get("messages", []))}
        found |= {"cellkeep.turn.id": facts["turn_id"], "cellkeep.turn.status": facts["status"]}
    elif activity.kind == "model":
        found |= {"gen_ai.request.model": name, **_model_call(facts["call"], facts["settings"])}
        if instructions := content.get("instructions"):
            found["gen_ai.system_instructions"] = _json([{"type": "text", "content": instructions}])
    elif activity.kind == "tool":
        found |= {"gen_ai.tool.name": name, "gen_ai.tool.call.id": facts["call_id"]}
        found |= {f"gen_ai.tool.call.{key}": _json(value) for key, value in content.items()}
    else:
        found[f"cellkeep.{activity.kind}.name"] = name
    return {key: value for key, value in found.items() if value is not None}


def _model_call(call: NewModelCall, settings: dict[str, Any]) -> dict[str, Any]:
    facts, usage = call.facts, call.usage
    return {
        "gen_ai.provider.name": call.model.provider,
        **{f"gen_ai.request.{name}": settings.get(name) for name in _SETTINGS},
        "gen_ai.response.finish_reasons": [facts.finish_reason] if facts.finish_reason else None,
        "gen_ai.response.time_to_first_chunk": facts.first_token_seconds,
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "cellkeep.model.attempts": len(facts.attempts) or 1,
        "cellkeep.model.asked_by": facts.asked_by,
    }


def _messages(messages: list[Message]) -> dict[str, Any]:
    """What the turn was given, and its last reply. Calls and results are on their own spans."""
    given = [_message(each) for each in messages if each.role in ("user", "system")]
    replies = [
        _message(each) | {"finish_reason": each.finish_reason or "stop"}
        for each in messages
        if each.role == "assistant" and each.text
    ]
    return {
        "gen_ai.input.messages": _json(given) if given else None,
        "gen_ai.output.messages": _json(replies[-1:]) if replies else None,
    }


def _message(message: Message) -> dict[str, Any]:
    return {"role": message.role, "parts": [{"type": "text", "content": message.text}]}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
