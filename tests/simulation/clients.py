"""Callers and operators who act at random."""

import base64
import contextlib

import trio

from cellkeep import (
    CellkeepError,
    NotFoundError,
    RunStartConflictError,
    RunStartRejectedError,
    StorageError,
)
from cellkeep.store_sqlite.values import codec
from tests.simulation import ledger
from tests.simulation.cast import DEPLOYS, file_content
from tests.simulation.checker.loop import SECRET
from tests.simulation.mix import ZONE
from tests.simulation.waiting_job import SIGNALS

SESSIONS = ["a", "b"]
EXCUSES = ("injected", "disk_full", "cluster_unreachable", "fenced", "no_owner")
SCHEDULES = ["30 1 * * *", "30 1 * * *", "30 2 * * *", "0 * * * *", "*/2 * * * *"]


class Clients:
    def __init__(self, runtime, fleet, cast):
        self.runtime, self.fleet, self.machine, self.cast = runtime, fleet, fleet.machine, cast
        self.dice, self.checker, self.features = cast.dice, cast.checker, cast.features
        self.sent, self.signalled = [], []
        bank = ledger.Callers(self, SESSIONS)
        by_feature = {
            "alarms": [self.set_alarm, self.set_alarm],
            "approvals": [self.answer] * 3,
            "boards": [cast.use_board],
            "cells": [bank.transfer] * 3 + [bank.resend, bank.visit],
            "clock changes": [self.move_clock],
            "custom runs": [self.go_on],
            "deploys": [self.deploy],
            "forks": [self.fork],
            "full disk": [self.fill_disk],
            "labels": [self.label],
            "queued input": [self.abandon],
            "rewinds": [self.rewind] * 2,
            "steering": [self.steer] * 4,
            "waits": [self.signal] * 4 + [self.signal_again, self.signal_at_the_timeout],
        }
        self.actions = [self.enter] * 8 + [self.stop, self.resend, self.go_on, self.use_damaged]
        self.actions += [
            each for name in sorted(self.features) for each in by_feature.get(name, ())
        ]

    async def act(self, times):
        for _ in range(times):
            await trio.sleep(self.dice.choice([0, 0.1, 1, 4, 10]))
            with self.expected_errors():
                await self.dice.choice(self.actions)(
                    self.runtime.session(self.dice.choice(SESSIONS))
                )

    @contextlib.contextmanager
    def expected_errors(self):
        try:
            yield
        except CellkeepError as error:
            if isinstance(error, StorageError) and error.cause not in EXCUSES:
                raise
            if type(error) is CellkeepError:
                raise

    async def begin(self, session_id):
        with self.expected_errors():
            # Large enough for its changes to be stored as patches.
            state = {"calls": ["first"], "padding": "x" * 2000}
            await self.runtime.session(session_id).save_state(state, 0)

    async def enter(self, session, **chosen):
        run_id = f"run{len(self.sent)}"
        parts = [{"type": "text", "text": run_id + SECRET * ("middleware" in self.features)}]
        if "attachments" in self.features and self.dice.random() < 0.4:
            name = self.dice.choice(["shared", run_id])
            data = base64.b64encode(file_content(name)).decode()
            parts.append({"type": "file", "name": name, "media_type": "image/png", "data": data})
        choices = ["reject", "reject", "interrupt", "supersede"]
        options = {
            "on_busy": self.dice.choice(
                choices + ["enqueue"] * 4 * ("queued input" in self.features)
            ),
            "agent": self.dice.choice(["root", "job"]) if self.cast.has_jobs else None,
            **chosen,
        }
        self.sent.append(entry := (session.id, run_id, [{"parts": parts}], options))
        await self.send(*entry)

    async def steer(self, session):
        await self.enter(session, on_busy="steer", agent="root")

    async def label(self, session):
        await session.set_labels({"owner": self.dice.choice(["ada", "ada", "bo", None])})

    async def resend(self, session):
        if entries := [entry for entry in self.sent if entry[0] == session.id]:
            await self.send(*self.dice.choice(entries))

    async def send(self, session_id, run_id, input, options):
        self.checker.entry_sent(run_id, options["on_busy"], options["agent"])
        session = self.runtime.session(session_id)
        try:
            turn = await session.execute(input, run_id=run_id, context=run_id, **options)
        except (RunStartConflictError, RunStartRejectedError, NotFoundError):
            self.checker.entry_refused(run_id)
        else:
            self.checker.entry_accepted(session_id, run_id)
            with trio.move_on_after(self.dice.choice([0, 0, 30])):
                if (await turn.result()).status == "failed":
                    await session.retry()

    async def abandon(self, session):
        for run in (await session.snapshot(0)).queued[:1]:
            await session.abandon(run.id)

    async def answer(self, session):
        for call in (await session.snapshot(0)).pending:
            verdict = {"approved": self.dice.random() < 0.8}
            await session.submit(
                call.call_id, **verdict if call.kind == "approval" else {"result": session.id}
            )

    async def signal(self, session, name=None):
        sent = (name or self.dice.choice(SIGNALS), next(self.cast.numbers))
        self.signalled.append((session.id, *sent))
        await self.send_signal(session, *sent)

    async def signal_again(self, session):
        if earlier := [sent for id, *sent in self.signalled if id == session.id]:
            await self.send_signal(session, *self.dice.choice(earlier))

    async def signal_at_the_timeout(self, session):
        for wait in (await session.snapshot(0)).waits:
            if wait.kind == "signal" and wait.until is not None:
                left = wait.until - self.machine.now() + self.dice.choice([-0.01, 0, 0.01])
                await trio.sleep(min(max(0, left), 20))
                await self.signal(session, wait.name)

    async def send_signal(self, session, name, number):
        await session.signal(name, number, signal_id=str(number))
        self.checker.waits.signal_acknowledged(session.id, number)

    async def stop(self, session):
        await self.dice.choice([session.interrupt, session.abort])()

    async def go_on(self, session):
        is_stopped = (await session.snapshot(0)).status == "interrupted"
        await (session.resume() if is_stopped else session.retry(careful=self.dice.random() < 0.5))

    async def some_checkpoint(self, session):
        # An unknown checkpoint is refused only after the live run has given way.
        known = [each.id for each in (await session.checkpoints()).checkpoints]
        return self.dice.choice([*known[-3:], 0, 999])

    async def rewind(self, session):
        checkpoint_id = await self.some_checkpoint(session)
        await session.resume("edited" if checkpoint_id == 0 else None, checkpoint_id=checkpoint_id)

    async def fork(self, session):
        """Use the fork, and sometimes delete it. No other client knows of it."""
        fork = self.runtime.session(f"fork {next(self.cast.numbers)}")
        checkpoint_id = self.dice.choice([None, await self.some_checkpoint(session)])
        self.checker.fork_asked(session.id, fork.id)
        await session.fork(fork.id, checkpoint_id=checkpoint_id)
        await self.enter(fork)
        await trio.sleep(self.dice.choice([0, 5]))
        await self.dice.choice([self.delete, self.dice.choice(self.actions)])(fork)

    async def delete(self, session):
        self.checker.delete_asked(session.id)
        await session.delete()
        self.checker.delete_done(session.id)

    async def set_alarm(self, session):
        if self.dice.random() < 0.4:
            name = f"once {next(self.cast.numbers)}"
            await session.set_alarm(name, name, delay=self.dice.random() * 10)
        elif self.dice.random() < 0.2:
            await session.set_alarm("repeats", "ring", every=40)
        else:
            cron = self.dice.choice(SCHEDULES)
            await session.set_alarm("repeats", "ring", cron=cron, timezone=ZONE)

    async def move_clock(self, session):
        self.checker.met_where_busy("clock changes")
        self.machine.longest_sleep = 20
        self.machine.jump(seconds := self.dice.choice([-60, 60, 1800, 3600]))
        self.checker.waits.has_clock_gone_back |= seconds < 0

    async def fill_disk(self, session):
        self.machine.full_until = trio.current_time() + self.dice.choice([1, 8])

    async def use_damaged(self, session):
        if self.fleet.database is None:
            with contextlib.suppress(StorageError):
                await self.runtime.session("damaged").execute("x")

    async def deploy(self, session):
        self.checker.met_where_busy("deploys")
        self.install(self.dice.choice([*DEPLOYS, None, None]))
        self.fleet.restart_others()
        await self.dice.choice([self.runtime.crash, self.runtime.restart])()

    def install(self, deploy):
        """The next start runs other code."""
        self.checker.deploys.append(deploy)
        self.fleet.code = self.cast.code(deploy)

    async def watch(self, view):
        """Subscribe, disconnect at random, and come back with the cursor."""
        while True:
            events = self.runtime.session(view.session_id).events(view.cursor)
            with trio.move_on_after(self.dice.choice([2, 20, 100])), self.expected_errors():
                async for event in events:
                    view.see(codec.copy(event), events.cursor)
            await events.aclose()
            await trio.sleep(self.dice.random() * 2)
