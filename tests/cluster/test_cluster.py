"""What only a cluster has: Postgres as the store, leases, and folders that come and go."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import socket
import socketserver
import sqlite3
import ssl
import subprocess
import sys
import threading
import urllib.parse
import zlib
from pathlib import Path

import httpx2
import pytest
import trio

from cellkeep import (
    InvalidRequestError,
    Limits,
    StorageError,
    connect_blocking,
    open_runtime,
    open_runtime_blocking,
)
from cellkeep.actors.cluster.postgres.postgres_store import PostgresStore
from cellkeep.actors.cluster.store import Change
from cellkeep.actors.runtime.ownership.members import ExpelledError, Member
from cellkeep.store_sqlite.disk.index_entries import IndexEntry
from cellkeep.testing import call
from tests.actors.cells import bank
from tests.cluster import services
from tests.cluster.faults import through_faults
from tests.cluster.nodes import Relay, through
from tests.formats import sample
from tests.support.helpers import ROOT, eventually, finish, scripted, transcript
from tests.support.processes import cli, free_port, service, succeeds, wait_for

APP = ROOT / "tests/faults/mixed_app.py"
IDS = [f"s{number}" for number in range(12)]
NO_GRACE = Limits(shutdown_grace_seconds=0)
SECRET = "a secret that must go"


@pytest.fixture
def relay(database):
    with contextlib.closing(Relay(urllib.parse.urlsplit(database).port)) as relay:
        yield relay


def everything_in(database, *folders):
    logs = [
        zlib.decompress(body) for (body,) in services.sql(database, "SELECT body FROM cellkeep_log")
    ]
    tables = [
        services.sql(database, f"SELECT * FROM cellkeep_{name}")
        for name in ("sessions", "pending", "artifacts", "used_ids")
    ]
    files = [
        path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()
    ]
    return b"".join([*logs, repr(tables).encode(), *files])


def status(*options):
    return json.loads(succeeds("cluster", "status", "--json", *options))["nodes"]


async def test_a_log_that_is_folded_again_and_again_rebuilds_the_file(tmp_path, database):
    dice, labels = random.Random(0), []
    for node in "abc":
        async with open_runtime(tmp_path / node, cells=[bank.account], cluster=database) as runtime:
            session = runtime.session("a")
            assert await bank.labels(session) == labels
            for size in [*[100] * 150, 400_000, *[3000] * 50]:
                labels.append(dice.randbytes(size).hex())
                await bank.deposit(session, 1, labels[-1])
            await bank.query(session, "DELETE FROM entries WHERE length(label) > 10000")
            labels = [label for label in labels if len(label) < 10000]
    ((entries,),) = services.sql(database, "SELECT count(*) FROM cellkeep_log")
    assert 1 < entries < 400
    succeeds("verify", "--cluster", database)


async def test_a_commit_whose_answer_is_lost_lands_once(tmp_path, database, relay):
    losses = iter([True, True, False] * 99)
    async with open_runtime(tmp_path, cluster=through(relay, database)) as runtime:
        relay.loses_answer = lambda data: b"cellkeep_write" in data and next(losses)
        for number in range(5):
            await runtime.session("a").add_fact("n", number, author="me")
        relay.loses_answer = lambda data: False
    async with open_runtime(tmp_path, cluster=database) as runtime:
        assert [each.value for each in (await runtime.session("a").fact_log()).facts] == [
            0,
            1,
            2,
            3,
            4,
        ]


async def test_p5_a_refused_commit_is_not_acknowledged_when_an_answer_is_lost_too(
    tmp_path, database, relay
):
    async with open_runtime(tmp_path, cluster=through(relay, database)) as runtime:
        await runtime.session("a").add_fact("n", 0, author="me")
        services.sql(database, "ALTER TABLE cellkeep_log ADD CHECK (false) NOT VALID")
        losses = iter([False, True])
        relay.loses_answer = lambda data: b"cellkeep_write" in data and next(losses, False)
        with pytest.raises(StorageError):
            await runtime.session("a").add_fact("n", 1, author="me")
        assert list(losses) == []


async def test_without_postgres_nothing_is_acknowledged_and_all_goes_on_after(
    tmp_path, database, relay
):
    may_reply, ran = trio.Event(), []

    async def wait(request, reply):
        await may_reply.wait()

    async def pay() -> str:
        ran.append(1)
        return "paid"

    bot = scripted([wait, call("pay")], "done", tools=[pay])
    async with open_runtime(tmp_path, [bot], cluster=through(relay, database)) as runtime:
        turn = await runtime.session("a").execute("go")
        relay.cut()
        may_reply.set()
        for is_under_way in (True, False):
            with pytest.raises(StorageError) as raised:
                await runtime.session("b").save_state(1, 0)
            assert (raised.value.cause, raised.value.retryable) == ("cluster_unreachable", True)
            assert is_under_way or "outcome_unknown" not in raised.value.details
        assert not ran
        relay.mend()
        await eventually(lambda: runtime._host.router.doubt is None)
        assert ((await turn.result()).text, len(ran) <= 1) == ("done", True)


def test_p4_a_node_that_thaws_after_a_takeover_cannot_commit(start_node, database):
    first = start_node(APP, "a")
    with connect_blocking(first.url) as client:
        bank.deposit(client.session("a"), 1)
    first.to_postgres.cut()
    url, late = (
        f"{first.url}/v1/sessions/a/invoke",
        {"method": "account.deposit", "arguments": {"cents": 10}},
    )
    assert httpx2.post(url, json=late, trust_env=False, timeout=30).status_code == 503
    assert (
        httpx2.get(f"{first.url}/healthz", trust_env=False).json()["trouble"]
        == "cluster_unreachable"
    )
    second = start_node(APP, "b")
    wait_for(lambda: [node["slots"] for node in status("--cluster", database)] == [256])
    first.to_postgres.mend()
    wait_for(lambda: [node["slots"] for node in status("--data", second.data)] == [128, 128])
    with connect_blocking(first.url) as client:
        assert bank.balance(client.session("a")) == 1


async def test_deletion_and_retention_leave_no_bytes_and_the_cache_is_bounded(tmp_path, database):
    bot, limits = (
        scripted("ok", each_turn=True),
        Limits(keep_messages=2, idle_seconds=0, cache_bytes=300_000),
    )
    async with open_runtime(tmp_path, [bot], cluster=database, limits=limits) as runtime:
        for id in ("deleted", "trimmed"):
            await finish(runtime.session(id), SECRET)
        await runtime.session("deleted").add_artifact(SECRET.encode())
        await runtime.session("deleted").set_labels({"of": SECRET})
        added = await runtime.session("trimmed").add_artifact(SECRET.encode())
        assert SECRET.encode() in everything_in(database)
        await runtime.session("deleted").delete()
        await runtime.session("trimmed").remove_artifact(added.id)
        for id in ["trimmed"] * 3 + IDS:
            await finish(runtime.session(id))
        await eventually(lambda: len(list(tmp_path.rglob("*.sqlite"))) <= 4)
        assert SECRET.encode() not in everything_in(database, tmp_path)


async def test_artifacts_that_outgrow_the_cache_are_read_and_forked(tmp_path, database):
    contents = [random.Random(seed).randbytes(200_000) for seed in range(3)]
    limits = Limits(idle_seconds=0, cache_bytes=100_000)
    async with open_runtime(tmp_path / "old", cluster=database) as runtime:
        added = [await runtime.session("s").add_artifact(each) for each in contents]
    async with open_runtime(tmp_path / "new", cluster=database, limits=limits) as runtime:
        await runtime.session("s").fork("t")
        for session in map(runtime.session, "st"):
            assert [(await session.read_artifact(each.id)).data for each in added] == contents


@pytest.mark.parametrize("version", [1, 2, 3])
async def test_a_folder_of_any_format_comes_in_and_goes_out_again(tmp_path, database, version):
    shutil.unpack_archive(ROOT / f"tests/formats/format-{version}.zip", data := tmp_path / "data")
    (data / "shard.json").write_text("{}")
    for folder in (data, tmp_path / "other"):
        async with open_runtime(
            folder, sample.AGENTS, cells=[sample.jar], cluster=database, limits=NO_GRACE
        ) as runtime:
            (asked,) = (await runtime.pending(search="Zoë")).calls
            snapshot = await (session := runtime.session(asked.session_id)).snapshot()
            assert (
                await session.read_artifact(snapshot.messages[0].parts[1].artifact_id)
            ).data == b"png"
            said = await transcript(session)
    assert not list(data.rglob("*.sqlite"))
    assert "--cluster" in cli("serve", APP, "--port", 0, "--data", data).stderr
    succeeds("backup", tmp_path / "copy", "--data", data)
    succeeds("restore", tmp_path / "copy", "--data", tmp_path / "alone")
    succeeds("verify", "--data", tmp_path / "alone")
    async with open_runtime(
        tmp_path / "alone", sample.AGENTS, cells=[sample.jar], limits=NO_GRACE
    ) as runtime:
        assert await transcript(runtime.session("Zoë")) == said


def test_a_folder_that_clashes_is_left_whole_and_one_that_does_not_rings_its_alarms(
    tmp_path, database
):
    bot = scripted("rang", each_turn=True)
    for name in ("clashing", "fine"):
        with open_runtime_blocking(tmp_path / name, [bot]) as runtime:
            runtime.session(name).set_alarm("a", "ring", delay=1)
            runtime.session("z").save_state(name, 0)
    with open_runtime_blocking(tmp_path / "node", [bot], cluster=database) as node:
        succeeds("cluster", "import", "--cluster", database, "--data", tmp_path / "fine")
        with pytest.raises(InvalidRequestError, match="already has a session 'z'"):
            open_runtime_blocking(tmp_path / "clashing", [bot], cluster=database).__enter__()
        wait_for(
            lambda: {e.id: e.message_count for e in node.sessions().sessions} == {"fine": 2, "z": 0}
        )
    with open_runtime_blocking(tmp_path / "clashing", [bot]) as runtime:
        assert runtime.session("z").snapshot().state == "clashing"


def test_a_folder_that_litestream_replicated_opens_whole(tmp_path):
    with open_runtime_blocking(tmp_path) as runtime:
        for id in ("kept", "emptied"):
            runtime.session(id).save_state(id, 0)
    with contextlib.closing(sqlite3.connect(next(tmp_path.glob("sessions/*/emptied*")))) as db, db:
        db.executescript("DELETE FROM _ck_session; DELETE FROM _ck_events")
    with contextlib.closing(sqlite3.connect(tmp_path / "index.sqlite")) as db, db:
        db.execute("DELETE FROM sessions WHERE id = 'emptied'")
    (tmp_path / "replicated").touch()
    with open_runtime_blocking(tmp_path) as runtime:
        assert [runtime.session(id).snapshot().state for id in ("kept", "emptied")] == ["kept", {}]
        runtime.session("emptied").save_state("anew", 0)
    succeeds("verify", "--data", tmp_path)


def test_only_a_member_gets_a_link_and_no_error_shows_the_password(start_node, database, tmp_path):
    node = start_node(APP, "a", "--token", "secret")
    (member,) = status("--cluster", database)
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(("127.0.0.1", node.port)) as stranger:
        head = f"GET /v1/members/{member['id']} HTTP/1.1\r\nhost: localhost\r\nupgrade: cellkeep-member\r\n\r\n"
        stranger.sendall(head.encode())
        assert b" 101 " in stranger.recv(1000)
        with trusting.wrap_socket(stranger) as sealed:
            sealed.sendall(b"x" * 64)
            assert sealed.recv(1000) == b""
    for url in (
        f"postgresql://ada:hunter2@127.0.0.1:{free_port()}/db",
        "postgres://ada:hunter2@[x",
        "hunter2",
    ):
        outcome = cli("serve", APP, "--port", 0, "--cluster", url, "--data", tmp_path / "b")
        assert (outcome.returncode, "hunter2" in outcome.stderr, outcome.stderr.count("\n")) == (
            1,
            False,
            1,
        )


def test_what_passes_between_nodes_cannot_be_read_on_the_way(start_node):
    first, second = start_node(APP, "a"), start_node(APP, "b")
    overheard = []
    second.from_peers.overhear = overheard.append
    with connect_blocking(first.url) as client:
        for id in IDS:
            client.session(id).save_state(SECRET, 0)
            assert client.session(id).snapshot().state == SECRET
    traffic = b"".join(overheard)
    assert (len(traffic) > 1000, SECRET.encode() in traffic) == (True, False)


def test_an_impostor_at_a_node_s_address_is_told_nothing_and_the_log_names_the_address(
    start_node, server_process, database
):
    first, heard = start_node(APP, "a", "--limit", "stall_seconds=10"), []
    state = {"state": SECRET, "version": 0}
    impostor = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pytest.importorskip("trustme").CA().issue_cert("127.0.0.1").configure_cert(impostor)

    class Answer(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(1000)
            self.request.sendall(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
            try:
                heard.append(impostor.wrap_socket(self.request, server_side=True).recv(1000))
            except OSError:
                heard.append(b"")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_address[1]}"
        server_process(APP, "--cluster", database, "--advertise", address, data="b")
        wait_for(lambda: [each["slots"] for each in status("--cluster", database)] == [128, 128])
        answers = (
            httpx2.post(f"{first.url}/v1/sessions/{id}/save_state", json=state, timeout=60)
            for id in IDS
        )
        refusal = next(answer for answer in answers if answer.is_error).json()["error"]
        server.shutdown()
    assert (refusal["cause"], set(heard)) == ("no_owner", {b""})
    assert re.search(f"Cannot reach {address}: .*certificate.*--advertise", first.log)


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_node_may_have_workers_and_be_deployed(server_process, database, tmp_path, is_secure):
    options, env = ["--cluster", database], {}
    if is_secure:
        authority = pytest.importorskip("trustme").CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            tmp_path / "cert"
        )
        authority.cert_pem.write_to_path(tmp_path / "authority")
        options, env = (
            [*options, "--tls-cert", "cert"],
            env | {"SSL_CERT_FILE": str(tmp_path / "authority")},
        )
    nodes = [
        server_process(APP, *options, "--workers", n, data=f"node{n}", env=env) for n in (1, 2)
    ]
    trust = ssl.create_default_context(cafile=env.get("SSL_CERT_FILE"))
    for deploys in range(2):
        for count, node in enumerate(nodes, 2 * deploys + 1):
            with connect_blocking(node.url, ssl_context=trust) as client:
                assert {bank.deposit(client.session(id), 1) for id in IDS} == {count}
        for node in nodes:
            node.deploy()
        wait_for(
            lambda: sorted(each["slots"] for each in status("--cluster", database)) == [85, 85, 86]
        )
    assert [node.stop() for node in nodes] + status("--cluster", database) == [0, 0]


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    "kinds",
    [["kill", "freeze", "stop"], ["cut from postgres", "skew"], ["postgres", "cut from peers"]],
    ids=" ".join,
)
async def test_faults_under_load_lose_and_double_nothing(tmp_path, kinds):
    counts, lost = await through_faults(tmp_path, kinds)
    assert (lost, counts["turns"] > 0) == ([], True)


def test_the_example_starts_postgres_and_three_nodes():
    pytest.importorskip("psycopg", reason="needs the postgres extra")
    services.program("initdb")
    env = os.environ | {"PORT": str(port := free_port())}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    with (
        services.open_folder() as folder,
        service([ROOT / "examples/cluster/run.sh"], port + 2, folder, env=env) as script,
    ):
        node = folder / "cellkeep-cluster/node0"
        wait_for(lambda: (node / "cluster").exists() and len(status("--data", node)) == 3)
        with connect_blocking(f"http://127.0.0.1:{port + 1}") as client:
            assert len({client.session(id).execute("whoami").result().text for id in IDS}) > 1
        script.send_signal(signal.SIGTERM)
        script.wait(30)
        assert not (folder / "cellkeep-cluster/postgres/db/postmaster.pid").exists()


def test_one_process_imports_nothing_of_a_cluster(tmp_path):
    program = f"""import sys, cellkeep, cellkeep._cli.server.command
with cellkeep.open_runtime_blocking({str(tmp_path)!r}) as runtime:
    runtime.session("a").save_state(1, 0)
print([name for name in sys.modules if any(word in name for word in ("cluster", "psycopg", "router"))])"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_an_import_takes_only_its_own_files_and_one_cut_short_hides_nothing(tmp_path, database):
    with open_runtime_blocking(data := tmp_path / "data") as runtime:
        runtime.session("s").add_artifact(b"bytes")
    others = [data / "sessions/notes.txt", next(data.glob("sessions/?/")) / "copy.sqlite.bak"]
    for path in others:
        path.write_text("mine")
    (data / "cluster").write_text("token dbname=elsewhere")
    for command in (["verify"], ["backup", tmp_path / "copy"], ["sessions"]):
        assert "was cut short" in cli(*command, "--data", data).stderr
    assert "Moved 1" in succeeds("cluster", "import", "--cluster", database, "--data", data)
    assert {path for path in (data / "sessions").rglob("*") if path.is_file()} == set(others)
    assert "Checked 1" in succeeds("verify", "--data", data)


@pytest.mark.parametrize("password", ["Sek/r3t", "Sek@r3t"])
def test_a_password_that_splits_the_address_is_not_shown(password):
    pytest.importorskip("psycopg", reason="needs psycopg")
    url = f"postgresql://localhost:{password}@127.0.0.1:{free_port()}/app"
    said = cli("cluster", "status", "--cluster", url).stderr
    assert "%2F" in said
    assert "r3t" not in said


async def test_an_heir_sweeps_the_artifacts_that_a_dead_owner_dropped(
    start_node, database, tmp_path
):
    node = start_node(APP, "dies")
    with connect_blocking(node.url) as client:
        session = client.session("s")
        session.remove_artifact(session.add_artifact(SECRET.encode()).id)
    node.kill()
    assert SECRET.encode() in everything_in(database)
    async with open_runtime(tmp_path / "heir", cluster=database) as runtime:
        await runtime.session("s").snapshot()
    assert SECRET.encode() not in everything_in(database)


async def test_p4_a_write_that_races_with_an_expulsion_comes_wholly_before_or_after(database):
    psycopg = pytest.importorskip("psycopg")
    entry = IndexEntry("s", "new", None, None, 0, 0, None)
    change = Change(id="s", kind="image", version=0, body=b"late", entry=entry)
    waiting = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"

    async def write():
        with pytest.raises(ExpelledError):
            await store.write("old", 0, 1, [change])

    with contextlib.closing(PostgresStore(database)) as store, psycopg.connect(database) as heir:
        await store.open(may_create=True)
        await store.update(Member(id="old", name="old"), joins=True, may_expel=False)
        heir.execute("DELETE FROM cellkeep_members")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(write)
            await trio.to_thread.run_sync(wait_for, lambda: services.sql(database, waiting), 10)
            heir.commit()
        assert (await store.load("s")).version == 0
