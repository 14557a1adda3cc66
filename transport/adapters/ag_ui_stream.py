"""A turn's events as AG-UI's events."""

import re

from cellkeep.store_sqlite.values import events
from cellkeep.store_sqlite.values.records import Message
from cellkeep.transport.adapters import ag_ui_messages, following
from cellkeep.transport.adapters.following import Chunk


class Translator:
    """`stored` is the history as the client is sent it, and `held` its own ids and roles."""

    def __init__(self, stored: list[Chunk], held: dict[str, str]) -> None:
        self._stored = stored
        self._held_ids = set(held)
        self._held = [id for id, role in held.items() if role == "reasoning"]
        # The reply under way: its id, what the client shows of it, and which part is open.
        self._message_id = ""
        self._shown = {"reasoning": 0, "text": 0}
        self._open: str | None = None

    def opening(self) -> list[Chunk]:
        """A client only appends what it lacks, so first take away whatever it holds after a gap."""
        has = "".join("y" if message["id"] in self._held_ids else "n" for message in self._stored)
        snapshot = self.messages_snapshot()
        if (gap := re.search("y(n)+y", has)) is None:
            return [snapshot]
        return [{**snapshot, "messages": self._stored[: gap.start() + 1]}, snapshot]

    def messages_snapshot(self) -> Chunk:
        messages = list(self._stored)
        # Unless a snapshot has some reasoning, the client keeps its own. So blank that instead.
        if all(message["role"] != "reasoning" for message in messages):
            messages += [{"id": id, "role": "reasoning", "content": ""} for id in self._held]
        return {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def event(self, event: events.Event) -> list[Chunk]:
        match event:
            case events.TextDelta():
                return self._show(event.message_id, "text", event.text)
            case events.ReasoningDelta():
                return self._show(event.message_id, "reasoning", event.text)
            case events.Partial():
                chunks = self.take_back()
                chunks += self._show(event.message_id, "reasoning", event.reasoning)
                return chunks + self._show(event.message_id, "text", event.text)
            case events.RunTerminated():
                return self.take_back()
            case events.MessageAdded():
                return self._message(event.message)
            case events.StateChanged():
                return [{"type": "STATE_SNAPSHOT", "snapshot": event.state}]
            case events.CustomEvent():
                return [{"type": "CUSTOM", "name": event.name, "value": event.data}]
        return []

    def take_back(self) -> list[Chunk]:
        """A snapshot without the unfinished message makes the client drop it."""
        if not any(self._shown.values()):
            return []
        if self._shown["reasoning"]:
            self._held = list({*self._held, self._about("reasoning")["messageId"]})
        return [*self._end_reply(), self.messages_snapshot()]

    def _show(self, message_id: str, kind: str, text: str) -> list[Chunk]:
        if not text:
            return []
        chunks = [] if self._open == kind else self._close()
        self._message_id = message_id
        about = self._about(kind)
        if self._open is None and kind == "text":
            chunks.append({"type": "TEXT_MESSAGE_START", **about, "role": "assistant"})
        elif self._open is None:
            chunks.append({"type": "REASONING_START", **about})
            chunks.append({"type": "REASONING_MESSAGE_START", **about, "role": "reasoning"})
        self._open = kind
        self._shown[kind] += len(text)
        return [*chunks, {"type": f"{kind.upper()}_MESSAGE_CONTENT", **about, "delta": text}]

    def _about(self, kind: str) -> Chunk:
        reasoning_id = ag_ui_messages.reasoning(self._message_id, "")["id"]
        return {"messageId": self._message_id if kind == "text" else reasoning_id}

    def _close(self) -> list[Chunk]:
        kind, self._open = self._open, None
        if kind is None:
            return []
        ends = (
            ["TEXT_MESSAGE_END"] if kind == "text" else ["REASONING_MESSAGE_END", "REASONING_END"]
        )
        return [{"type": end, **self._about(kind)} for end in ends]

    def _end_reply(self) -> list[Chunk]:
        self._shown = dict.fromkeys(self._shown, 0)
        return self._close()

    def _message(self, message: Message) -> list[Chunk]:
        translated = ag_ui_messages.translate(message)
        chunks = self._reply(message, translated[-1]) if message.role == "assistant" else []
        self._stored += translated
        if message.role == "tool":
            result = {"toolCallId": message.call_id, "content": translated[-1]["content"]}
            chunks.append({"type": "TOOL_CALL_RESULT", "messageId": message.id, **result})
        elif message.role == "user":  # It steered the turn, perhaps from another tab.
            chunks.append(self.messages_snapshot())
        return chunks

    def _reply(self, message: Message, shown: Chunk) -> list[Chunk]:
        written = {"reasoning": following.reasoning_of(message), "text": message.text}
        # An interrupted reply is stored without its reasoning.
        chunks = self.take_back() if self._shown["reasoning"] > len(written["reasoning"]) else []
        for kind, text in written.items():
            chunks += self._show(message.id, kind, text[self._shown[kind] :])
        chunks += self._end_reply()
        for call in shown.get("toolCalls", ()):
            about, function = {"toolCallId": call["id"]}, call["function"]
            named = {"toolCallName": function["name"], "parentMessageId": message.id}
            chunks += [
                {"type": "TOOL_CALL_START", **about, **named},
                {"type": "TOOL_CALL_ARGS", **about, "delta": function["arguments"]},
                {"type": "TOOL_CALL_END", **about},
            ]
        return chunks
