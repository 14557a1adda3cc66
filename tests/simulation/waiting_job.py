"""The stages of a custom run that sleep, wait for signals, call tools and retry."""

import contextlib
import functools
import random

import trio

from cellkeep import ToolCallError

SIGNALS = ["go", "other"]


class WaitingStages:
    def __init__(self, attempt):
        self.attempt, self.ctx, self.cast = attempt, attempt.ctx, attempt.cast
        self.checker = attempt.cast.checker.waits
        self.all = [self.nap, self.listen, self.listen, self.race, self.together, self.retried]
        self.all += [self.call, self.calls_together, self.equal_deadlines]
        self.all += [self.delegate] * ("families" in self.cast.features)

    def seconds(self, label):
        self.checker.sleep_asked(self.ctx.session_id, self.ctx.run_id, label)
        dice = random.Random(f"{self.attempt.turn} {label}")
        return dice.choice([0, 3, 15]) + dice.random()

    async def nap(self, stage):
        self.attempt.note(f"{stage} before")
        await self.ctx.text(f"<{self.ctx.session_id}>[{self.attempt.turn} {stage}]")
        await self.ctx.sleep(self.seconds(stage))

    async def read(self, name, label, timeout, key=None):
        data = await self.ctx.wait_for(name, timeout=timeout, key=key)
        self.checker.signal_read(self.ctx.session_id, self.ctx.run_id, label, data)

    async def listen(self, stage):
        timeout, key = random.Random(f"{self.attempt.turn} {stage}").choice([0, 4, 10, None]), None
        if timeout is None:  # With a key, the timeout may differ from one attempt to the next.
            timeout, key = self.cast.dice.choice([4, 10 if self.cast.is_calm else None]), stage
        try:
            await self.read("go", stage, timeout, key)
        except TimeoutError:
            await self.attempt.step("fallback", self.attempt.charge, f"{stage} fallback")
            self.checker.timed_out(self.ctx.session_id, self.ctx.run_id, stage)

    async def race(self, stage, names=SIGNALS, seconds=None):
        async def enter(wait, *arguments):
            await wait(*arguments)
            winners.append(arguments)
            nursery.cancel_scope.cancel()

        winners, sleep = [], functools.partial(self.ctx.sleep, key=seconds and stage)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(enter, sleep, seconds or self.seconds(stage))
            for name in names:
                nursery.start_soon(enter, self.read, name, stage, None)
        self.checker.race_ended(self.ctx.session_id, self.ctx.run_id, winners)

    async def equal_deadlines(self, stage):
        """Only keys tell these races' sleeps apart, and a signal may cancel just one."""
        seconds = max(self.seconds(f"{stage} {name}") for name in SIGNALS)
        async with trio.open_nursery() as nursery:
            for name in SIGNALS:
                nursery.start_soon(self.race, f"{stage} {name}", [name], seconds)

    async def together(self, stage):
        async def serve(label):
            await self.ctx.sleep(self.seconds(label))
            await self.attempt.step("charge", self.attempt.charge, label)

        async with trio.open_nursery() as nursery:
            for name in "xyz":
                nursery.start_soon(serve, f"{stage} {name}")

    async def retried(self, stage):
        async def flaky(label):
            await self.attempt.charge(label, seconds=(0, 0.3, 2, 0 if self.cast.is_calm else 50))
            if self.cast.dice.random() < 0.6 and not self.cast.is_calm:
                raise OSError(f"Planned failure {next(self.cast.numbers)}.")
            return label

        options = {"retries": 2, "backoff": 2, "max_backoff": 3, "timeout": 5}
        result = await self.ctx.step(
            "retried", flaky, stage, retry_if=lambda error: isinstance(error, OSError), **options
        )
        self.attempt.returned(stage, result)

    async def call(self, stage, key=None):
        name = random.Random(f"{self.attempt.turn} {stage}").choice(self.cast.tools_for_jobs)
        if name == "grandchild":
            self.checker.sub_agent_asked(self.ctx.session_id, self.ctx.run_id, stage)
        arguments = {"input": "delegated"} if name == "grandchild" else {}
        with contextlib.suppress(ToolCallError):
            await self.ctx.call(name, _key=key, **arguments)

    async def delegate(self, stage):
        """If the sub-agent fails or is stopped, so does the turn, for a client to retry."""
        self.checker.sub_agent_asked(self.ctx.session_id, self.ctx.run_id, stage)
        await self.ctx.call("grandchild", input="delegated")

    async def calls_together(self, stage):
        async with trio.open_nursery() as nursery:
            for label in (f"{stage} x", f"{stage} y"):
                nursery.start_soon(self.call, label, label)
