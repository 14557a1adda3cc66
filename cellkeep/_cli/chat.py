"""`cellkeep chat`."""

import contextlib
import functools
import re
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

import click
import trio

from cellkeep._cli import options
from cellkeep._cli.display import Display
from cellkeep._cli.terminal import Keyboard, printable
from cellkeep.actors.api.handles import Session, Turn
from cellkeep.actors.background import open_background
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    AnswerConflictError,
    InvalidRequestError,
    RunStartConflictError,
    RunSupersededError,
)
from cellkeep.store_sqlite.values.records import PendingCall
from cellkeep.transport.client.client import connect

_RECALLED_MESSAGES = 6


@click.command()
@click.argument("address", required=False, metavar="[URL]")
@options.option("--url", default=options.DEFAULT_URL, help="The server.")
@options.option("--session", default="chat", help="The session's id.")
@options.option("--agent", help="Another agent than the session's own, or the server's first.")
@options.client_token
def chat(address: str | None, url: str, session: str, agent: str | None, token: str | None) -> None:
    """Talk to an agent. Ctrl-C stops a reply, and Ctrl-D leaves."""

    async def main() -> None:
        async with connect(address or url, token) as client, open_background() as nursery:
            with trio.open_signal_receiver(signal.SIGINT) as interrupts:
                conversation = _Chat(client.session(session), agent)
                nursery.start_soon(conversation.on_interrupts, interrupts, nursery)
                await conversation.run()

    trio.run(main)


class _Chat:
    def __init__(self, session: Session, agent: str | None) -> None:
        self._session = session
        self._agent = agent
        self._keyboard = Keyboard()
        self._display = Display()
        self._replying: Turn | None = None
        self._shown_seq = 0
        self._has_sent = False

    async def on_interrupts(self, interrupts: AsyncIterator[int], nursery: trio.Nursery) -> None:
        async for _ in interrupts:
            turn, self._replying = self._replying, None
            if turn is None:
                click.echo()
                nursery.cancel_scope.cancel()
            else:
                nursery.start_soon(self._session.interrupt, turn.id)

    async def run(self) -> None:
        snapshot = await self._session.snapshot(_RECALLED_MESSAGES)
        self._display.note(f"Session {snapshot.id!r}. Ctrl-C stops a reply, and Ctrl-D leaves.")
        for message in snapshot.messages:
            self._display.message(message)
        self._shown_seq = snapshot.seq
        if snapshot.run and snapshot.run.live:
            await self._follow(await self._session.turn(snapshot.run.id))
        while (line := await self._ask("> ")) is not None:
            if line:
                await self._send(line)

    async def _send(self, line: str) -> None:
        turn, self._has_sent = await self._start(line), True
        if turn.run.status == "queued":
            self._display.note("queued behind another turn")
            if (current := (await self._session.snapshot(0)).run) and current.turn_id != turn.id:
                await self._follow(await self._session.turn(current.id))
        await self._follow(turn)

    async def _start(self, line: str) -> Turn:
        """After a failure, only a plain input shows that the user has moved on."""
        send = functools.partial(self._session.execute, line, agent=self._agent)
        if (await self._session.snapshot(0)).status == "failed":
            with contextlib.suppress(RunStartConflictError):
                return await send()
        return await send(on_busy="enqueue")

    async def _follow(self, turn: Turn) -> None:
        while True:
            self._replying = turn
            async for event in turn.events():
                seq = getattr(event, "seq", None)
                if seq is None or seq > self._shown_seq:
                    self._display.event(event, typed_here=seq == (turn.run.start_seq or -1) + 1)
                    self._shown_seq = seq or self._shown_seq
            self._replying = None
            result = await turn.result()
            if result.status != "suspended":
                return
            if not await self._answer(result.pending[0]):
                raise click.exceptions.Exit

    async def _answer(self, call: PendingCall) -> bool:
        shown = printable(f"{call.name}({codec.to_text(call.arguments)})")
        is_approval = call.kind == "approval"
        prompt = f"Approve {shown}? [y/N] " if is_approval else f"Result of {shown}: "
        answer = None
        while answer is None:
            if (line := await self._ask(prompt)) is None:
                return False
            answer = _verdict(line) if is_approval else self._result(line)
            if answer is None and not sys.stdin.isatty():
                raise click.ClickException(
                    f"The session waits for an answer about {shown}, so that line was not sent."
                )
            if answer is None:
                self._display.note('Answer "y" or "n". A reason may follow, as in "n: too late".')
        try:
            await self._session.submit(call.call_id, **answer)
        except (AnswerConflictError, RunSupersededError) as error:
            self._display.note(error.message)
        return True

    def _result(self, line: str) -> dict[str, Any] | None:
        try:
            return {"result": codec.parse(line, "")}
        except InvalidRequestError:
            # A pipe's first line was written before its sender could see the question.
            return {"result": line} if sys.stdin.isatty() or self._has_sent else None

    async def _ask(self, prompt: str) -> str | None:
        click.echo(prompt, nl=False)
        line = await self._keyboard.line()
        if line is None or not sys.stdin.isatty():
            click.echo(printable(line or ""))
        return line


def _verdict(line: str) -> dict[str, Any] | None:
    if re.fullmatch(r"(y|yes)[.!]?", line, re.IGNORECASE):
        return {"approved": True}
    if denial := re.fullmatch(r"(?:no?[.!]?|no? *[:,] *(.+))?", line, re.IGNORECASE):
        return {"approved": False, "reason": denial[1]}
    return None


COMMANDS = (chat,)
