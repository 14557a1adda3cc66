"""The agents: a model that rolls dice, and tools that tell the checker when they start."""

import contextlib
import itertools

import trio

from cellkeep import Agent, Budget, CellkeepError, Hooks, ModelError, ToolContext, ToolResult, tool
from tests.simulation import ledger, middleware
from tests.simulation.checker.handoffs import TEAM_BUDGET
from tests.simulation.job import Job

DEPLOYS = [
    "cell gone",
    "cell older",
    "cell with a bug",
    "job changed",
    "job gone",
    "child gone",
    "root gone",
    "root without tools",
    "root as a job",
]


def file_content(name):
    return name.encode() * 3


class Cast:
    def __init__(self, dice, checker, features):
        self.dice, self.checker, self.features = dice, checker, features
        # The most messages that the model takes before the user's latest.
        self.context = dice.choice([0, 4]) if "refusals" in features else 1000
        # Once calm, agents just answer.
        self.is_calm = False
        self.has_summaries = dice.random() < 0.7
        self.numbers = itertools.count()
        self.has_jobs = bool(features & {"custom runs", "waits"})
        self.tools_for_jobs = ["once", "again", "gated", "hurried", "client", "pay", "grandchild"]

    def code(self, deploy=None):
        """The agents and the cells. `deploy` names a way in which the code differs."""
        if "cells" not in self.features or deploy == "cell gone":
            return self.agents(deploy, []), []
        cell, pay = ledger.build(self, deploy == "cell older", deploy == "cell with a bug")
        return self.agents(deploy, [pay.as_tool()]), [cell]

    def agents(self, deploy, methods):
        """The first is the default."""
        tools = [self.effect("once"), self.effect("again", on_crash="rerun"), *methods]
        if "approvals" in self.features:
            tools += [
                self.effect("gated", approval=True),
                self.effect("hurried", approval=True, deadline=3),
                tool(name="client", client=True)(lambda: None),
            ]
        around = []
        if "middleware" in self.features:
            tools.append(self.effect("withheld"))
            around = middleware.build(self)
        if "shared budgets" in self.features:
            around = [*around, Budget(TEAM_BUDGET, "month", key=self.payer), Budget(10**9, "day")]
        has_children = "families" in self.features and deploy != "child gone"
        grandchild = Agent("grandchild", self, tools=tools[:3], max_steps=3, middleware=around)
        job = Agent(
            "job",
            run=Job(self, is_changed=deploy == "job changed").run,
            tools=tools + [grandchild.as_tool()] * has_children,
            middleware=around[:1],
        )
        jobs = [job] * (self.has_jobs and deploy != "job gone")
        if has_children:
            child = Agent(
                "child", self, tools=[*tools, grandchild.as_tool()], max_steps=3, middleware=around
            )
            tools += [each.as_tool() for each in (*jobs, child)]
        hooks = Hooks(on_complete=self.on_complete)
        second = Agent("second", self, tools=tools, max_steps=4, middleware=around, hooks=hooks)
        if has_second := "handoffs" in self.features:
            tools = [*tools, second.as_handoff(may_return=True)]
        root = Agent(
            "root",
            self,
            tools=tools * (deploy != "root without tools"),
            max_steps=4,
            model_retries=1,
            middleware=around,
            hooks=hooks,
        )
        if deploy == "root as a job":
            root = Agent("root", run=job.run, tools=job.tools, middleware=around[:1], hooks=hooks)
        return [root] * (deploy != "root gone") + jobs + [second] * has_second

    def payer(self, ctx):
        return "calm" if self.is_calm else "team"

    async def on_complete(self, result):
        if not self.is_calm:
            await trio.sleep(self.dice.choice([0, 3]))
            if self.dice.random() < 0.2:
                raise OSError("A hook fails.")
        self.checker.hooks_heard.add((result.session_id, result.run_id))

    def effect(self, name, **options):
        async def run(ctx: ToolContext) -> str:
            key = ctx.idempotency_key
            self.checker.tool_started(name, ctx.session_id, ctx.run_id, ctx.call_id, key)
            self.checker.loop.context_read(ctx)
            ctx.update_state(lambda state: {**state, "calls": [*state.get("calls", []), key]})
            await self.use_other_features(ctx)
            await self.work(lambda: ctx.emit("progress"), times=1)
            is_large = "attachments" in self.features and self.dice.random() < 0.3
            result = ctx.session_id * (2000 if is_large else 1)
            if "attachments" in self.features and self.dice.random() < 0.2:
                file = {"data": file_content(name), "name": name, "media_type": "image/png"}
                return ToolResult(result, files=[file])
            return result

        return tool(name=name, **options)(run)

    async def use_other_features(self, ctx):
        if self.is_calm:
            return
        if "cells" in self.features and self.dice.random() < 0.4:
            await ledger.call_from_a_run(ctx)
        if "alarms" in self.features and self.dice.random() < 0.15:
            name = f"once {next(self.numbers)}"
            ctx.set_alarm(name, name, delay=self.dice.random() * 10)
        if "boards" in self.features and self.dice.random() < 0.5:
            with contextlib.suppress(CellkeepError):
                await self.use_board(ctx.board(self.dice.choice(["a", None])))

    async def use_board(self, board):
        name, checker = f"item {next(self.numbers)}", self.checker.boards
        choice = self.dice.randrange(3)
        if choice == 0:
            await board.add_fact(name, True, author="simulation")
            checker.fact_added(board.id, name)
        elif choice == 1:
            await board.update_document("list", lambda value: [*(value or []), name])
            checker.document_updated(board.id, name)
        else:
            await board.add_work(name)
            if item := (await board.claim(name, ttl=2)).claim:
                await trio.sleep(self.dice.choice([0, 3]))
                await board.complete_claim(item.item_id, item.fencing_token)

    async def work(self, write, times):
        """Some work ignores cancellation, which would otherwise hide a missing fence."""
        with trio.CancelScope(shield=self.dice.random() < 0.3):
            for _ in range(times):
                await trio.sleep(self.dice.choice([0, 0.2, 1]))
                await write()

    async def generate(self, request, reply):
        self.checker.model_asked(request, reply._run_id)
        is_budgeted = "shared budgets" in self.features
        # A clock that goes back may reach the month before.
        if is_budgeted and not self.is_calm and "clock changes" not in self.features:
            self.checker.handoffs.model_asked(self.checker.logs[request.session_id], reply._run_id)
        elif is_budgeted:
            self.checker.met(request.session_id, "shared budgets")
        if "middleware" in self.features:
            self.checker.loop.model_asked(self.checker.logs[request.session_id], reply._run_id)
        if any(message.role == "user" for message in request.messages[self.context + 1 :]):
            raise ModelError("Too long.", cause="context_length")
        await self.read_files(request)
        # No estimate adds to the cached tokens, so they are the exact part of a sum.
        tokens = 1 if is_budgeted and self.is_calm else self.dice.randint(1, 1000)
        await reply.usage(tokens, cached_tokens=tokens)
        self.checker.spending.reported(request.session_id, reply._run_id, tokens)
        if self.is_calm:
            await reply.text(f"<{request.session_id}>")
            return
        await self.work(lambda: reply.text(f"<{request.session_id}>"), self.dice.randrange(4))
        roll = self.dice.random()
        if roll < 0.1:
            raise ModelError("Dying.", retryable=roll < 0.07)
        specs = [spec for spec in request.tools if spec.name != "read_artifact"]
        if specs and roll < (0.3 if request.messages[-1].role == "tool" else 0.75):
            for spec in self.dice.choices([*specs, specs[-1]], k=self.dice.choice([1, 1, 2, 2, 3])):
                arguments = {"input": "delegated"} if spec.parameters.get("required") else {}
                await reply.tool_call(spec.name, arguments, id=self.dice.choice(["same", None]))
        if "middleware" in self.features and self.dice.random() < 0.1:
            await reply.tool_call("withheld", {})
        if "refusals" in self.features and self.dice.random() < 0.1:
            await reply.finish(self.dice.choice(["length", "length", "filtered", "refusal"]))

    async def read_files(self, request):
        for part in (part for message in request.messages for part in message.parts):
            if part.type == "file":
                try:
                    content = await request.read_file(part)
                except CellkeepError as error:
                    if not error.retryable:
                        raise
                    raise ModelError("Dying.", retryable=True) from error
                self.checker.require(content == file_content(part.name), "P5", "a file changed")
