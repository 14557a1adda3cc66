"""A custom run with parallel, nested, failing and slow steps. Each turn draws its own."""

import contextlib
import decimal
import random

import trio

from cellkeep import CellkeepError
from tests.simulation.waiting_job import WaitingStages


class Customer:
    """Nothing that cellkeep can see tells one from another."""

    def __init__(self, name):
        self.name = name


class Job:
    def __init__(self, cast, is_changed):
        self.cast, self.is_changed = cast, is_changed

    async def run(self, ctx, input):
        if self.cast.is_calm and input == "plain":
            return f"<{ctx.session_id}>"
        # The plan is the same in every attempt at a turn, and the timing is not.
        plan = random.Random(ctx.idempotency_key)
        attempt = Attempt(self.cast, ctx, self.is_changed)
        stages = [
            attempt.in_line,
            *[attempt.failing] * 2,
            attempt.caught,
            attempt.slow,
            attempt.nested,
            attempt.gathered,
            attempt.undone,
            attempt.exact,
            *[attempt.on_a_board] * ("boards" in self.cast.features),
        ]
        stages += [attempt.side_by_side] * 3 + [attempt.twins] * (plan.random() < 0.3)
        if "waits" in self.cast.features:
            stages = stages * ("custom runs" in self.cast.features) + WaitingStages(attempt).all * 2
        chosen = list(enumerate(plan.choices(stages, k=plan.randint(1, 4))))
        for number, stage in chosen[::-1] if self.is_changed else chosen:
            await stage(f"stage {number}")
        self.cast.checker.steps.attempt_returned(ctx.session_id, ctx.run_id, attempt.noted)
        return "done"


class Attempt:
    def __init__(self, cast, ctx, is_changed):
        self.cast, self.ctx, self.dice, self.checker = cast, ctx, cast.dice, cast.checker.steps
        self.turn, self.noted, self.is_changed = ctx.idempotency_key, [], is_changed
        self.checker.attempt_began(ctx.session_id, ctx.run_id, is_changed)

    async def step(self, name, function, label, argument=None):
        result = await self.ctx.step(name, function, argument or label)
        self.returned(label, result)

    @property
    def is_real(self):
        """After a deploy, a replay that does nothing may try added steps with made-up results."""
        return not self.ctx._recorder.replay.is_trial

    def returned(self, label, result):
        if self.is_real:
            self.checker.returned(self.turn, label, result)

    def note(self, label):
        """An event and a change of state, outside any step."""
        self.noted.append(name := f"{self.turn} {label}")
        self.ctx.emit("noted", name)
        self.ctx.update_state(lambda state: state.setdefault("calls", []).append(name))

    async def charge(self, label, seconds=(0, 0.3, 2)):
        self.checker.started(self.turn, label, self.ctx.idempotency_key)
        await self.cast.use_other_features(self.ctx)
        await trio.sleep(self.dice.choice(seconds))
        return label

    async def in_line(self, stage):
        await self.step("charge", self.charge, stage)
        self.note(stage)

    async def exact(self, stage):
        async def price(label):
            return await self.charge(label), decimal.Decimal("19.99"), {7: {b"x"}}

        label, *rest = await self.ctx.step("price", price, stage)
        is_exact = rest == [decimal.Decimal("19.99"), {7: {b"x"}}]
        self.returned(stage, label if is_exact else rest)

    async def on_a_board(self, stage):
        """Between steps, where only the run's records keep these from landing again."""
        name, checker = f"{self.turn} {stage}", self.cast.checker.boards
        board = self.ctx.board(random.Random(name).choice(["a", None]))
        with contextlib.suppress(CellkeepError):
            await board.add_fact(name, True, author="simulation")
            await board.update_document("list", lambda value: [*(value or []), name])
            # Another board may be deleted and made anew meanwhile.
            if board.id == self.ctx.session_id and self.is_real:
                checker.fact_added(board.id, name)
                checker.document_updated(board.id, name)

    async def side_by_side(self, stage):
        async def serve(label):
            await trio.sleep(self.dice.choice([0, 0.1, 0.5]))
            await self.step("charge", self.charge, label)
            self.note(label)

        async with trio.open_nursery() as nursery:
            for name in "xyz":
                nursery.start_soon(serve, f"{stage} {name}")

    async def gathered(self, stage):
        """Results in the order that they came, each passed on in a dict."""
        done = []

        async def fetch(label):
            await trio.sleep(self.dice.choice([0, 0.1, 0.5]))
            await self.step("fetch", self.charge, label)
            done.append({"label": f"{label} saved"})

        async def save(document):
            return await self.charge(document["label"])

        async with trio.open_nursery() as nursery:
            for name in "xy":
                nursery.start_soon(fetch, f"{stage} {name}")
        labels = [document["label"] for document in done]
        # A replay that has been ended lets its tasks go in any order. They can do nothing more.
        if self.is_real and not self.ctx._recorder.replay._is_closed:
            self.checker.results_came(self.turn, labels)
        for document in done:
            await self.step("save", save, document["label"], document)

    async def undone(self, stage):
        """One step fails and cancels its neighbour, which must not start after it was undone."""

        async def book(label):
            self.checker.expect_unrecorded(self.turn, f"{stage} undo", label)
            await self.charge(label, seconds=(0.3, 2) if "hotel" in label else (500,))
            raise LookupError(label)

        try:
            async with trio.open_nursery() as nursery:
                for name in ("hotel", "flight"):
                    nursery.start_soon(self.step, "book", book, f"{stage} {name}")
        except* LookupError:
            pass
        await self.step("undo", self.charge, f"{stage} undo")

    async def twins(self, stage):
        async def charge(customer):
            return await self.charge(customer.name)

        async def serve(label):
            await trio.sleep(self.dice.choice([0, 0.5]))
            await self.step(f"twins of {stage}", charge, label, Customer(label))

        self.checker.may_diverge(self.ctx.session_id, self.ctx.run_id)
        async with trio.open_nursery() as nursery:
            for name in "xy":
                nursery.start_soon(serve, f"{stage} twin {name}")

    async def nested(self, stage):
        async def outer(label):
            await self.step("charge", self.charge, f"{label} inner")
            return await self.charge(label)

        await self.step("outer", outer, stage)

    async def failing(self, stage):
        async def flaky(label):
            await self.charge(label)
            if self.dice.random() < 0.5 and not self.cast.is_calm:
                raise OSError(f"Planned failure {next(self.cast.numbers)}.")
            return label

        try:
            await self.step("flaky", flaky, stage)
        finally:
            await self.step("audit", self.charge, f"{stage} audit")

    async def caught(self, stage):
        async def missing(label):
            await self.charge(label)
            raise OSError(2, "No such file", label)

        try:
            await self.step("missing", missing, stage)
        except OSError as error:
            self.returned(stage, error.filename)
            await self.step("fallback", self.charge, f"{stage} fallback")

    async def slow(self, stage):
        async def slow(label):
            return await self.charge(label, seconds=(0, 100))

        with trio.move_on_after(10) as timer:
            await self.step("slow", slow, stage)
        if timer.cancelled_caught:
            await self.step("fallback", self.charge, f"{stage} fallback")
        self.note(stage)
