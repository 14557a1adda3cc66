"""The transcript's tool calls, by the ids that the graph knows them by."""

from typing import Any

import attrs
from langchain_core.messages import ToolMessage

from cellkeep.actors.frameworks.past import KnownCall, Past, call_key
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Outcome, ToolCall
from cellkeep.store_sqlite.values.stored import CallEnding


@attrs.frozen
class Result:
    """`output` is what the tool gave, or the text that stands for it."""

    outcome: Outcome
    output: Any

    def as_message(self, call_id: str, name: str | None) -> ToolMessage:
        if isinstance(self.output, ToolMessage):
            return self.output
        status = "success" if self.outcome == "ok" else "error"
        return ToolMessage(str(self.output), tool_call_id=call_id, name=name, status=status)


def result_from(ending: CallEnding) -> Result:
    text = ending.result if isinstance(ending.result, str) else codec.to_text(ending.result)
    mark = "" if ending.outcome == "ok" else f"[{ending.outcome}] "
    return Result(ending.outcome, mark + text.removeprefix(mark))


class CallBook:
    """Some models use an id again in a later reply. The newest call has it then."""

    def __init__(self, past: Past) -> None:
        self._calls = {known.id: (key, known) for key, known in past.calls.items() if known.id}
        # After a rewind to their results, the graph may stand just before the node that made them.
        last = [message for message in past.messages if message.role != "tool"][-1:]
        self._latest = {call.id for message in last for call in message.tool_calls}

    def add(self, message_key: str, call: ToolCall) -> None:
        self._latest.clear()
        known = KnownCall(call.id, call, None, None, False)
        self._calls[call.id] = call_key(message_key, call.id), known

    def key_of(self, id: str | None) -> str | None:
        return self._calls[id][0] if id in self._calls else None

    def answered(self, id: str) -> str | None:
        """The graph has the call's result now. Give the call's key."""
        return self._calls.pop(id, (None,))[0]

    def result_of(self, id: str | None) -> Result | None:
        """What the session has said of the call, as it does when a turn is stopped."""
        ending = self._calls[id][1].ending if id in self._calls else None
        return None if ending is None else result_from(ending)

    def forget_results(self) -> None:
        self._calls = {id: each for id, each in self._calls.items() if each[1].ending is None}

    def like(self, name: str, arguments: Any) -> list[str]:
        """The ids of such calls that the graph may not have a result for, the open ones first."""
        found = [
            known
            for _, known in list(self._calls.values())
            if (known.call.name, known.call.arguments) == (name, arguments)
            and (
                known.ending is None
                or known.ending.outcome != "ok"
                or known.call.id in self._latest
            )
        ]
        return [known.id for known in sorted(found, key=lambda known: known.ending is not None)]
