"""The commands that look at sessions, call and signal them, fork them and delete them."""

from typing import Any

import click

from cellkeep._cli.display import Display
from cellkeep._cli.target import Target, existing, on_target
from cellkeep._cli.terminal import printable, when
from cellkeep.actors.opening import Runtime
from cellkeep.actors.runtime.node.listing import SessionInfo
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.events import Broadcast, Event, NumberedEvent

_COUNT = click.IntRange(0)


@click.command()
@click.option("--search", default="", help="Only ids that contain this.")
@click.option(
    "--label", "labels", multiple=True, metavar="NAME=VALUE", help="Only with this label."
)
@click.option("--status", help="Only in this status, such as paused.")
@click.option("--agent", help="Only those of this agent.")
@click.option("--limit", default=100, type=_COUNT, help="0 lists them all.")
@on_target
async def sessions(target: Target, labels: tuple[str, ...], limit: int, **filters: Any) -> None:
    """List sessions, the most recently written first."""
    if not all("=" in label for label in labels):
        raise click.BadParameter("write it as NAME=VALUE", param_hint="--label")
    filters["labels"] = dict(label.split("=", 1) for label in labels)
    found: list[SessionInfo] = []
    async with target.open() as source:
        after = None
        while True:
            size = min(1000, limit - len(found)) if limit else 1000
            page = await source.sessions(after=after, limit=size, **filters)
            found += page.sessions
            if (after := page.next) is None or len(found) == limit:
                break
    lines = [f"{'STATUS':12}{'MESSAGES':>8}{'KB':>8}  {'UPDATED':21}ID"] + [
        f"{info.status:12}{info.message_count:8}{info.size // 1000:8}"
        f"  {when(info.updated_at):21}{info.id}"
        for info in found
    ]
    lines += ["There are more; raise --limit."] * bool(after)
    target.report({"sessions": found, "next": after}, "\n".join(lines) if found else "No sessions.")


@click.command()
@click.argument("session_id")
@click.option("--limit", default=200, type=_COUNT, help="How many of the newest messages.")
@on_target
async def show(target: Target, session_id: str, limit: int) -> None:
    """Print a session: its status, state, transcript and checkpoints."""
    async with target.open() as source:
        session = await existing(source, session_id)
        snapshot, checkpoints = await session.snapshot(limit), await session.checkpoints(limit=10)
        ended = snapshot.run and (await session.read_turn(snapshot.run.id)).result
    heading = f"{snapshot.id}: {snapshot.status}, version {snapshot.version}"
    heading += f", cell {snapshot.cell}" if snapshot.cell else ""
    target.report(snapshot, f"{heading}\nstate: {codec.to_text(snapshot.state)}")
    if target.as_json:
        return
    display = Display()
    for message in snapshot.messages:
        display.message(message)
    if ended and ended.output not in (None, ended.text):
        display.note(f"output: {codec.to_text(ended.output)}")
    if snapshot.run and snapshot.run.error:
        display.note(f"failed: {snapshot.run.error.message}")
    for call in snapshot.pending:
        display.note(f"waits for {call.kind} of {call.name}, call {call.call_id}")
    for wait in snapshot.waits:
        until = "" if wait.until is None else f" until {when(wait.until)}"
        if wait.kind == "signal":
            display.note(f"waits for the signal {wait.name}{until}")
        elif wait.kind == "child":
            display.note(f"waits for the sub-agent {wait.name}")
        elif wait.kind == "time":
            display.note(f"sleeps{until}" + (f", to try {wait.name} again" if wait.name else ""))
    for alarm in snapshot.alarms:
        display.note(f"wakes at {when(alarm.due)} for {alarm.name}")
    if points := [f"{point.id} ({point.message_count})" for point in checkpoints.checkpoints]:
        display.note(f"newest checkpoints, with their message counts: {', '.join(points)}")


@click.command()
@click.argument("session_id")
@click.option("--after", help="A cursor, or 0 for the start.  [default: the last 20 events]")
@click.option("--follow/--no-follow", default=True, help="Wait for more, if a server is running.")
@on_target
async def tail(target: Target, session_id: str, after: str | None, follow: bool) -> None:
    """Print a session's events, one to a line."""

    def print_event(event: Event) -> None:
        if target.as_json:
            click.echo(codec.to_text(event))
        elif isinstance(event, Broadcast):
            click.echo(printable(f"- broadcast {event.name} {codec.to_text(event.data)}"))
        elif isinstance(event, NumberedEvent):
            fields = codec.decode(codec.pack(event))
            shown = {name: fields[name] for name in fields if name not in ("type", "seq", "time")}
            click.echo(
                printable(f"{event.seq} {when(event.time)} {event.type} {codec.to_text(shown)}")
            )

    async with target.open() as source:
        follow = follow and not isinstance(source, Runtime)
        session = source.session(session_id) if follow else await existing(source, session_id)
        snapshot = await session.snapshot(0)
        cursor, more = after or max(snapshot.trimmed_seq, snapshot.seq - 20), True
        if follow:
            async for event in session.events(cursor):
                print_event(event)
        while more:
            page = await session.read_events(cursor)
            cursor, more = page.cursor, page.more
            for event in page.events:
                print_event(event)


@click.command()
@click.argument("session_id")
@click.argument("method")
@click.argument("arguments", default="{}")
@click.option("--request-id", help="The same request with the same id lands only once.")
@on_target
async def invoke(
    target: Target, session_id: str, method: str, arguments: str, request_id: str | None
) -> None:
    """Call a cell's METHOD, such as sensor.record, on a running server, and print its result.

    ARGUMENTS is a JSON object, such as '{"value": 21.4}'.
    """
    given = codec.parse(arguments, """ARGUMENTS, which should be like '{"value": 1}',""")
    async with target.open_served() as source:
        invoked = await source.session(session_id).invoke(method, given, request_id=request_id)
    target.report(invoked, codec.to_text(invoked.result))


@click.command()
@click.argument("session_id")
@click.argument("name")
@click.argument("value", metavar="[DATA]", default="null")
@click.option("--signal-id", help="The same signal with the same id lands only once.")
@on_target
async def signal(
    target: Target, session_id: str, name: str, value: str, signal_id: str | None
) -> None:
    """Send the signal NAME to a session's workflow. DATA is JSON, such as '{"cents": 500}'."""
    given = codec.parse(value, """DATA, which should be JSON like '{"value": 1}' or '"text"',""")
    async with target.open() as source:
        signalled = await source.session(session_id).signal(name, given, signal_id=signal_id)
    target.report(signalled, f"Sent {name} to {session_id}.")


@click.command()
@click.argument("session_id")
@click.argument("to")
@click.option("--checkpoint", type=_COUNT, help="Fork as at this checkpoint; `show` lists them.")
@on_target
async def fork(target: Target, session_id: str, to: str, checkpoint: int | None) -> None:
    """Copy a session's messages, state, artifacts and tables into the new session TO."""
    async with target.open() as source:
        forked = await source.session(session_id).fork(to, checkpoint_id=checkpoint)
    target.report(forked, f"Forked {session_id} to {to}, with {forked.message_count} messages.")


@click.command()
@click.argument("session_id")
@on_target
async def delete(target: Target, session_id: str) -> None:
    """Delete a session, its sub-agents' sessions and its artifacts."""
    async with target.open() as source:
        if not (outcome := await source.session(session_id).delete()).deleted:
            await existing(source, session_id)
    target.report(outcome, f"Deleted {session_id}.")


COMMANDS = (sessions, show, tail, invoke, signal, fork, delete)
