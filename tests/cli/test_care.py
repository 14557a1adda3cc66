import contextlib
import json
import shutil
import sqlite3

import pytest
import trio

from cellkeep import Limits, ToolContext, connect, connect_blocking, open_runtime_blocking, tool
from cellkeep.testing import call, open_test_runtime
from tests.faults import chats
from tests.support.helpers import ROOT, finish, scripted, session_files, transcript
from tests.support.processes import cli, succeeds

APP = ROOT / "tests/js/app.py"


async def test_a_backup_under_load_restores_with_new_epochs(server_process, tmp_path):
    server, cursors = server_process(chats.APP), []

    async def back_up():
        await trio.sleep(0.5)
        async with connect(server.url) as client:
            cursors.append((await client.session("s0").snapshot()).cursor)
        await trio.to_thread.run_sync(succeeds, "backup", tmp_path / "copy", "--data", server.data)
        await trio.to_thread.run_sync(succeeds, "verify", "--data", server.data)

    await chats.under_load(server.url, back_up, sessions=3)
    server.stop()
    assert "has sessions" in cli("restore", tmp_path / "copy", "--data", server.data).stderr
    assert "is a backup" in cli("serve", APP, "--data", tmp_path / "copy").stderr
    succeeds("verify", "--data", tmp_path / "copy")
    succeeds("restore", tmp_path / "copy", "--data", tmp_path / "restored")
    async with connect(server_process(chats.APP, data="restored").url) as client:
        session = client.session("s0")
        assert (await anext(session.events(cursors[0]))).type == "reset"
        assert (await finish(session, on_busy="enqueue")).text == "a b c"
    succeeds("verify", "--data", tmp_path / "restored")
    (tmp_path / "copy/backup-complete").unlink()
    assert (
        "not a finished" in cli("restore", tmp_path / "copy", "--data", tmp_path / "other").stderr
    )


@pytest.mark.parametrize("older", ["parent", "child"])
async def test_a_parent_and_a_child_copied_at_different_moments_still_finish(
    tmp_path, autojump_clock, older
):
    gated = tool(name="gated", approval=True)(lambda: None)
    child = scripted(call("gated"), "a b c", name="kid", tools=[gated], delay=10)
    agents = [scripted(call("kid", input="x"), "done", tools=[child.as_tool()])]
    async with open_test_runtime(agents, path=tmp_path / "data") as runtime:
        session = runtime.session("s")
        waiting = await finish(session)
        succeeds("backup", tmp_path / "early", "--data", tmp_path / "data")
        await session.submit(waiting.pending[0].call_id, approved=True)
        await trio.sleep(100 if older == "parent" else 1)
        succeeds("backup", tmp_path / "late", "--data", tmp_path / "data")
    old = max if older == "child" else min
    stale = old(session_files(tmp_path / "early"), key=lambda path: len(path.name))
    shutil.copy(stale, tmp_path / "late" / stale.relative_to(tmp_path / "early"))
    succeeds("restore", tmp_path / "late", "--data", tmp_path / "restored")
    async with open_test_runtime(agents, path=tmp_path / "restored") as runtime:
        session = runtime.session("s")
        await trio.sleep(1)
        for pending in (await session.snapshot()).pending:
            await session.submit(pending.call_id, approved=True)
        await trio.sleep(100)
        assert (await transcript(session))[-1] == ("assistant", "done")


def test_export_and_import_carry_children_and_artifacts(server_process, tmp_path):
    server, bundle = server_process(APP), tmp_path / "s.zip"
    with connect_blocking(server.url) as client:
        session = client.session("s")
        artifact = session.add_artifact(b"bytes")
        waiting, before = session.execute("delegate").result(), session.snapshot()
    lines = succeeds("export", "s", "--data", server.data).splitlines()
    assert [json.loads(line)["role"] for line in lines] == ["user", "assistant"]
    succeeds("export", "s", bundle, "--data", server.data)
    assert (
        len(
            json.loads(succeeds("import", bundle, "--data", tmp_path / "new", "--json"))["sessions"]
        )
        == 2
    )
    assert "already has" in cli("import", bundle, "--data", tmp_path / "new").stderr
    bundle.write_bytes(bundle.read_bytes()[:-500])
    assert "not a whole zip" in cli("import", bundle, "--data", tmp_path / "third").stderr
    with connect_blocking(server_process(APP, data="new").url) as client:
        session = client.session("s")
        assert session.snapshot().epoch != before.epoch
        assert session.read_artifact(artifact.id).data == b"bytes"
        session.submit(waiting.pending[0].call_id, approved=True)
        assert session.turn(waiting.turn_id).result().text == "ok: ok: paid 5"
        assert json.loads(
            succeeds("prune", "--older-than", "1h", "--data", tmp_path / "new", "--json")
        ) == {"deleted": []}
        assert "Deleted 1 " in succeeds("prune", "--older-than", "0s", "--data", tmp_path / "new")


@pytest.mark.parametrize(
    ("harm", "complaint"),
    [
        ("DELETE FROM _ck_events WHERE seq = 1", "the log jumps"),
        ("UPDATE _ck_session SET status = 'active'", "its live runs are []"),
        ("DELETE FROM _ck_messages WHERE position = 2", "lack a result"),
        ("UPDATE _ck_artifacts SET body = replace(body, hash, 'x')", "missing or damaged"),
        ("UPDATE _ck_events SET body = '{' WHERE seq = 1", "cannot be read"),
        ("INSERT INTO _ck_alarms VALUES ('a', 1, '{}')", "would not be woken"),
    ],
)
async def test_verify_finds_what_is_wrong(tmp_path, autojump_clock, harm, complaint):
    async with open_test_runtime([scripted(call("t"), "done")], path=tmp_path) as runtime:
        await finish(runtime.session("s"))
        await runtime.session("s").add_artifact(b"x")
        await trio.sleep(100)
    with contextlib.closing(sqlite3.connect(session_files(tmp_path)[0])) as db, db:
        db.execute(harm)
    found = cli("verify", "--data", tmp_path)
    assert (found.returncode, complaint in found.stdout) == (1, True), found.stdout + found.stderr
    assert (cli("verify", "--rebuild-index", "--data", tmp_path).returncode == 0) == (
        "woken" in complaint
    )


async def test_retention_bounds_a_session_that_never_ends(tmp_path, autojump_clock):
    def fetch(ctx: ToolContext) -> str:
        ctx.update_state(lambda state: {"n": state.get("n", 0) + 1, "padding": "x" * 5000})
        return ctx.call_id * 100

    limits = Limits(keep_events=40, keep_messages=20, inline_result_bytes=1000)
    agent = scripted(call("fetch"), "y" * 5000, each_turn=True, tools=[fetch])
    async with open_test_runtime([agent], path=tmp_path, limits=limits) as runtime:
        session, sizes = runtime.session("s"), []
        for _ in range(2):
            first = await session.execute("go", run_id="first")
            await first.result()
            for _ in range(60):
                await finish(session)
            await runtime.restart()
            sizes.append(
                sum(
                    path.stat().st_size
                    for path in tmp_path.glob("sessions/*/**/*")
                    if path.is_file()
                )
            )
        snapshot = await session.snapshot()
        assert (first.replayed, snapshot.state["n"], snapshot.messages[0].role) == (
            True,
            121,
            "user",
        )
        assert 20 <= len(snapshot.messages) <= 28
        assert (await anext(session.events())).type == "reset"
        assert (await anext(session.events(snapshot.seq - 25))).seq == snapshot.seq - 24
        oldest = (await session.checkpoints()).checkpoints[0]
        assert (
            await (await session.resume(checkpoint_id=oldest.id)).result()
        ).status == "completed"
    assert sizes[1] - sizes[0] < 60 * 1000  # Without retention, each turn adds over 12,000 bytes.
    succeeds("verify", "--data", tmp_path)


async def test_old_sessions_are_deleted_unless_they_wait_for_something(autojump_clock):
    gated = tool(name="gated", approval=True)(lambda: None)
    agents = [scripted("hi", each_turn=True), scripted(call("gated"), name="asks", tools=[gated])]
    async with open_test_runtime(agents, limits=Limits(keep_days=2)) as runtime:
        for id in ("old", "alarm", "recent"):
            await finish(runtime.session(id))
        await finish(runtime.session("paused"), agent="asks")
        await runtime.session("alarm").set_alarm("a", "ring", delay=30 * 86400)
        await trio.sleep(86400)
        await finish(runtime.session("recent"))
        await trio.sleep(1.5 * 86400)
        assert {info.id for info in (await runtime.sessions()).sessions} == {
            "alarm",
            "paused",
            "recent",
        }


def test_prune_goes_by_the_list_for_a_damaged_file(tmp_path):
    with open_runtime_blocking(tmp_path) as runtime:
        runtime.session("old").save_state(1, 0)
        runtime.session("waiting").set_alarm("later", "Ring.", delay=86400)
    for path in tmp_path.glob("sessions/*/*.sqlite"):
        path.write_bytes(b"damaged")
    pruned = succeeds("prune", "--older-than", "0s", "--data", tmp_path, "--json")
    assert json.loads(pruned) == {"deleted": ["old"]}


def test_mistakes_lose_nothing(tmp_path):
    with open_runtime_blocking(tmp_path / "data") as runtime:
        runtime.session("s").add_artifact(b"x")
    for age in ("30", "1M"):
        assert "unit" in cli("prune", "--older-than", age, "--data", tmp_path / "data").stderr
    next(tmp_path.glob("data/sessions/*/*.artifacts/*")).unlink()
    assert (
        "damaged artifact" in cli("backup", tmp_path / "copy", "--data", tmp_path / "data").stdout
    )
    own_files = [tmp_path / "project" / name / "mine.txt" for name in ("sessions", "staging")]
    for path in own_files:
        path.parent.mkdir(parents=True)
        path.touch()
    assert (
        "has sessions" in cli("restore", tmp_path / "copy", "--data", tmp_path / "project").stderr
    )
    assert all(path.exists() for path in own_files)
    assert (
        "missing artifact" in cli("restore", tmp_path / "copy", "--data", tmp_path / "new").stdout
    )
    assert len(session_files(tmp_path / "new")) == 1
