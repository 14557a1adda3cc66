import contextlib
import json
import os
import sys
from pathlib import Path

import httpx2
import pytest
import trio

from cellkeep import (
    CellkeepError,
    RunStartConflictError,
    connect,
    connect_blocking,
    open_runtime_blocking,
)
from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.maintenance import slot_map
from tests.actors.cells import bank
from tests.cluster.services import cluster, haproxy, program, write_map
from tests.faults import chats, transfers
from tests.support.helpers import ROOT, session_files, transcript, until
from tests.support.processes import ServerProcess, cli, free_port, service, wait_for

APP = ROOT / "tests/js/app.py"


@contextlib.contextmanager
def two_nodes(folder, app):
    program("haproxy")
    nodes, port = {}, free_port()
    with contextlib.ExitStack() as stack:
        for name, node_port in write_map(folder, a="0-127", b="128-255").items():
            nodes[name] = node = ServerProcess(
                app, folder, "--log-level", "warning", data=name, quick=True
            )
            node.port = node_port
            node.start()
            stack.callback(node.kill)
        proxy = stack.enter_context(contextlib.ExitStack())
        proxy.enter_context(haproxy(folder, port))

        def reload():
            proxy.close()
            proxy.enter_context(haproxy(folder, port))

        yield f"http://127.0.0.1:{port}", nodes, reload


async def test_every_kind_of_request_reaches_its_session_s_node(tmp_path):
    ids = ["a b", "a+b", "Zoë", "~x", "x~y", "50%?#", "é" * 200, 'q"\\', *map(str, range(8))]
    with two_nodes(tmp_path, APP) as (url, nodes, _):
        async with (
            connect(url) as client,
            httpx2.AsyncClient(base_url=url, trust_env=False) as http,
        ):
            for id in ids:
                session = client.session(id)
                turn = await session.execute("delegate")
                child = (await turn.result()).pending[0].child
                assert (await client.session(child).snapshot()).parent == id
                await session.abort()
                # Longer than HAProxy's buffer, as a real chat's history is.
                long = {
                    "id": "old",
                    "role": "assistant",
                    "content": "x" * 50_000,
                    "parts": [{"type": "text", "text": "x" * 50_000}],
                }
                for route, body, name in [
                    ("chat", {"id": id}, "m1"),
                    ("ag-ui", {"threadId": id, "runId": "r"}, "m2"),
                ]:
                    said = {
                        "id": name,
                        "role": "user",
                        "content": "hi",
                        "parts": [{"type": "text", "text": "hi"}],
                    }
                    assert (
                        await http.post(f"/v1/{route}/bot", json={**body, "messages": [long, said]})
                    ).status_code == 200
            assert len((await http.get("/v1/chat/bot/Zo%C3%AB/messages")).json()["messages"]) == 6
            listed, page = [], None
            while page is None or page.next:
                page = await client.sessions(limit=5, after=page and page.next)
                listed += [info.id for info in page.sessions]
            assert len(listed) == len(set(listed)) == 2 * len(ids)
        files = [len(session_files(node.data)) for node in nodes.values()]
        wrongly = [
            httpx2.post(f"{node.url}/v1/sessions/0/execute", json={"input": "hi"}, trust_env=False)
            for node in nodes.values()
        ]
        assert sorted(answer.status_code for answer in wrongly) == [200, 421]
        assert [len(session_files(node.data)) for node in nodes.values()] == files
        assert min(files) > 0


async def test_the_promises_hold_through_a_node_s_kill_and_a_slot_move(tmp_path):
    with two_nodes(tmp_path, chats.APP) as (url, nodes, reload):

        def move():
            for node in nodes.values():
                node.kill()
            before = len(session_files(nodes["b"].data))
            cluster("move", tmp_path / "map.json", "0-99", nodes["a"].data, nodes["b"].data)
            assert len(session_files(nodes["b"].data)) > before
            for node in nodes.values():
                node.start()
            reload()

        async def race_and_supersede(session_id):
            async def enter(number):
                async with connect(url) as client:
                    with contextlib.suppress(RunStartConflictError):
                        winners.append(
                            (await client.session(session_id).execute("x", agent="endless")).id
                        )

            winners = []
            async with trio.open_nursery() as nursery:
                for number in range(10):
                    nursery.start_soon(enter, number)
            async with connect(url) as client:
                session = client.session(session_id)
                events = session.events()
                await until(events, "text_delta")
                await session.execute("y", agent="talker", on_busy="supersede")
                await until(events, "run_terminated")
                assert {event.run_id for event in await until(events, "run_finished")}.isdisjoint(
                    winners
                )
                assert (len(winners), len(await transcript(session))) == (1, 3)

        async def disturb():
            for number, upset in enumerate(
                [nodes["a"].crash_and_restart, lambda: trio.to_thread.run_sync(move)]
            ):
                await trio.sleep(1)
                await upset()
                await race_and_supersede(f"race-{number}")

        tally = await chats.under_load(url, disturb)
    assert tally["recoveries"] > 0
    chats.check_effects(tmp_path, tally)
    assert [cli("verify", "--data", node.data).returncode for node in nodes.values()] == [0, 0]


@pytest.mark.parametrize("survived_syncs", range(0, 40, 4))
def test_a_move_that_is_cut_short_never_has_two_owners_and_can_be_run_again(
    tmp_path, monkeypatch, survived_syncs
):
    nodes = {"a": {"address": "127.0.0.1:1", "slots": "0-255"}, "b": {"address": "127.0.0.1:2"}}
    (map_path := tmp_path / "map.json").write_text(json.dumps(nodes))
    a, b = Folder(tmp_path / "a"), Folder(tmp_path / "b")
    with open_runtime_blocking(a.root) as runtime:
        made = {
            id: (
                runtime.session(id).add_artifact(id.encode()).id,
                runtime.session(id).snapshot().epoch,
            )
            for id in "wxyz"
        }
    slot_map.join(map_path, "a", a)
    slot_map.join(map_path, "b", b)

    def owners():
        found = []
        for folder in (a, b):
            with open_runtime_blocking(folder.root) as runtime:
                for id, (artifact_id, epoch) in made.items():
                    try:
                        snapshot = runtime.session(id).snapshot()
                    except CellkeepError as error:
                        assert error.code == "wrong_node"  # noqa: PT017
                        continue
                    assert (
                        snapshot.epoch,
                        runtime.session(id).read_artifact(artifact_id).data,
                    ) == (epoch, id.encode())
                    found.append(id)
        return sorted(found)

    def move():
        slot_map.move(map_path, frozenset(range(256)), a, b, lambda *_: None)

    with monkeypatch.context() as patch, contextlib.suppress(StopIteration):
        left = iter(range(survived_syncs))
        patch.setattr(durable, "sync_path", lambda path: next(left))
        with contextlib.suppress(RuntimeError):
            move()
    assert owners() in ([], list("wxyz"))
    move()
    assert (owners(), session_files(a.root)) == (list("wxyz"), [])


def test_the_recipe(tmp_path):
    path = os.pathsep.join(
        [str(Path(sys.executable).parent), str(Path(program("haproxy")).parent), os.environ["PATH"]]
    )
    write_map(tmp_path, a="0-127", b="128-255")
    env = {**os.environ, "PATH": path, "BIND": f"127.0.0.1:{(port := free_port())}"}
    with service(
        [ROOT / "examples/cluster/run.sh", ROOT / "examples/hello.py", tmp_path],
        port,
        tmp_path,
        env=env,
    ):
        wait_for(lambda: (tmp_path / "run.sh.log").read_text().count("Serving") == 2)
        with connect_blocking(f"127.0.0.1:{port}") as client:
            assert "shipped" in client.session("s").execute("Track order 7").result().text


async def test_p12_sends_cross_between_nodes_that_are_killed(tmp_path):
    with two_nodes(tmp_path, Path(bank.__file__)) as (url, nodes, _):

        async def disturb():
            for node in nodes.values():
                await trio.sleep(1)
                await node.crash_and_restart()

        assert (await transfers.under_load(url, disturb))["transfers"] > 0
