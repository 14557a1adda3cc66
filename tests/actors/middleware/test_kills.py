"""The loop's features together, on a real server that is killed."""

import json

from cellkeep import connect, create_token
from tests.actors.middleware.test_input import ADMIN, all_bytes, said_by_user
from tests.support.helpers import eventually

CARD = "4242424242424242"

APP = r"""
    import json, pathlib, re, trio
    from cellkeep import Agent, Budget, Summarize, ToolContext, tool

    def note(*what):
        with open("notes", "a") as notes:
            print(json.dumps(what), file=notes)

    class Redact:
        async def on_input(self, ctx, messages):
            return [m.replace(text=re.sub(r"\d{16}", "[card]", m.text)) for m in messages]

    class Summarizer:
        async def generate(self, request, reply):
            note("summarized")
            await reply.usage(0)
            await reply.text("THE SUMMARY")

    class Desk:
        async def generate(self, request, reply):
            said = [m.text for m in request.messages if m.role == "user"]
            note("asked", said[-1][:10], "THE SUMMARY" in said[0])
            await reply.usage(7, 3)
            if said[-1].startswith("hello"):
                await reply.text("Hello.")
            else:
                await reply.tool_call("pay" if said[-1] == "pay" else "receipt", {})

    @tool(approval=True, on_crash="rerun")
    async def pay(ctx: ToolContext) -> None:
        note("paying", ctx.claims, ctx.context)
        if not (marker := pathlib.Path("paying")).exists():
            marker.touch()
            await trio.sleep_forever()

    async def receipt() -> None: ...

    desk = Agent("desk", Desk(), tools=[pay, receipt], middleware=[
        Redact(), Budget(25, "session"), Summarize(Summarizer(), after_chars=2000)])
"""


async def test_everything_holds_through_a_kill_before_an_approval_and_one_after(server_process):
    server = server_process(APP, env={"CELLKEEP_TOKEN": ADMIN})
    scopes, claims = ["read", "chat", "approve"], {"role": "staff"}
    token = create_token(ADMIN, "s", agent="desk", scopes=scopes, claims=claims)
    async with connect(server.url, token=ADMIN) as admin, connect(server.url, token=token) as user:
        session = user.session("s")
        await (await session.execute("hello " * 500)).result()
        await admin.session("s").set_labels({"team": "billing"})
        turn = await session.execute("pay", context={"page": "/billing"})
        await turn.result()
        await session.execute(f"with {CARD}", on_busy="steer")
        await server.crash_and_restart()

        (waiting,) = (await admin.pending(labels={"team": "billing"})).calls
        await session.submit(waiting.call_id, approved=True)
        await eventually((server.folder / "paying").exists)
        await session.execute("and hurry", on_busy="steer")
        await server.crash_and_restart()

        assert (await turn.result()).error.cause == "budget"
        assert not (await admin.pending()).calls
        calls = (await admin.session("s").model_calls()).calls
        said = await said_by_user(session)
    assert [call.model for call in calls] == ["Desk", "Summarizer", "Summarizer", "Desk", "Desk"]
    assert said[1:] == ["pay", "with [card]", "and hurry"]
    assert list(map(json.loads, (server.folder / "notes").read_text().splitlines())) == [
        ["asked", "hello hell", False],
        ["summarized"],
        ["summarized"],  # The long message is read in two pieces.
        ["asked", "pay", True],
        ["paying", claims, {"page": "/billing"}],
        ["paying", claims, {"page": "/billing"}],
        ["asked", "and hurry", True],
    ]
    assert CARD.encode() not in all_bytes(server.folder)
