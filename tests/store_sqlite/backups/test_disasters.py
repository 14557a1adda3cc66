"""Real servers, real kills, and targets that fill up or go away."""

import math
import os
import random
import re
import shutil
import signal
import subprocess

import httpx2
import pytest
import trio

from cellkeep import connect, connect_blocking, open_runtime_blocking
from tests.faults import chats
from tests.store_sqlite.backups.support import back_up, restored_states, try_to_back_up, write
from tests.support.helpers import eventually, finish
from tests.support.processes import CELLKEEP, cli, succeeds, wait_for


def backup_age(server):
    text = httpx2.get(f"{server.url}/metrics", trust_env=False).text
    found = re.search(r"^cellkeep_backup_age_seconds (.*)", text, re.M)
    return found and float(found[1])


async def test_after_the_folder_is_lost_under_load_turns_go_on_from_the_backup(
    server_process, place
):
    options = "--backup-to", place.address, "--backup-every", "0.05s"
    server = server_process(chats.APP, *options)

    async def converse(session):
        while True:
            await finish(session, agent="payer")

    async with connect(server.url) as client, trio.open_nursery() as nursery:
        await client.session("cut off").execute("go", agent="slow")
        for number in range(4):
            await finish(client.session(f"s{number}"), agent="payer")
            nursery.start_soon(converse, client.session(f"s{number}"))
        rounds = server.log.count("Backed up")
        await eventually(lambda: server.log.count("Backed up") > rounds + 2)
        nursery.cancel_scope.cancel()
        while server.data.exists():
            shutil.rmtree(server.data, ignore_errors=True)
    await eventually(lambda: "The backup failed" in server.log)
    server.kill()

    shutil.rmtree(server.data, ignore_errors=True)
    succeeds("restore", place.address, "--data", server.data)
    succeeds("verify", "--data", server.data)
    (server.folder / "hurry").touch()
    server = server_process(chats.APP, *options)
    async with connect(server.url) as client:
        listed = (await client.sessions()).sessions
        assert len(listed) == 5
        for session in (client.session(each.id) for each in listed):
            turn = await session.turn((await session.snapshot()).run.turn_id)
            assert (await turn.result()).text == "a b c"
            texts = [message.text for message in (await session.messages(limit=9999)).messages]
            assert texts.count("go") == texts.count("a b c") > 0
    await eventually(lambda: backup_age(server) < math.inf)
    succeeds("verify", "--data", server.data)


@pytest.mark.slow
def test_a_killed_backup_leaves_the_last_good_one(place, tmp_path):
    data, ids, dice = tmp_path / "data", [f"s{n}" for n in range(30)], random.Random(0)
    write(data, **dict.fromkeys(ids, 0))
    back_up(data, place.address)
    good, cut_short = 0, 0
    for state in range(1, 5):
        write(data, **dict.fromkeys(ids, state))
        before, uploads = place.names(), dice.randrange(1, 32)
        command = [*CELLKEEP, "backup", "--incremental", place.address, "--data", data]
        with subprocess.Popen(command, start_new_session=True) as backup:
            while len(place.names() - before) < uploads and backup.poll() is None:
                pass
            if backup.poll() is None:
                os.killpg(backup.pid, signal.SIGKILL)
        found = set(restored_states(place.address).values())
        assert found in ({good}, {state})
        cut_short, good = cut_short + (found == {good}), found.pop()
    assert cut_short
    back_up(data, place.address)
    assert set(restored_states(place.address).values()) == {4}


def test_a_full_target_keeps_the_last_good_backup(small_disk, place_in, tmp_path):
    data, place = tmp_path / "data", place_in(small_disk)
    write(data, a=1, b=1)
    back_up(data, place.address)
    write(data, a=2, b=2)
    with open_runtime_blocking(data) as runtime:
        large = [runtime.session("b").add_artifact(os.urandom(1_500_000)) for _ in range(3)]
    assert "Error: " in try_to_back_up(data, place.address).stderr
    assert restored_states(place.address) == {"a": 1, "b": 1}
    with open_runtime_blocking(data) as runtime:
        for artifact in large:
            runtime.session("b").remove_artifact(artifact.id)
        runtime.session("b").add_artifact(os.urandom(3_000_000))  # It fits only without those.
    back_up(data, place.address)
    assert restored_states(place.address) == {"a": 2, "b": 2}


def test_an_unreachable_target_shows_in_the_age_and_is_caught_up_with(
    server_process, bucket, monkeypatch
):
    monkeypatch.setenv("RCLONE_LOW_LEVEL_RETRIES", "1")  # So that each round fails at once.
    bucket.stop()
    server = server_process(chats.APP, "--backup-to", bucket.address, "--backup-every", "0.05s")
    with connect_blocking(server.url) as client:
        client.session("a").save_state(1, 0)
        wait_for(lambda: "connection refused" in server.log)
        wait_for(lambda: try_to_back_up(server.data, server.folder / "other").returncode == 0)
        assert backup_age(server) == math.inf
        bucket.start()
        wait_for(lambda: backup_age(server) < math.inf)
        bucket.stop()
        failures = server.log.count("The backup failed")
        client.session("a").save_state(2, 1)
        wait_for(lambda: server.log.count("The backup failed") > failures)
        age = backup_age(server)
        wait_for(lambda: backup_age(server) > age + 0.2)
        bucket.start()
        wait_for(lambda: server.log.count("Backed up") == 2)
    assert server.stop() == 0
    assert restored_states(bucket.address) == {"a": 2}


def test_a_target_that_hangs_holds_up_neither_sessions_nor_a_shutdown(server_process, bucket):
    bucket.process.send_signal(signal.SIGSTOP)
    server = server_process(chats.APP, "--backup-to", bucket.address)
    wait_for(lambda: backup_age(server))
    with connect_blocking(server.url) as client:
        assert client.session("a").execute("hi", agent="talker").result().text == "hi"
    command = [*CELLKEEP, "backup", "--incremental", server.folder / "copy", "--data", server.data]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as waiting:
        assert "under way" in waiting.stderr.readline()
        # The last round hangs too, so it takes more signals.
        wait_for(
            lambda: server.process.send_signal(signal.SIGTERM) or server.process.poll() is not None
        )
        bucket.process.send_signal(signal.SIGCONT)
        assert waiting.wait() == 0


def test_a_clean_shutdown_ends_with_a_round(server_process, place):
    server = server_process(chats.APP, "--backup-to", place.address)
    with connect_blocking(server.url) as client:
        client.session("a").save_state("said last", 0)
    assert (server.stop(), restored_states(place.address)) == (0, {"a": "said last"})


def test_a_target_that_hangs_leaves_turns_for_another(server_process, bucket):
    bucket.process.send_signal(signal.SIGSTOP)
    options = "--backup-to", bucket.address, "--backup-every", "1s"
    server = server_process(chats.APP, *options, env={"RCLONE_TIMEOUT": "500ms"})
    wait_for(lambda: backup_age(server))
    assert back_up(server.data, server.folder / "copy") == (0, 0, 0)
    bucket.process.send_signal(signal.SIGCONT)


def test_the_age_is_reported_only_once_a_backup_has_been_tried(server_process, tmp_path):
    server = server_process(chats.APP)
    assert backup_age(server) is None
    back_up(server.data, tmp_path / "copy")
    assert 0 <= backup_age(server) < 60


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--backup-every", "5m"], "needs --backup-to"),
        (["--backup-keep", "5d"], "needs --backup-to"),
        (["--backup-to", "copy", "--backup-keep", "0d"], "longer than 0s"),
        (["--backup-to", "copy", "--backup-every", "5"], "a unit"),
        (["--backup-to", "copy", "--backup-every", "0s"], "longer than 0s"),
        (["--backup-to", "s3://bucket"], "not a URL"),
    ],
)
def test_a_bad_schedule_stops_the_server_from_starting(tmp_path, options, complaint):
    assert complaint in cli("serve", chats.APP, *options, cwd=tmp_path).stderr
