import contextlib
import operator
import sqlite3
import threading
from typing import Annotated, TypedDict

import pytest
import trio

from cellkeep import ForbiddenError, Limits, connect, create_token
from cellkeep.frameworks import from_langgraph
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.actors.frameworks import kinds
from tests.fakes.common import Say
from tests.support.helpers import (
    eventually,
    finish,
    preview_of,
    results,
    scripted,
    served,
    session_files,
    stored_events,
    transcript,
    until,
)

pytest.importorskip("langchain", reason="needs the dev extra")

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.channels.delta import DeltaChannel
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt


class Tally(TypedDict):
    word: str
    words: Annotated[list, operator.add]


def chain(state, *nodes, **options):
    return (
        StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0].__name__).compile(**options)
    )


def side_by_side(state, *nodes):
    graph = StateGraph(state)
    for node in nodes:
        graph.add_node(node).add_edge(START, node.__name__)
    return graph.compile()


def running(graph, limits=None, path=None, **options):
    return open_test_runtime([from_langgraph(graph, **options)], limits=limits, path=path)


async def answered(session, asked, *answers):
    for each, answer in zip(asked.pending, answers, strict=True):
        await session.submit(
            each.call_id, **{"approved" if each.kind == "approval" else "result": answer}
        )
    return await (await session.turn(asked.turn_id)).result()


def saved_rows(folder):
    with contextlib.closing(sqlite3.connect(session_files(folder)[0])) as db:
        return db.execute("SELECT count(*), sum(length(body)) FROM _ck_saved").fetchone()


async def test_a_state_of_its_own_moves_with_rewinds_and_forks():
    def add(state):
        return {"words": [state["word"]]}

    options = {
        "input": lambda text: {"word": text},
        "output": lambda state: " ".join(state["words"]),
    }
    async with running(chain(Tally, add), **options) as runtime:
        session = runtime.session("s")
        assert [(await finish(session, word)).text for word in "abc"] == ["a", "a b", "a b c"]
        at = {c.message_count: c.id for c in (await session.checkpoints()).checkpoints}
        await session.fork("fork", checkpoint_id=at[4])
        assert (await finish(runtime.session("fork"), "x")).output == "a b x"
        assert (await (await session.resume(checkpoint_id=at[3])).result()).output == "a b"
        assert (await (await session.resume("y", checkpoint_id=at[2])).result()).output == "a y"


async def test_input_and_output_need_no_functions():
    def add(state, runtime):
        runtime.stream_writer({"adding": state["word"]})
        return {"words": [state["word"] + runtime.context["mark"]]}

    graph = StateGraph(Tally, context_schema=dict).add_node(add).add_edge(START, "add").compile()
    async with running(graph, context=lambda turn: {"mark": turn.context}) as runtime:
        session = runtime.session("s")
        unclear = await finish(session, "a")
        assert (unclear.error.cause, "word, words" in unclear.error.message) == (
            "invalid_input",
            True,
        )
        assert (await finish(session, '{"word": "a"}', context="!")).output == {
            "word": "a",
            "words": ["a!"],
        }
        assert [e.data for e in await stored_events(session) if e.type == "custom"] == [
            {"adding": "a"}
        ]


async def test_interrupts_in_branches_and_subgraphs_through_any_crash():
    def quick(state):
        return {"words": ["quick"]}

    def name(state):
        return {"words": [interrupt("Name?"), interrupt({"ask": "Town?"})]}

    def sure(state):
        return {"words": [str(interrupt("Sure?", response_schema=bool))]}

    inner, replies = chain(Tally, quick, sure), {"Name?": "Ann", "Town?": None, "Sure?": False}

    def nested(state):
        return {"words": inner.invoke({"word": ""})["words"]}

    async def scenario(runtime):
        session = runtime.session("s")
        done, asked = await finish(session, '{"word": ""}', run_id="turn"), []
        assert len(done.pending) == 2 or runtime.crashes
        while done.pending:
            asked += [(each.kind, *each.arguments.values()) for each in done.pending]
            answers = [replies[next(iter(each.arguments.values()))] for each in done.pending]
            done = await answered(session, done, *answers)
        assert sorted(asked) == [
            ("approval", "Sure?"),
            ("client_tool", "Name?"),
            ("client_tool", "Town?"),
        ]
        assert done.output["words"] == ["Ann", None, "quick", "False"]

    assert (
        await crash_everywhere(scenario, [from_langgraph(side_by_side(Tally, name, nested))]) >= 14
    )


async def test_a_bad_answer_fails_the_turn_and_a_retry_asks_again():
    def age(state):
        return {"words": [interrupt("Age?", response_schema=int)]}

    async with running(chain(Tally, age)) as runtime:
        session = runtime.session("s")
        failed = await answered(session, await finish(session, '{"word": ""}'), "old")
        assert "valid integer" in failed.error.message
        asked = await (await session.retry()).result()
        await session.submit(asked.pending[0].call_id, error="Closed the tab.")
        assert (await (await session.turn(asked.turn_id)).result()).error.cause == "interrupt_error"
        assert (await answered(session, await (await session.retry()).result(), 40)).output[
            "words"
        ] == [40]


@pytest.mark.parametrize("where", ["interrupt_before", "interrupt_after"])
async def test_a_breakpoint_is_an_approval(provider, shop, where):
    graph = kinds.loop_around(provider.base, shop.tools, ToolNode(shop.tools), **{where: ["tools"]})
    async with running(graph) as runtime:
        session = runtime.session("s")
        asked = await finish(session, "call pay")
        assert len(shop.ran) == (where == "interrupt_after")
        assert (await answered(session, asked, True)).text == "Got paid x"
        refused = await answered(session, await finish(session, "call look"), False)
        assert (refused.status, len(provider.requests)) == ("completed", 3)
        assert (await finish(session, "hi")).text == "hi 3"


async def test_tools_that_interrupt_get_their_own_answers_and_their_neighbours_run_once(
    provider, shop
):
    def asking(name):
        async def function(what: str) -> str:
            answer = interrupt(name)
            shop.ran.append(name)
            return f"{name}={answer}"

        return tool(name, description="Ask.")(function)

    tools = [shop.tools[0], asking("first"), asking("second")]
    async with running(kinds.loop_around(provider.base, tools, ToolNode(tools))) as runtime:
        session = runtime.session("s")
        result = await finish(session, "call look first second")
        assert [(m.name, m.outcome) for m in await results(session)] == [("look", "ok")]
        while result.pending:
            result = await answered(session, result, result.pending[0].arguments["value"].upper())
        assert result.text == "Got saw x | first=FIRST | second=SECOND"
        assert shop.ran == ["look", "first", "second"]


async def test_approval_for_each_call_and_an_agent_inside_a_tool(provider, shop):
    model = kinds.langchain_model(provider.base)

    def reviewing(name, **options):
        return [HumanInTheLoopMiddleware(interrupt_on={name: True}, **options)]

    clerk = create_agent(model, shop.tools, middleware=reviewing("pay"))

    def delegate(what: str) -> str:
        """Ask the clerk."""
        return clerk.invoke({"messages": [("user", "call pay")]})["messages"][-1].text

    boss = create_agent(
        model, [delegate], middleware=reviewing("delegate", interrupt_mode="per_call")
    )
    async with running(boss) as runtime:
        session, asked_about = runtime.session("s"), []
        result = await finish(session, "call delegate")
        while result.pending:
            asked_about += [(each.kind, each.name) for each in result.pending]
            result = await answered(session, result, True)
        assert asked_about == [("approval", "delegate"), ("approval", "pay")]
        assert (result.text, shop.ran, len(provider.requests)) == ("Got Got paid x", ["pay"], 4)
        assert ("assistant", "Got paid x") not in await transcript(session)
        assert len((await session.model_calls()).calls) == 4


async def test_parallel_replies_stream_one_at_a_time_and_a_finished_one_survives_a_crash(provider):
    model, first_token = kinds.langchain_model(provider.base), threading.Event()
    hanging = [Say("slow words", hangs=True)]
    provider.otherwise = lambda body: (
        "quick words"
        if body["messages"][0]["content"] == "quick"
        else (hanging or ["slow words"]).pop()
    )

    async def slow(state):
        return {"messages": [await model.ainvoke("slow")]}

    def quick(state):
        first_token.wait(30)
        return {"messages": [model.invoke("quick")]}

    async with running(side_by_side(MessagesState, slow, quick)) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        events = turn.events()
        seen = await until(events, "text_delta")
        first_token.set()
        await eventually(lambda: len(provider.requests) == 2)
        await trio.sleep(0.5)  # The branch's write reaches the disk in real time.
        assert await transcript(session) == [("user", "go")]
        await runtime.crash()
        seen += [event async for event in events]
        assert await transcript(session) == [
            ("user", "go"),
            ("assistant", "quick words"),
            ("assistant", "slow words"),
        ]
        assert len(provider.requests) == 3
        assert all("slow words".startswith(preview_of(seen[:n])) for n in range(len(seen)))


async def test_only_what_reaches_the_state_is_kept_and_each_message_once(provider):
    model = kinds.langchain_model(provider.base)

    def route(state):
        model.invoke("routing")
        model.with_config(tags=["nostream"]).invoke("secret")

    def copy(state):
        return {"messages": [AIMessage(model.invoke("copied").content)]}

    def plain(state):
        return {"messages": [{"role": "assistant", "content": "plain"}]}

    inner = chain(MessagesState, copy, plain)
    graph = (
        StateGraph(MessagesState).add_sequence([route, ("inner", inner)]).add_edge(START, "route")
    )
    async with running(graph.compile()) as runtime:
        session = runtime.session("s")
        for _ in range(2):
            events = [event async for event in (await session.execute("go")).events()]
        assert [text for _, text in await transcript(session)] == ["go", "copied 1", "plain"] * 2
        assert "".join(e.text for e in events if e.type == "text_delta").startswith(
            "routing 1copied 1"
        )
        assert "secret" not in str(events)


async def test_an_entrypoint_keeps_its_finished_tasks_and_what_its_models_said(provider):
    model = kinds.langchain_model(provider.base)

    @task
    def draft(topic):
        return model.invoke(topic).text

    @entrypoint()
    def writer(topic, *, previous=None):
        text = draft(topic).result()
        return {"text": text, "verdict": interrupt(text), "before": previous and previous["text"]}

    async with running(writer) as runtime:
        session = runtime.session("s")
        for topic in ("cats", "dogs"):
            done = await answered(session, await finish(session, topic), "fine")
        assert done.output == {"text": "dogs 1", "verdict": "fine", "before": "cats 1"}
        assert (len(provider.requests), ("assistant", "dogs 1") in await transcript(session)) == (
            2,
            True,
        )


@pytest.mark.parametrize("on_crash", ["report", "rerun"])
async def test_a_node_that_calls_a_tool_by_itself_never_repeats_it_silently(shop, on_crash):
    def work(state):
        return {"words": [tool(shop.tools[2]).invoke({"what": "x"})]}

    async with running(chain(Tally, work), on_crash=on_crash) as runtime:
        session = runtime.session("s")
        turn = await session.execute('{"word": ""}')
        await eventually(lambda: shop.ran)
        await runtime.crash()
        shop.release.set()
        result = await turn.result()
        if on_crash == "report":
            assert (result.error.cause, shop.ran) == ("tool_cut_off", ["stuck"])
            assert (
                "The node work was cut off after it had started the tool stuck"
                in result.error.message
            )
            result = await (await session.retry()).result()
        assert (result.output["words"], shop.ran) == (["at last"], ["stuck"] * 2)


async def test_a_finished_tool_s_command_and_artifact_outlive_its_neighbour_s_crash(provider, shop):
    class State(MessagesState):
        word: str

    def note(what: str, id: Annotated[str, InjectedToolCallId]):
        """Note it."""
        shop.ran.append("note")
        return Command(update={"word": what, "messages": [ToolMessage("noted", tool_call_id=id)]})

    @tool(response_format="content_and_artifact")
    def fetch(what: str):
        """Fetch it."""
        shop.ran.append("fetch")
        return "fetched", {"bytes": 3}

    def output(state):
        return [
            state.get("word"),
            *(getattr(m, "artifact", None) for m in state["messages"][-3:-2]),
        ]

    tools = [note, fetch, shop.tools[2]]
    graph = kinds.loop_around(provider.base, tools, ToolNode(tools, handle_tool_errors=True), State)
    async with running(graph, output=output) as runtime:
        for name, expected in [("note", ["x", None]), ("fetch", [None, {"bytes": 3}])]:
            shop.ran.clear()
            turn = await runtime.session(name).execute(f"call {name} stuck")
            await eventually(lambda: len(shop.ran) == 2)
            await trio.sleep(0.2)  # A thread's result reaches the disk in real time.
            await runtime.crash()
            assert ((await turn.result()).output, sorted(shop.ran)) == (expected, [name, "stuck"])
            outcomes = {m.name: m.outcome for m in await results(runtime.session(name))}
            assert outcomes == {name: "ok", "stuck": "unknown"}


async def test_a_superseded_graph_writes_no_checkpoint(tmp_path):
    entered, release, ended = threading.Event(), threading.Event(), threading.Event()

    def add(state):
        return {"words": [state["word"]]}

    inner = chain(Tally, add)

    def outlive(state):
        if state["word"] == "loser":
            entered.set()
            release.wait(30)
            with contextlib.suppress(BaseException):
                inner.invoke({"word": "late"})
            ended.set()
        return add(state)

    async with running(
        chain(Tally, outlive), path=tmp_path, input=lambda text: {"word": text}
    ) as runtime:
        session = runtime.session("s")
        await session.execute("loser")
        await eventually(entered.is_set)
        await finish(session, "winner", on_busy="supersede")
        commits = runtime.commits
        release.set()
        await eventually(ended.is_set)
        assert runtime.commits == commits
        assert (await finish(session, "next")).output["words"] == ["winner", "next"]


def extend(items, writes):
    return [*items, *(item for write in writes for item in write)]


class Deltas(TypedDict):
    word: str
    words: Annotated[list, DeltaChannel(extend, snapshot_frequency=7)]


@pytest.mark.parametrize("state", [Tally, Deltas])
async def test_a_growing_state_takes_linear_room_and_retention_drops_old_checkpoints(
    tmp_path, state
):
    def add(state):
        return {"words": [state["word"] * 1000]}

    async def room(name, limits):
        options = {
            "input": lambda text: {"word": text},
            "output": lambda s: [w[0] for w in s["words"]],
        }
        async with running(chain(state, add), limits, tmp_path / name, **options) as runtime:
            for count, letter in enumerate(letters := "abcdefghijklmnopqrstuvwxyz", 1):
                assert (await finish(runtime.session("s"), letter)).output == list(letters[:count])
        return saved_rows(tmp_path / name)

    (rows, size), (fewer_rows, _) = (
        await room("all", Limits()),
        await room("few", Limits(keep_messages=4)),
    )
    assert size < 26 * 5000
    assert fewer_rows < rows / 2


async def test_a_state_that_cannot_be_stored_fails_the_turn_and_names_the_key():
    def leak(state):
        return {"words": [threading.Lock()] if state["word"] else []}

    async with running(chain(Tally, leak)) as runtime:
        failed = await finish(runtime.session("s"), '{"word": "leak"}')
        assert failed.error.cause == "unstorable_state"
        assert failed.error.message.startswith("The graph's 'words' cannot be stored")
        assert (await finish(runtime.session("s"), '{"word": ""}')).output["words"] == []


async def test_plain_nodes_of_many_sessions_do_not_wait_for_each_other():
    everyone = threading.Barrier(20)

    def meet(state):
        everyone.wait(20)

    async with running(chain(MessagesState, meet)) as runtime:
        turns = [await runtime.session(str(number)).execute("go") for number in range(20)]
        assert {(await turn.result()).status for turn in turns} == {"completed"}


@pytest.mark.parametrize("memory", [None, False, True])
async def test_a_subgraph_has_the_memory_that_it_was_compiled_with(memory):
    def add(state):
        return {"words": [state["word"]]}

    inner = chain(Tally, add, checkpointer=memory)

    def outer(state):
        return {"word": "".join(inner.invoke({"word": state["word"]})["words"])}

    async with running(chain(Tally, outer), input=lambda text: {"word": text}) as runtime:
        _, second = [await finish(runtime.session("s"), word) for word in "ab"]
        if memory is False:
            assert "Compile the subgraph without" in second.error.message
        else:
            assert second.output["word"] == ("ab" if memory else "b")


@pytest.mark.parametrize("agent", ["graph", "bot"])
@pytest.mark.parametrize("is_for_the_user", [False, True])
async def test_an_interrupt_is_for_an_approver_unless_it_is_said_to_be_for_the_user(
    tmp_path, agent, is_for_the_user
):
    def ask(state):
        return {"word": interrupt("Refund?")}

    graph = from_langgraph(
        chain(Tally, ask),
        name="graph",
        input=lambda text: {"word": text},
        users_answer_interrupts=is_for_the_user,
    )
    bot = scripted(call("graph", input="x"), "done", tools=[graph.as_tool()])
    async with served(tmp_path, [graph, bot], token="admin") as (_, server):
        async with connect(server.url, create_token("admin", "s", agent=agent)) as user:
            turn = await user.session("s").execute("go")
            (pending,) = (await turn.result()).pending
            with contextlib.nullcontext() if is_for_the_user else pytest.raises(ForbiddenError):
                await user.session("s").submit(pending.call_id, result="yes")
        token = create_token("admin", "s", agent=agent, scopes=["read", "chat", "approve"])
        async with connect(server.url, token) as manager:
            answer = await manager.session("s").submit(pending.call_id, result="yes")
            assert answer.replayed == is_for_the_user


async def test_what_a_hidden_model_is_asked_stays_out_of_the_file(tmp_path):
    from langchain_core.language_models import FakeListChatModel
    from langgraph.graph import START, MessagesState, StateGraph

    judge = FakeListChatModel(responses=["no"]).with_config(tags=["nostream"])

    def check(state):
        judge.invoke("Is UNCHECKED safe?")
        return {"messages": [("assistant", "I cannot say.")]}

    graph = StateGraph(MessagesState).add_node(check).add_edge(START, "check").compile()
    async with open_test_runtime([from_langgraph(graph, name="bot")], path=tmp_path) as runtime:
        assert (await finish(runtime.session("s"))).text == "I cannot say."
    assert not any(b"UNCHECKED" in path.read_bytes() for path in tmp_path.rglob("*.sqlite*"))


async def test_a_turn_that_was_set_aside_repeats_finished_nodes_only_when_asked_twice():
    from langgraph.graph import START, StateGraph

    charged, outage = [], [True]

    def charge(state):
        charged.append(state["order"])
        return state

    def mail(state):
        if outage and state["order"] == "first":
            raise ConnectionError
        return state

    builder = StateGraph(dict).add_sequence([charge, mail]).add_edge(START, "charge")
    bot = from_langgraph(builder.compile(), name="bot", input=lambda text: {"order": text})
    async with open_test_runtime([bot]) as runtime:
        first = await finish(session := runtime.session("s"), "first")
        await finish(session, "second", on_busy="enqueue")
        outage.clear()
        refused = await (await session.retry(turn_id=first.turn_id)).result()
        assert (refused.error.cause, charged) == ("graph_starts_over", ["first", "second"])
        assert (await (await session.retry()).result()).output == {"order": "first"}
