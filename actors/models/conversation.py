"""The transcript in the form that every provider takes, before each protocol spells it."""

import re
import urllib.parse
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from cellkeep.actors.models.model import seal
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Message, Part, ToolCall

# Several providers refuse a history in which their own words come last or twice in a row, as they
# do in a resumed turn.
_GO_ON = Message(id="", role="user", text="Continue from where you stopped.")


def with_other_calls(message: Message, calls: Iterable[ToolCall]) -> Message:
    """Without the reply as the provider spelled it, which holds the old arguments."""
    kept = {k: v for k, v in (message.source_data or {}).items() if k not in ("items", "blocks")}
    return attrs.evolve(message.replace(tool_calls=calls), source_data=kept or None)


@attrs.frozen
class Target:
    """Whom a request is for. `source` marks the data that may go back to it, and to no other."""

    name: str
    source: str
    settings: Mapping[str, Any]
    quirks: frozenset[str]

    def own_data(self, message: Message) -> dict[str, Any]:
        data = message.source_data or {}
        return data if data.get("source") == self.source else {}

    def verbatim(self, message: Message, field: str) -> Any:
        """The reply as the provider spelled it, unless the message has since been edited."""
        own = self.own_data(message)
        is_current = field in own and own.get("of") == seal(message.text, message.tool_calls)
        return own[field] if is_current else None

    def leaves_out(self, field: str) -> bool:
        return field in self.settings and self.settings[field] is None

    def body(self, tools: list[dict[str, Any]], **fields: Any) -> dict[str, Any]:
        """The settings win, but a provider's own tools among them join the agent's."""
        body = {"model": self.name, "tools": tools, "stream": True, **fields, **self.settings}
        if given := self.settings.get("tools"):
            names = [tool.get("function", tool).get("name") for tool in given]
            body["tools"] = [
                *given,
                *(t for t in tools if t.get("function", t)["name"] not in names),
            ]
        body["tools"] = body["tools"] or None
        return {name: value for name, value in body.items() if value is not None}


def source_of(protocol: str, base_url: str, model: str) -> str:
    """One gateway may serve several makers' models, so the name counts, up to its first word."""
    url = urllib.parse.urlsplit(base_url)
    maker, _, name = model.lower().rpartition("/")
    family = maker, re.split(r"[^a-z]", name)[0]
    return codec.digest(protocol, url.netloc.rpartition("@")[2], url.path.rstrip("/"), family)[:12]


def in_order(
    messages: Iterable[Message], sends_own_files: Callable[[Message], object] = lambda _: False
) -> list[Message]:
    """No empty reply, no two replies in a row, results right after their calls, no reply last.

    A reply holds no files in most protocols, so its pictures follow in a message of the user's.
    """
    groups: list[list[Message]] = []
    group_by_call: dict[str | None, list[Message]] = {}
    for message in messages:
        if message.role == "tool" and message.call_id in group_by_call:
            group_by_call[message.call_id].append(message)
        elif message.role != "assistant" or has_content(message):
            groups.append(group := [message])
            group_by_call |= {call.id: group for call in message.tool_calls}
    ordered: list[Message] = []
    for message, *results in groups:
        if ordered and ordered[-1].role == message.role == "assistant":
            ordered.append(_GO_ON)
        ids: list[str | None] = [call.id for call in message.tool_calls]
        files = _files_in(message) if message.role == "assistant" else []
        files = [] if files and sends_own_files(message) else files
        if files and not (message.text.strip() or message.tool_calls):
            message = message.replace(text="(A file.)")
        ordered += [message, *sorted(results, key=lambda result: ids.index(result.call_id))]
        if files:
            parts = Part(type="text", text="[The files of your last reply:]"), *files
            ordered.append(Message(id="", role="user", parts=parts))
    if all(message.role == "system" for message in ordered) or ordered[-1].role == "assistant":
        ordered.append(_GO_ON)
    return ordered


def has_content(reply: Message) -> bool:
    return bool(reply.text.strip() or reply.tool_calls or _files_in(reply))


def _files_in(message: Message) -> list[Part]:
    return [part for part in message.parts if part.type == "file"]


def result_text(message: Message) -> str:
    text = message.result if isinstance(message.result, str) else codec.to_text(message.result)
    if message.outcome != "ok":
        return f"[{message.outcome}] {text}"
    return text if text.strip() else "(no output)"


def call_id(id: str | None, allowed: str) -> str:
    """Another provider may have made the id. Nine letters and digits suit them all."""
    return id if id and re.fullmatch(allowed, id) else codec.digest(id)[:9]


def call_name(call: ToolCall) -> str:
    """A model can invent a name that its own provider refuses to read back."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64]


def call_arguments(call: ToolCall) -> dict[str, Any]:
    """Strict servers refuse a history that holds the model's own broken JSON."""
    return call.arguments if isinstance(call.arguments, dict) else {}


def result_parts(message: Message) -> list[Part]:
    """The files of a result, and the notes that stand for any that were left out."""
    return [part for part in message.parts if part.type == "file" or part.text.strip()]
