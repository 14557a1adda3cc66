"""The journal's records of a graph's tools: that each started, what it asked, and how it ended."""

import base64
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from cellkeep.actors.frameworks.framework_run import CrashPolicy, FrameworkRun
from cellkeep.actors.frameworks.langgraph.calls import CallBook, Result, result_from
from cellkeep.actors.tools.invoking import CUT_OFF_BY_A_RESTART
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.stored import CallEnding

Record = dict[str, Any]

_PREFIX = "tool "


def path_of(task: str, call: str) -> str:
    return str(codec.repair(f"{_PREFIX}{task} {call}".replace("\n", " ")))


class ToolRecords:
    """A record `is_plain` if a node called the tool by itself, with no call from a model."""

    def __init__(
        self, run: FrameworkRun, book: CallBook, policy: CrashPolicy, serde: SerializerProtocol
    ) -> None:
        self._run, self._book, self._policy, self._serde = run, book, policy, serde
        self.by_path: dict[str, Record] = {
            path: each
            for path, each in run.past.records.items()
            if path.startswith(_PREFIX) and each
        }

    def update(self, path: str, changes: Record) -> None:
        self.by_path[path] = record = self.by_path.get(path, {}) | changes
        self._run.link.post_write(self._run.mirror.record, path, record)

    def end(self, path: str, result: Result, *, keep_output: bool) -> None:
        output = self._encoded(result.output) if keep_output else None
        self.update(path, {"state": result.outcome, "output": output})

    def forget(self, *, everything: bool) -> None:
        for path, record in list(self.by_path.items()):
            if everything or record.get("is_plain"):
                del self.by_path[path]
                self._run.link.post_write(self._run.mirror.record, path, None)

    def result_at(self, path: str) -> Result | None:
        record = self.by_path.get(path, {})
        if record.get("state") == "started":
            return result_from(CallEnding("unknown", CUT_OFF_BY_A_RESTART))
        if record.get("state") not in ("ok", "error"):
            return None
        if record["output"] is None:
            return Result(record["state"], "The tool has run already.")
        kind, data = record["output"]
        return Result(record["state"], self._serde.loads_typed((kind, base64.b64decode(data))))

    def will_go_on(self, record: Record) -> bool:
        """Whether the tool runs when its node next does, and so takes its own answers."""
        if record.get("is_plain"):
            return True
        is_rerun = record["state"] == "started" and self._policy.reruns(record.get("name", ""))
        is_given_up = self._book.result_of(record.get("id")) is not None
        return (record["state"] == "paused" or is_rerun) and not is_given_up

    def _encoded(self, output: Any) -> list[str]:
        try:
            kind, data = self._serde.dumps_typed(output)
        except (TypeError, ValueError):
            text = codec.repair(str(getattr(output, "content", output)))
            kind, data = self._serde.dumps_typed(text)
        return [kind, base64.b64encode(data).decode()]
