"""A run of a framework whose history is a list of messages, and whose turn is run again.

After a crash or a wait, the turn starts from the top, and each *unit* that has a record gives that
instead of running. The history is saved with each reply and at the end of the turn. Whatever the
transcript has after that, such as the results of a turn that was stopped, is converted and added.
The exception is what was *refused*: by the provider, or by the agent before it asked a model, as a
guardrail does.
"""

import collections
from typing import Any

import attrs

from cellkeep.actors.frameworks.framework_run import FrameworkRun, Made
from cellkeep.actors.frameworks.history_rows import Version, version_from
from cellkeep.actors.frameworks.past import REFUSED_RESULT
from cellkeep.actors.frameworks.questions import Kind
from cellkeep.actors.models.conversation import in_order
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.rules.runs.mirroring import Unfinished
from cellkeep.store_sqlite.rules.transcript import framework_history
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.stored import CallEnding

# The record of a unit that has begun, and may have had its effect.
STARTED = "started"


class ReplayedRun(FrameworkRun):
    # It names the records, and changes when a caller retries or resumes the turn.
    attempt: str

    def __init__(self, port: Port, framework: str) -> None:
        super().__init__(port)
        self._space = f"{framework}\n{port.run.agent}"
        self._refusals = f"{framework} refused\n{port.run.agent}"
        self.version: Version | None = None
        # What the driver made of `version`, if the session's last run left that in memory.
        self.parsed: Any = None
        self.has_begun = self.has_asked_a_model = False
        self._prompt_id: str | None = None
        self._history_position = 0
        self._counts = collections.Counter[str]()

    def read(self, tx: Transaction, unfinished: Unfinished) -> int:
        # A replay must begin with the very history that the first run began with.
        self.attempt = codec.digest(unfinished.origin.id, unfinished.origin.started_at)[:16]
        self._start: int = unfinished.records.get(self.attempt, tx.head.message_count)
        if row := framework_history.newest(tx, self._space, self._start):
            name, self.version, self.parsed = self.port.memory.pop(self._space, [None] * 3)
            if self.version is None or (name, self.version.number) != (row.name, row.number):
                self.version = version_from(row.number, framework_history.pieces(tx, row.number))
                self.parsed = None
            self._history_position = row.position
        refusals = framework_history.newest(tx, self._refusals)
        self._refused: list[str] = codec.decode(refusals.body) if refusals else []
        # One message earlier, since the history may end in a reply whose results follow.
        return self._history_position - 1

    def unheard(self) -> tuple[list[Message], Message | None]:
        """The messages that the saved history lacks, and the user's newest, if they end in that."""
        past = self.past
        if self.attempt not in past.records:
            self.link.post(self.mirror.record, self.attempt, self._start)
        recent = past.messages[: self._start - past.first]
        saved_count = max(0, self._history_position - past.first)
        # The saved reply is put in order with the rest, since its results must follow it.
        ordered = in_order(recent, sends_own_files=lambda _: True)
        known = {message.id for message in recent[:saved_count]}
        new = past.as_the_framework_names_them([m for m in ordered if m.id not in known])
        prompt = new.pop() if new and new[-1].role == "user" else None
        # After a handoff, the turn's input is followed by the call that handed it over.
        handed = [m for m in new if m.role == "user" and self.port.run.handed_from]
        self._prompt_id = prompt.id if prompt else handed[-1].id if handed else None
        # With no prompt this is a retry, which sends the turn's results as it did before.
        results = {message.id for message in new if message.role == "tool" and prompt is None}
        refused = set(self._refused) - results - {self._prompt_id}
        new = [
            attrs.evolve(message, result=REFUSED_RESULT) if message.id in refused else message
            for message in new
            if message.id not in refused or message.role != "user"
        ]
        return new, prompt

    async def deps_from(self, made: Made) -> Any:
        deps = self.port.kernel.services.deps
        if made.given is not None:
            deps = await self.made_for_the_turn(made)
            self.deps.restore_all(but_for=self.attempt)
        self.has_begun = True
        return deps

    def history_row(self, data: bytes) -> framework_history.Row:
        row, self.version = self.row_maker.value(self._space, self.attempt, data, self.version)
        return row

    def keep_in_memory(self) -> None:
        self.port.memory[self._space] = self.attempt, self.version, self.parsed

    def path(self, name: str) -> str:
        """The path of the next unit of this name."""
        self._counts[name] += 1
        return codec.to_text([self.attempt, codec.repair(name), self._counts[name]])

    def store(self, path: str, record: dict[str, Any]) -> None:
        """A unit's record, with what the unit changed in `deps`."""
        self.link.post(self.mirror.record_all, self.deps.note(path) | {path: record})
        self.link.post(self.mirror.note_progress)

    async def note_start(self, path: str) -> None:
        self.link.post(self.mirror.record, path, STARTED)
        await self.link.call(self.link.commit)

    def answer(
        self, path: str, key: str, kind: Kind, name: str, given: Any, *, on_its_own: bool = False
    ) -> CallEnding | None:
        """It is recorded, since the call's result will take the answer's place in the session."""
        if (recorded := self.past.records.get(path)) is not None:
            return CallEnding(*recorded)
        ask = self.questions.on_its_own if on_its_own else self.questions.about_call
        answer = ask(key, kind, name, given)
        if answer is not None:
            self.link.post(self.mirror.record, path, codec.copy([answer.outcome, answer.result]))
        return answer

    def refusal(self, unanswered: list[str]) -> framework_history.Row | None:
        if not self.has_begun:
            return None
        if self.mirror.was_refused:
            new = unanswered
        elif self._prompt_id is not None and not self.has_asked_a_model:
            new = [self._prompt_id]
        else:
            return None
        still_here = {message.id for message in self.past.messages}
        body = codec.encode([*(id for id in self._refused if id in still_here), *new])
        return self.row_maker.row(
            self._refusals, self.attempt, framework_history.Kind.LASTING_HEAD, body
        )
