"""A framework's approvals and interrupts, as pending calls.

A run asks its questions in the commit that suspends it. The run that goes on meets them again, and
then finds their answers.
"""

from typing import Any, Literal

from cellkeep.actors.frameworks.link import Link
from cellkeep.actors.frameworks.mirror import Mirror, Said
from cellkeep.actors.frameworks.past import Past
from cellkeep.store_sqlite.rules.runs import mirroring
from cellkeep.store_sqlite.values.records import ToolCall
from cellkeep.store_sqlite.values.stored import CallEnding

Kind = Literal["approval", "client_tool"]

APPROVED = CallEnding("ok", True)


class Questions:
    """Each method gives the answer, or notes the question and gives `None`."""

    def __init__(self, link: Link, mirror: Mirror, past: Past) -> None:
        self._link, self._mirror, self._past = link, mirror, past
        # A turn may have failed because of an answer, so a retry asks again.
        self.has_used_its_answers = link.port.run.entry == "retry"
        self._unasked: dict[str, tuple[Kind, Said | None]] = {}
        # The keys of the client tools that only an approver may answer.
        self.guarded: set[str] = set()

    def about_call(self, key: str, kind: Kind, name: str, arguments: Any) -> CallEnding | None:
        """`key` is that of a call in the transcript."""
        known, again = self._past.calls.get(key), f"{key} {kind}"
        # A call is asked about only once, so a second question needs a call of its own.
        if again in self._past.calls or (known and known.question not in (None, kind)):
            return self.on_its_own(again, kind, name, arguments)
        if known is not None and (known.ending or known.is_approved):
            return known.ending or APPROVED
        self._unasked[key] = kind, None
        return None

    def on_its_own(self, key: str, kind: Kind, name: str, arguments: Any) -> CallEnding | None:
        """The question gets a message of its own, with one call."""
        if not self.has_used_its_answers and (known := self._past.calls.get(key)) is not None:
            if known.is_approved:
                self._link.post(self._mirror.end_call, key, "ok", True)
                return APPROVED
            if known.ending is not None and known.ending.outcome != "not_executed":
                return known.ending
        call = ToolCall(id="", name=name, arguments=arguments)
        self._unasked[key] = kind, Said(key=key, calls=[call], is_question=True)
        return None

    @property
    def has_unasked(self) -> bool:
        return bool(self._unasked)

    def ask(self) -> None:
        """On the trio loop, just before the commit that suspends the run."""
        for key, (kind, said) in self._unasked.items():
            if said is not None:
                self._mirror.say(said)
            self._link.stage(mirroring.ask, key, kind, key in self.guarded)
