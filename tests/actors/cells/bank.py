"""The cell that most of these tests use. It is also an app for `cellkeep serve`."""

import sqlite3

from cellkeep import Cell, CellContext, MethodError

account = Cell(
    "account",
    migrations=[
        """CREATE TABLE entries (label TEXT NOT NULL, cents INTEGER NOT NULL);
        CREATE TABLE unique_names (name TEXT PRIMARY KEY)"""
    ],
)


@account.method(public=True)
def balance(ctx: CellContext) -> int:
    """The sum of all entries."""
    return ctx.sql("SELECT coalesce(sum(cents), 0) FROM entries")[0][0]


@account.method
def labels(ctx: CellContext) -> list[str]:
    return [row["label"] for row in ctx.sql("SELECT label FROM entries ORDER BY rowid")]


@account.method(public=True)
def deposit(ctx: CellContext, cents: int, label: str = "deposit") -> int:
    """Add money."""
    ctx.sql("INSERT INTO entries VALUES (?, ?)", label, cents)
    if balance(ctx) < 0:
        raise MethodError("Not enough money.", cause="overdrawn")
    return balance(ctx)


@account.method(public=True)
def transfer(ctx: CellContext, to: str, cents: int, label: str = "transfer") -> None:
    deposit(ctx, -cents, f"out {label}")
    ctx.send(to, deposit, cents=cents, label=f"in {label}")


@account.method
def query(ctx: CellContext, sql: str, parameters: list | None = None) -> list:
    return [list(row) for row in ctx.sql(sql, parameters or [])]


@account.method(public=True)
def do_everything_then(ctx: CellContext, sql: str, catch: bool = False) -> None:
    deposit(ctx, 1, "doomed")
    ctx.update_state(lambda state: {"doomed": True})
    ctx.emit("doomed")
    ctx.broadcast("doomed")
    ctx.set_alarm("doomed", deposit, {"cents": 1}, delay=1)
    ctx.send("neighbour", deposit, cents=1)
    try:
        ctx.sql(sql)
    except (sqlite3.Error, MethodError):
        if not catch:
            raise
