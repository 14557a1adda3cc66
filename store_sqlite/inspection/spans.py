"""Putting a turn's spans together from its runs, events, model calls and work notes."""

import collections
from collections.abc import Iterator
from typing import Any

import attrs
from msgspec.structs import replace

from cellkeep.store_sqlite.inspection import turns
from cellkeep.store_sqlite.rules import work_notes
from cellkeep.store_sqlite.rules.transcript import model_calls, tool_calls
from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values import codec, events
from cellkeep.store_sqlite.values.model_calls import CallFacts
from cellkeep.store_sqlite.values.records import Failure, Message, Usage
from cellkeep.store_sqlite.values.stored import StoredRun
from cellkeep.store_sqlite.values.work_notes import Raised, WorkNote

_EVENTS = "SELECT body FROM _ck_events WHERE seq BETWEEN ? AND ? ORDER BY seq"
_UNREAD = "SELECT data FROM _ck_signals WHERE name = ? AND abs(time - ?) < 0.001"
_MODEL_ENDINGS = {"stop": "ok", "tool_calls": "ok", "length": "cut off", None: "stopped"}


@attrs.define(kw_only=True, eq=False)
class TraceSpan:
    """One row of a trace. It has no `ended_at` while it lasts.

    `facts` are small. `details` may be large, and are sent only for the span that is open.
    """

    id: str
    kind: str
    name: str
    run_id: str | None
    started_at: float
    # Where it began among the events. It orders spans that began in the same millisecond.
    seq: float = 0
    ended_at: float | None = None
    status: str = "running"
    depth: int = 0
    error: Raised | None = None
    usage: Usage | None = None
    facts: dict[str, Any] = attrs.Factory(dict)
    details: dict[str, Any] = attrs.Factory(dict)
    inner: list["TraceSpan"] = attrs.Factory(list)


def of_turn(tx: Transaction, runs: list[StoredRun]) -> list[TraceSpan]:
    """Each run, and under it what began during it, in the order of time."""
    ids = [run.id for run in runs]
    notes = work_notes.of_runs(tx, ids)
    records = model_calls.of_runs(tx, ids)
    if (draft := tx.draft) is not None and draft.run_id == ids[-1]:
        notes += [(draft.run_id, note) for note in draft.work_notes]
        records += [
            (None, draft.run_id, tx.head.seq, call.model.name, call.facts)
            for call in draft.model_calls
        ]
    story = _Story(runs, [note for _, note in notes])
    story.runs[ids[0]].details["input_text"] = turns.input_of(tx, runs)
    for body in tx.values(_EVENTS, *turns.seqs_of(tx, runs)):
        story.take(load_event(body))
    story.finish(tx)
    for span in (*_model_spans(records, story.replies), *_step_spans(notes), *story.spans):
        story.runs[span.run_id or ""].inner.append(span)
    return list(_in_rows(list(story.runs.values()), 0))


def _in_rows(spans: list[TraceSpan], depth: int) -> Iterator[TraceSpan]:
    for span in sorted(spans, key=lambda span: (span.started_at, span.seq)) if depth else spans:
        yield attrs.evolve(span, depth=depth, inner=[])
        yield from _in_rows(span.inner, depth + 1)


def _error_of(failure: Failure | None) -> Raised | None:
    return None if failure is None else Raised(failure.message)


def _model_spans(
    records: list[tuple[int | None, str, int, str, CallFacts]], replies: dict[str | None, Message]
) -> Iterator[TraceSpan]:
    for count, (number, run_id, seq, model, facts) in enumerate(records):
        is_live = number is None and facts.finish_reason is None
        failure = facts.attempts[-1].error if facts.attempts else None
        status = _MODEL_ENDINGS.get(facts.finish_reason) or str(facts.finish_reason)
        if failure or is_live:
            status = "error" if not is_live else "retrying" if facts.attempts else "running"
        span = TraceSpan(
            id=f"model-{count}",
            kind="model",
            name=model,
            run_id=run_id,
            started_at=facts.started_at,
            seq=seq,
            ended_at=None if is_live else facts.started_at + facts.seconds,
            status=status,
            error=_error_of(failure),
            usage=Usage(*facts.usage),
            facts={
                "number": number,
                "cause": failure and failure.cause,
                "asked_by": facts.asked_by,
                "is_repaired": bool(facts.sent.left_out),
            },
            details={"reply": replies.get(facts.message_id)},
        )
        free_at = facts.started_at
        for place, attempt in enumerate(facts.attempts if is_live or facts.attempts[1:] else (), 1):
            is_last = attempt.error is None
            span.inner.append(
                attrs.evolve(
                    span,
                    id=f"{span.id}.{place}",
                    kind="attempt",
                    name=f"{place}: {attempt.model}",
                    started_at=attempt.started_at,
                    ended_at=None if is_last and is_live else attempt.started_at + attempt.seconds,
                    status="error" if not is_last else "running" if is_live else status,
                    error=_error_of(attempt.error),
                    usage=None,
                    facts={
                        "cause": attempt.error and attempt.error.cause,
                        "pause": attempt.started_at - free_at,
                    },
                    details={},
                    inner=[],
                )
            )
            free_at = attempt.started_at + attempt.seconds
        yield span


def _step_spans(notes: list[tuple[str, WorkNote]]) -> Iterator[TraceSpan]:
    """Only the outermost. The others are their `inner` spans."""
    # A step's note is stored when it ends, so its id cannot come from its place among them.
    seen = collections.Counter[str]()
    newest: dict[tuple[str, str], TraceSpan] = {}
    steps = [(run_id, note) for run_id, note in notes if note.kind in ("step", "attempt")]
    for run_id, note in sorted(steps, key=lambda each: (each[1].started_at, len(each[1].within))):
        seen[stem := f"step-{note.name}-{round(note.started_at * 1000)}"] += 1
        span = newest[run_id, note.path] = TraceSpan(
            id=f"{stem}-{seen[stem]}",
            kind="step",
            name=note.name,
            run_id=run_id,
            started_at=note.started_at,
            seq=note.seq,
            ended_at=note.ended_at,
            status="running" if note.ended_at is None else note.outcome,
            error=note.raised,
            facts={"is_tried_again": note.kind == "attempt"},
            details={"input_text": note.input, "output_text": note.output},
        )
        if outer := newest.get((run_id, note.within)):
            outer.inner.append(span)
        else:
            yield span


class _Story:
    """The spans that a turn's events tell of: runs, tool calls, waits and signals."""

    def __init__(self, runs: list[StoredRun], notes: list[WorkNote]) -> None:
        self._notes: dict[Any, WorkNote] = {(note.kind, note.name): note for note in notes}
        self._read = [note for note in notes if note.kind == "signal"]
        self.runs = {run.id: _run_span(run, self._notes.get(("run", run.id))) for run in runs}
        self.spans: list[TraceSpan] = []
        self.replies: dict[str | None, Message] = {}
        self._last = runs[-1]
        self._run_id = runs[0].id
        self._calls: dict[str | None, TraceSpan] = {}
        self._waits: dict[object, list[TraceSpan]] = collections.defaultdict(list)

    def take(self, event: Any) -> None:
        if event.run_id in self.runs:
            self._run_id = event.run_id
        match event:
            case events.MessageAdded():
                self._take_message(event)
            case events.RunTerminated() if event.run_id in self.runs:
                self.runs[self._run_id].facts["ended_by"] = event.reason
                if event.reason == "recovered":
                    self.runs[self._run_id].status = "lost"
            case events.RunFinished(status="suspended") if event.run_id in self.runs:
                self.runs[self._run_id].ended_at = event.time  # Even if it was stopped later.
            case events.ChildStarted() if call := self._calls.get(event.call_id):
                call.kind, call.facts["child"] = "sub-agent", event.child
            case events.CallPending():
                wait = self._begin_wait(event, event.call_id, event.name)
                wait.facts = {"until": event.deadline, "for": event.kind, "child": event.child}
                wait.details["input"] = event.arguments
            case events.CallAnswered():
                said = {"by": event.by, "reason": event.reason}
                self._end_wait(event.call_id, event.time, event.answer, **said)
                if call := self._calls.get(event.call_id):
                    call.started_at, call.seq = event.time, event.seq
                    if event.answer == "approved":
                        call.run_id = None  # It is the run that goes on which calls it.
            case events.RunStarted():
                for call in self._calls.values():
                    # No tool is at work while its run is suspended.
                    if call.run_id is None or (event.entry == "continue" and call.kind == "tool"):
                        call.run_id, call.started_at, call.seq = event.run_id, event.time, event.seq
            case events.WaitStarted():
                wait = self._begin_wait(event, (event.kind, event.name), event.name or "")
                wait.facts = {"until": event.until, "for": event.kind}
            case events.WaitEnded():
                is_late = event.kind == "signal" and event.by == "time"
                how = (
                    "cancelled" if event.by == "cancellation" else "timed out" if is_late else "ok"
                )
                ended = self._end_wait((event.kind, event.name), event.time, how)
                if ended and (read := next((n for n in self._read if n.seq == event.seq), None)):
                    ended.details["output_text"] = read.input
            case events.SignalReceived():
                signal = self._add(event, "signal", event.name)
                signal.ended_at, signal.status = event.time, "received"

    def finish(self, tx: Transaction) -> None:
        for span in self.spans:
            span.run_id = span.run_id or self._last.id
            if span.kind == "signal":
                self._add_data(tx, span)
            if span.ended_at is None and not self._last.live:
                span.ended_at, span.status = self._last.ended_at, "stopped"
        for span in self.spans:
            if span.kind == "sub-agent":
                span.facts["waited"] = _time_waited(self.spans, span.facts["child"], tx.now)
                spent = "SELECT usage FROM _ck_children WHERE id = ?"
                span.usage = tx.one(Usage, spent, span.facts["child"])
        for call in tool_calls.open_calls(tx) if self._last.live else ():
            if call.id in self._calls and call.stage not in ("started", "delegated"):
                self._calls[call.id].status = "waiting"

    def _add_data(self, tx: Transaction, signal: TraceSpan) -> None:
        alike = (
            n for n in self._read if (n.name, n.started_at) == (signal.name, signal.started_at)
        )
        if (note := next(alike, None)) is not None:
            self._read.remove(note)
            signal.details["input_text"] = note.input
        elif data := tx.value(_UNREAD, signal.name, signal.started_at):
            signal.status, signal.details["input"] = "unread", codec.decode(data)

    def _take_message(self, event: events.MessageAdded) -> None:
        message, run = event.message, self.runs[self._run_id]
        if message.role == "tool":
            if (call := self._calls.pop(message.call_id, None)) is not None:
                call.ended_at, call.status = event.time, message.outcome or "ok"
                call.run_id, call.details["result"] = call.run_id or self._run_id, message
                said = Raised(message.result) if isinstance(message.result, str) else None
                if call.status != "ok":
                    note = self._notes.get(("tool", message.call_id))
                    call.error = note.raised if note else said
                if changed := self._notes.get(("arguments", message.call_id)):
                    call.facts["is_changed"], call.details["changed_input"] = True, changed.input
        elif message.role != "assistant":
            run.details["input_text"] = message.text
        else:
            self.replies[message.id], run.details["reply"] = message, message
            for made in message.tool_calls:
                call = self._calls[made.id] = self._add(event, "tool", made.name)
                call.id, call.details["input"] = f"call-{made.id}", made.arguments

    def _add(self, event: events.NumberedEvent, kind: str, name: str) -> TraceSpan:
        id = f"{kind}-{event.seq}"
        span = TraceSpan(id=id, kind=kind, name=name, run_id=self._run_id, started_at=event.time)
        span.seq = event.seq - 0.5
        self.spans.append(span)
        return span

    def _begin_wait(self, event: events.NumberedEvent, key: object, name: str) -> TraceSpan:
        self._waits[key].append(wait := self._add(event, "wait", name))
        wait.status = "waiting"
        return wait

    def _end_wait(self, key: object, time: float, status: str, **facts: Any) -> TraceSpan | None:
        wait = None
        if waits := self._waits[key]:
            # Events do not tell sleeps apart, and the one that is due first ends first.
            waits.remove(wait := min(waits, key=lambda wait: wait.facts["until"] or 0))
            wait.ended_at, wait.status, wait.facts = time, status, wait.facts | facts
        return wait


def _time_waited(spans: list[TraceSpan], child: str, now: float) -> float:
    """For answers to a sub-agent's calls, of which several may wait at once."""
    total = reached = 0.0
    for wait in (
        span for span in spans if span.kind == "wait" and span.facts.get("child") == child
    ):
        start, reached = max(reached, wait.started_at), max(reached, wait.ended_at or now)
        total += reached - start
    return total


def _run_span(run: StoredRun, note: WorkNote | None) -> TraceSpan:
    error, raised = _error_of(run.error), note.raised if note else None
    return TraceSpan(
        id=f"run-{run.id}",
        kind="run",
        name=run.agent,
        run_id=run.id,
        started_at=run.started_at or 0,
        ended_at=run.ended_at,
        status=run.status,
        error=replace(raised, message=error.message) if error and raised else error,
        usage=run.usage,
        facts={
            "entry": run.entry,
            "caller": run.caller,
            "cause": run.error and run.error.cause,
            "stop_reason": run.stop_reason,
        },
        details={} if run.output is None else {"output": run.output},
    )
