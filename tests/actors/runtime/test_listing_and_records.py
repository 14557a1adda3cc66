"""Labels, the inbox, results with files, and the record of model calls."""

import base64
import json

import httpx2
import pytest

from cellkeep import (
    InvalidRequestError,
    Limits,
    TooLargeError,
    ToolResult,
    open_runtime,
    tool,
)
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.actors.models.support import chat_with
from tests.fakes.common import PDF, Say, png
from tests.fakes.server import every_dialect, status
from tests.support.helpers import finish, results, scripted, served

pay = tool(name="pay", approval=True, on_crash="rerun")(lambda: "paid")
child = scripted([call("pay"), call("pay")], "ok", name="child", tools=[pay])
parent = scripted(call("child", input="x"), "done", tools=[child.as_tool()])


async def ids(runtime, **filters):
    return sorted(each.id for each in (await runtime.sessions(**filters)).sessions)


async def test_filters_match_exactly_and_labels_are_only_text(autojump_clock):
    async with open_test_runtime([scripted("ok"), scripted(name="broken")]) as runtime:
        for id, owner in {"a": "ada", "b": "Ada", "c": "ada' OR '%"}.items():
            await runtime.session(id).set_labels({"owner": owner, 'x".y': "1"})
            await finish(runtime.session(id), agent="broken" if id == "b" else "bot")
        assert await ids(runtime, labels={"owner": "ada", 'x".y': "1"}) == ["a"]
        assert await ids(runtime, labels={"owner": "ada' OR '%"}) == ["c"]
        assert await ids(runtime, status="failed") == await ids(runtime, agent="broken") == ["b"]
        await runtime.session("a").fork("d")
        await runtime.session("a").set_labels({"owner": None})
        assert await ids(runtime, labels={"owner": "ada"}) == ["d"]
        with pytest.raises(TooLargeError):
            await runtime.session("a").set_labels({str(n): "" for n in range(32)})
        assert (await runtime.session("a").snapshot()).labels == {'x".y': "1"}
        with pytest.raises(InvalidRequestError, match="status"):
            await runtime.sessions(status="waiting")


@pytest.mark.slow
async def test_the_inbox_has_a_child_s_calls_once_until_they_are_answered_whatever_crashes(
    autojump_clock,
):
    async def scenario(runtime):
        session = runtime.session("s")
        await session.set_labels({"team": "a"})
        turn = await session.execute("go")
        await turn.result()
        for left in (2, 1):
            await runtime.skip(5)
            calls = (await runtime.pending(labels={"team": "a"})).calls
            assert [(each.session_id, each.name) for each in calls] == [("s", "pay")] * left
            await session.submit(calls[0].call_id, approved=True)
        await runtime.skip(5)
        assert not (await runtime.pending()).calls

    assert await crash_everywhere(scenario, [parent])


@pytest.mark.parametrize("loses_index", [False, True])
async def test_the_inbox_is_paged_and_wakes_no_session(tmp_path, loses_index):
    async with open_runtime(tmp_path, [parent]) as runtime:
        for id in "abc":
            await runtime.session(id).set_labels({"team": "x y"})
            await finish(runtime.session(id))
    for path in tmp_path.glob("index.sqlite*") if loses_index else ():
        path.unlink()
    async with (
        served(tmp_path, [parent]) as (_, server),
        httpx2.AsyncClient(base_url=server.url, trust_env=False) as http,
    ):
        found, query = [], {"label.team": "x y", "limit": 4}
        for _ in range(2):
            page = (await http.get("/v1/pending", params=query)).json()
            found, query["after"] = found + page["calls"], page["next"]
        assert (len({each["call_id"] for each in found}), page["next"]) == (6, None)
        assert (await http.get("/v1/pending?owner=ada")).status_code == 400
        assert (await http.get("/v1/sessions?labels=ada")).status_code == 400
        assert loses_index or "\ncellkeep_awake_sessions 0" in (await http.get("/metrics")).text


@tool(on_crash="rerun")
async def chart() -> ToolResult:
    return ToolResult({"points": 3}, files=[png(), {"data": PDF, "name": "report.pdf"}])


@every_dialect
async def test_the_model_sees_a_tool_s_image(dialect):
    script = [Say(calls=[("chart", {}), ("chart", {})]), "Nice."]
    async with chat_with(*script, dialect=dialect, agent={"tools": [chart]}) as (session, provider):
        assert (await finish(session)).text == "Nice."
    is_shown = base64.b64encode(png()).decode() in json.dumps(provider.requests[-1])
    assert is_shown == (dialect != "deepseek")  # It takes no images.


async def test_a_result_s_files_are_stored_with_it_whatever_crashes(autojump_clock):
    async def scenario(runtime):
        await finish(session := runtime.session("s"))
        (result,) = await results(session)
        assert result.result == {"points": 3}
        assert [part.media_type for part in result.parts] == ["image/png", "application/pdf"]
        assert len((await session.list_artifacts()).artifacts) == 2

    assert await crash_everywhere(scenario, [scripted(call("chart"), "ok", tools=[chart])])


@pytest.mark.parametrize("files", [b"bytes", ["a path as text"], [{"data": "text"}]])
def test_what_is_not_a_list_of_files_is_refused(files):
    with pytest.raises(InvalidRequestError, match="file"):
        ToolResult(1, files=files)


async def test_a_record_says_what_was_sent_and_what_came_of_it():
    class Trim:
        async def around_model(self, ctx, request, call_next):
            last = request.messages[-1].replace(text="changed")
            return await call_next(request.replace(messages=[last], tools=request.tools[:1]))

    script = ["one", status(500, headers="retry-after: 0\r\n"), "two"]
    options = {"settings": {"temperature": 0.5}, "agent": {"middleware": [Trim()]}}
    async with chat_with(*script, **options) as (session, _):
        await finish(session)
        result = await finish(session)
        (record,) = (await session.model_calls(turn_id=result.turn_id)).calls
        *_, asked, reply = (await session.messages()).messages
    assert (record.instructions, record.settings["temperature"]) == ("Be brief.", 0.5)
    assert [each["name"] for each in record.tools] == ["add"]
    assert record.message_ids == record.changed_ids == (asked.id,)
    assert (record.messages_left_out, record.message_id) == (2, reply.id)
    assert [bool(each.error) for each in record.attempts] == [True, False]
    assert (record.usage, record.finish_reason) == (reply.usage, "stop")
    assert 0 <= record.first_token_seconds <= record.seconds
    assert "sk-secret" not in repr(record)


async def test_records_add_no_commit_outlast_a_rewind_and_obey_retention(autojump_clock):
    bot = scripted("ok", each_turn=True)
    async with open_test_runtime([bot], limits=Limits(keep_events=20)) as runtime:
        await finish(session := runtime.session("s"))
        assert runtime.commits == 2
        asked = (await session.messages()).messages[0]
        await (await session.resume("anew", checkpoint_id=0)).result()
        assert (await session.model_calls()).calls[0].message_ids == (asked.id,)
        for _ in range(100):
            await finish(session)
        numbers = [each.number for each in (await session.model_calls()).calls]
    assert numbers[-1] == 102
    assert len(numbers) < 50
