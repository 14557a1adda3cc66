"""A cell that moves money, and the ways in which callers and tools use it."""

import contextlib
import sqlite3

import trio

from cellkeep import Cell, CellContext, CellkeepError, MethodError

MIGRATIONS = [
    "CREATE TABLE entries (label TEXT NOT NULL, cents INTEGER NOT NULL)",
    "CREATE INDEX by_label ON entries (label)",
]
VAULT = "vault"
FAILURES = ["raises", "breaks a constraint", "rolls back", "catches its rollback"]


def build(cast, is_older, has_a_bug):
    """The cell, and the method that is a tool."""
    cell, checker = Cell("ledger", MIGRATIONS[: 1 if is_older else None]), cast.checker.ledger

    @cell.method
    def book(ctx: CellContext, label: str, cents: int = 0, to: str | None = None) -> str:
        ctx.sql("INSERT INTO entries VALUES (?, ?)", label, cents)
        ctx.emit("booked", {"label": label, "cents": cents, "to": to})
        ctx.broadcast("booked", label)
        if has_a_bug and label.endswith((" in", " later")):
            raise NameError("A bug, which the next deploy mends.")
        is_wanted_at_last = cast.is_calm and label.endswith(" later")
        if label.startswith("unwanted") and to is None and not is_wanted_at_last:
            raise MethodError("Not wanted here.")
        return f"{label} at {ctx.now}"

    @cell.method
    def transfer(ctx: CellContext, label: str, to: str, also: list[str]) -> str:
        receipt = book(ctx, label, -1, to)
        ctx.send(to, book, label=f"{label} in", cents=1)
        if "state" in also:
            ctx.update_state(lambda state: {"calls": [*state.get("calls", []), label]})
        if "alarm" in also:
            ctx.set_alarm(f"{label} later", book, {"label": f"{label} later"}, delay=4)
        if "turn" in also:
            ctx.execute(f"{label} asked")
        if "raises" in also:
            raise MethodError("Planned.")
        if "breaks a constraint" in also:
            ctx.sql("INSERT INTO entries VALUES (NULL, 0)")
        if "rolls back" in also:
            ctx.sql("INSERT OR ROLLBACK INTO entries VALUES (NULL, 0)")
        if "catches its rollback" in also:
            with contextlib.suppress(sqlite3.Error):
                ctx.sql("INSERT OR ROLLBACK INTO entries VALUES (NULL, 0)")
        return receipt

    @cell.method
    def pay(ctx: CellContext) -> str:
        """A model's tool. Each time that it runs it has a new label, so only its call is the same."""
        label, also = draw_transfer(cast)
        return transfer(ctx, label, VAULT, [each for each in also if each != "turn"])

    @cell.on_send_refused
    def refund(ctx: CellContext, refusal):
        book(ctx, f"refund of {refusal.arguments['label']}", 1)

    @cell.on_connect
    def greet(ctx: CellContext):
        checker.connections_seen([each.caller for each in ctx.connections])

    @cell.on_disconnect
    def see_off(ctx: CellContext, connection):
        # A link that breaks while a visitor connects makes it connect again, under a new id.
        book(ctx, f"{connection.id} left")

    return cell, pay


def draw_transfer(cast):
    kind = cast.dice.choice(["doomed", "unwanted", "sound", "sound", "sound"])
    also = [each for each in ("state", "alarm", "turn") if cast.dice.random() < 0.25]
    return f"{kind} {next(cast.numbers)}", also + [cast.dice.choice(FAILURES)] * (kind == "doomed")


async def call_from_a_run(ctx):
    """A tool or step that runs again has the same key, and must not be booked again."""
    with contextlib.suppress(CellkeepError):
        await ctx.board().invoke("ledger.book", {"label": f"by {ctx.idempotency_key}"})


class Callers:
    def __init__(self, clients, recipients):
        self.clients, self.cast, self.recipients = clients, clients.cast, [*recipients, VAULT]
        self.dice, self.checker = self.cast.dice, self.cast.checker.ledger
        self.sent = []

    async def transfer(self, session):
        """Several at once, so that a method that fails has neighbours in its batch."""
        async with trio.open_nursery() as nursery:
            for _ in range(self.dice.choice([1, 2, 4])):
                label, also = draw_transfer(self.cast)
                arguments = {"label": label, "to": self.dice.choice(self.recipients), "also": also}
                self.sent.append((session.id, arguments))
                nursery.start_soon(self.send, session, arguments)

    async def resend(self, session):
        if earlier := [arguments for id, arguments in self.sent if id == session.id]:
            await self.send(session, self.dice.choice(earlier))

    async def send(self, session, arguments):
        label, deploys = arguments["label"], self.cast.checker.deploys
        first = max(0, len(deploys) - 2)  # The one before may still be shutting down.
        with self.clients.expected_errors():
            try:
                answer = await session.invoke("ledger.transfer", arguments, request_id=label)
            except MethodError as error:
                self.checker.refused(arguments, error.message, deploys[first:])
            else:
                self.checker.acknowledged(session.id, arguments, answer.result)

    async def visit(self, session):
        caller = f"visitor {next(self.cast.numbers)}"
        with self.checker.visiting(caller):
            async with self.clients.runtime.connection(session.id, cell="ledger", caller=caller):
                await trio.sleep(self.dice.choice([0, 5]))
