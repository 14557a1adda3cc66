"""The commands that span sessions: what waits for an answer, what failed, and what was spent."""

from collections.abc import Sequence
from typing import Any

import click

from cellkeep._cli import options
from cellkeep._cli.retrying import retry_all
from cellkeep._cli.target import Target, existing, on_target
from cellkeep._cli.terminal import when
from cellkeep.actors.api.handles import Sessions
from cellkeep.actors.reports.failures import FailurePage
from cellkeep.actors.reports.usage import UsageGroup
from cellkeep.store_sqlite.disk.index_entries import PendingInfo
from cellkeep.store_sqlite.values import codec

_SHOWN = 5
_NO_MATCH = "No failure matches. `cellkeep failures` lists them all."
_since = click.option(
    "--since", type=options.shown_moment, metavar="TIME", help="An age, such as 12h, or a time."
)


def _table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    cells = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            (cell.rjust if place in right else cell.ljust)(widths[place])
            for place, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


@click.command()
@on_target
async def pending(target: Target) -> None:
    """List the calls that wait for an answer, the oldest first."""
    async with target.open() as source:
        page = await source.pending(limit=1000)
        calls: list[PendingInfo] = [*page.calls]
        while page.next is not None:
            calls += (page := await source.pending(after=page.next, limit=1000)).calls
    rows = [
        (
            when(call.asked_at),
            call.kind,
            call.session_id,
            call.call_id,
            f"{call.name}({codec.to_text(call.arguments)})",
        )
        for call in calls
    ]
    text = _table([("ASKED", "FOR", "ID", "CALL", "TOOL"), *rows])
    target.report({"calls": calls}, text if calls else "Nothing waits for an answer.")


@click.command()
@click.argument("session_id", metavar="ID")
@click.argument("call_id", metavar="CALL")
@click.option("--deny", is_flag=True, help="Refuse the call.")
@click.option("--reason", help="It is stored, and the model is told it for a denial.")
@on_target
async def approve(
    target: Target, session_id: str, call_id: str, deny: bool, reason: str | None
) -> None:
    """Approve or deny a call that `cellkeep pending` lists, on a running server."""
    async with target.open_served() as source:
        session = await existing(source, session_id)
        waiting = {call.call_id: call.kind for call in (await session.snapshot(0)).pending}
        if waiting.get(call_id) == "client_tool":
            raise click.ClickException(
                f"{call_id} waits for a client's result, not for an approval."
                " `cellkeep chat` or the inspector can give one."
            )
        submitted = await session.submit(call_id, approved=not deny, reason=reason)
    verb = "denied" if deny else "approved"
    said = f"{call_id} was {verb} already." if submitted.replayed else f"{verb.title()} {call_id}."
    target.report(submitted, said)


async def _all_failures(source: Sessions, **filters: Any) -> FailurePage:
    first = page = await source.failures(limit=1000, **filters)
    found = [*page.failures]
    while page.next is not None:
        found += (page := await source.failures(after=page.next, limit=1000, **filters)).failures
    return FailurePage(first.causes, tuple(found), None)


@click.command()
@_since
@click.option("--cause", help="List all that have this cause.")
@on_target
async def failures(target: Target, since: float | None, cause: str | None) -> None:
    """Show failed turns, and the sends, alarms and hooks that gave up, grouped by cause."""
    async with target.open() as source:
        found = await _all_failures(source, since=since, cause=cause)
    blocks = []
    for group in found.causes:
        alike = [each for each in found.failures if each.cause == group.cause]
        shown = alike if cause else alike[-_SHOWN:]
        table = _table(
            [("", when(f.failed_at), f.kind, f.name, f.session_id, f.caution or "") for f in shown]
        )
        span = f"from {when(group.first_at)} to {when(group.last_at)}"
        lines = [f"{group.cause}: {group.count}, {span}", _table([("", group.message)]), table]
        if more := len(alike) - len(shown):
            lines.append(f"  and {more} earlier, which --cause lists")
        blocks.append("\n".join(lines))
    report = {"causes": found.causes, "failures": found.failures}
    target.report(
        report, "\n\n".join(blocks) or (_NO_MATCH if since or cause else "Nothing has failed.")
    )


@click.command()
@click.argument("session_id", metavar="[ID]", required=False)
@click.option("--cause", help="Retry all that `cellkeep failures` lists under it.")
@_since
@click.option(
    "--rate", default=5.0, type=click.FloatRange(0, min_open=True), help="How many a second."
)
@click.option("--force", is_flag=True, help="Also retry turns that might do some work twice.")
@on_target
async def retry(
    target: Target,
    session_id: str | None,
    cause: str | None,
    since: float | None,
    rate: float,
    force: bool,
) -> int:
    """Try what has failed again, in the session ID or for one cause, on a running server.

    Each turn goes on as its own caller, and keeps its recorded results. The command waits for
    a turn only if its session has another to retry. It exits with 1 if it could not start one.
    """
    if session_id is None and cause is None:
        raise click.UsageError("Give a session's ID, or --cause. `cellkeep failures` lists both.")
    async with target.open_served() as source:
        if session_id is not None:
            await existing(source, session_id)
        every = (await source.failures(since=since, limit=1)).causes if session_id is None else ()
        listed = await _all_failures(source, since=since, cause=cause, search=session_id or "")
        chosen = [each for each in listed.failures if session_id in (None, each.session_id)]
        outcome = await retry_all(source, chosen, rate, force)
    lines = [
        f"Left the {left.failure.kind} in {left.failure.session_id}. {left.error.message}"
        for left in outcome.left
    ]
    if any(left.error.cause == "may_repeat" for left in outcome.left):
        lines.append("Check those that might do work twice. Then use --force, or `cellkeep drop`.")
    lines.append(f"Retried {len(outcome.retried)} of {len(chosen)}.")
    if outcome.retried:
        lines[-1] += " Any that fail again will be back in `cellkeep failures`."
    if others := {each.cause for each in every} - {each.cause for each in listed.causes}:
        lines.append(f"Other causes were left alone: {', '.join(sorted(others))}.")
    target.report(outcome, "\n".join(lines) if chosen else _NO_MATCH)
    return 1 if outcome.left else 0


@click.command()
@click.argument("session_id", metavar="ID")
@click.option("--all", "every", is_flag=True, help="Also those that are safe to retry.")
@on_target
async def drop(target: Target, session_id: str, every: bool) -> None:
    """Give up the failed turns of the session ID that might do some work twice."""
    async with target.open() as source:
        session = await existing(source, session_id)
        dropped = failed = [run.turn_id for run in (await session.failed_turns()).runs]
        if not every:
            listed = (await _all_failures(source, search=session_id)).failures
            risky = {each.id for each in listed if each.session_id == session_id and each.caution}
            dropped = [each for each in failed if each in risky]
        for turn_id in dropped:
            await session.drop_failed_turn(turn_id)
    text = f"Dropped {len(dropped)} of {len(failed)} failed turns."
    if dropped != failed:
        text += " The rest have no caution. --all drops them too."
    target.report({"dropped": dropped}, text)


@click.command()
@click.option("--by", default="agent", help="agent, model, day, hour or label:NAME.")
@_since
@on_target
async def usage(target: Target, by: str, since: float | None) -> None:
    """Sum up tokens and their cost. Days are in UTC, and --since counts from its hour's start."""

    def row(name: str, group: UsageGroup) -> tuple[str, ...]:
        tokens = group.usage
        counts = group.calls, tokens.input_tokens, tokens.cached_tokens, tokens.output_tokens
        cost = f"${group.cost:,.4f}" if group.cost or not group.unpriced_tokens else ""
        cost += " + ?" if cost and group.unpriced_tokens else "?" * (not cost)
        return name, *(f"{count:,}" for count in counts), cost

    async with target.open() as source:
        found = await source.usage(by=by, since=since)
    heading = by.removeprefix("label:").upper(), "CALLS", "INPUT", "CACHED", "OUTPUT", "COST"
    rows = [row("(none)" if group.key is None else group.key, group) for group in found.groups]
    text = _table([heading, *rows, row("total", found.total)], right=range(1, 6))
    if unpriced := found.total.unpriced_tokens:
        text += f"\n{unpriced:,} tokens have no known price. Prices come from a Budget, or for"
        text += " public models from the extra `prices`."
    if by.startswith("label:") and [group.key for group in found.groups] == [None]:
        text += f"\nNone of these sessions has the label {by.removeprefix('label:')!r}."
    target.report(found, text if rows else "No model has been called.")


COMMANDS = (pending, approve, failures, retry, drop, usage)
