"""Going back in time, which rounds are kept, and what a damaged target does to a restore."""

import gzip
import json
import os
import random
import shutil

import pytest

from cellkeep import InvalidRequestError, StorageError, open_runtime_blocking
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.restoring import restore_all
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget
from tests.store_sqlite.backups.support import back_up, quietly, states_in, write
from tests.support.processes import cli, succeeds

HOUR, DAY, START = 3600, 86400, 1893456000  # 2030-01-01T00:00Z


class Rounds:
    """A backup on a clock that the test sets."""

    def __init__(self, data, keep=None):
        self.now, self.copy = START, data.with_name("copy")
        self.backup = Backup(Folder(data), FolderTarget(self.copy), keep, lambda: self.now)

    def at(self, seconds):
        self.now = START + seconds
        return self.backup.run(quietly)

    def states_at(self, seconds):
        shutil.rmtree(new := self.copy.with_name("new"), ignore_errors=True)
        assert not restore_all(self.backup.target, Folder(new), quietly, START + seconds).problems
        return states_in(new)

    def files(self):
        return {path: path.read_bytes() for path in self.copy.rglob("*") if path.is_file()}


def test_a_restore_goes_back_to_a_time(data, tmp_path):
    rounds = Rounds(data)
    for minute, states in enumerate([{"a": 1, "b": 1}, {"a": "mistake"}, {"b": None}]):
        write(data, **states)
        before = rounds.files()
        rounds.at(minute * 60 + 0.5)
        assert before.items() <= rounds.files().items()
    times = succeeds("backup", "--list", rounds.copy).split()
    assert times == [f"2030-01-01T00:0{minute}:01Z" for minute in range(3)]
    succeeds("restore", rounds.copy, "--at", times[1], "--data", tmp_path / "whole")
    assert states_in(tmp_path / "whole") == {"a": "mistake", "b": 1}
    at = "--at", " 2030-01-01 01:00:59+01:00 ", "--data", data
    assert times[0] in succeeds("restore", rounds.copy, "--session", "a", "--replace", *at)
    assert states_in(data) == {"a": 1}


@pytest.mark.parametrize(
    ("time", "complaint"),
    [("2h", "The oldest round"), ("2030-01-01T09:00", "needs an offset"), ("noon", "neither")],
)
def test_a_time_that_cannot_be_used_is_explained(data, tmp_path, time, complaint):
    write(data, a=1)
    back_up(data, copy := tmp_path / "copy")
    assert complaint in cli("restore", copy, "--at", time, "--data", tmp_path / "new").stderr
    succeeds("restore", copy, "--at", "0s", "--data", tmp_path / "new")


@pytest.mark.slow
def test_rounds_are_thinned_and_a_deleted_session_leaves(data):
    rounds, times = Rounds(data, keep=3 * DAY), list(range(0, 4 * DAY + 1, 1200))
    with open_runtime_blocking(data) as runtime:
        runtime.session("deleted").add_artifact(secret := os.urandom(5000))
        for version, time in enumerate(times):
            runtime.session("busy").save_state(time, version)
            if time == 1200:
                runtime.session("deleted").delete()
            rounds.at(time)
            if time == 2 * DAY:
                assert set(rounds.states_at(0)) == {"busy", "deleted"}
                assert any(secret[:100] in content for content in rounds.files().values())
    assert not any(secret[:100] in content for content in rounds.files().values())
    # One for each six hours of two days, for each hour of the third, and all of the last hour.
    assert len(list(rounds.copy.glob("rounds/*.a"))) <= 9 + 24 + 4
    for age, most_lost in ((1200, 0), (10 * HOUR + 1200, HOUR), (3 * DAY - 1200, 6 * HOUR)):
        assert 0 <= 4 * DAY - age - rounds.states_at(4 * DAY - age)["busy"] <= most_lost


def test_a_quiet_folder_s_last_round_outlasts_a_mistake_long_after(data):
    rounds = Rounds(data)
    write(data, a="good")
    rounds.at(100)
    write(data, a="mistake")
    rounds.at(30 * DAY)
    rounds.at(36 * DAY)
    assert rounds.states_at(29 * DAY + 100) == {"a": "good"}
    rounds.at(38 * DAY)
    with pytest.raises(InvalidRequestError, match="oldest round"):
        rounds.states_at(29 * DAY)


def test_a_round_that_names_no_time_to_keep_leaves_the_target_s(data):
    write(data, a=1)
    Rounds(data, keep=30 * DAY).at(0)
    write(data, a=2)
    (rounds := Rounds(data)).at(HOUR)
    rounds.at(20 * DAY)
    assert rounds.states_at(0) == {"a": 1}


def test_a_large_session_that_changes_a_little_is_not_stored_again(data):
    rounds = Rounds(data)
    with open_runtime_blocking(data) as runtime:
        for number in range(12):
            runtime.session("s").add_fact(str(number), os.urandom(200_000).hex(), author="test")
        rounds.at(0)
        before = sum(map(len, rounds.files().values()))
        runtime.session("s").save_state(1, 0)
        rounds.at(60)
    assert sum(map(len, rounds.files().values())) < 1.1 * before
    assert rounds.states_at(60) == {"s": 1}


def filled(data):
    rounds = Rounds(data)
    write(data, a=0, b=1)
    rounds.at(0)
    with open_runtime_blocking(data) as runtime:
        runtime.session("b").add_artifact(b"bytes")
        runtime.session("gone").save_state(1, 0)
        runtime.session("gone").signal("paid", signal_id="1")
    write(data, a=1, c=1, gone=None)
    rounds.at(60)
    return rounds


def harm(path, how):
    if how == "missing":
        path.unlink()
        return
    content = bytearray(path.read_bytes())
    content[random.Random(0).randrange(10, len(content))] ^= 0x10
    path.write_bytes(content if how == "flipped" else content[: len(content) // 2])


@pytest.mark.parametrize("how", ["missing", "flipped", "cut short"])
def test_with_any_one_object_harmed_a_restore_is_whole_or_says_so(data, tmp_path, how):
    rounds, outcomes = filled(data), set()
    for path, content in rounds.files().items():
        harm(path, how)
        shutil.rmtree(new := tmp_path / "new", ignore_errors=True)
        problems = restore_all(rounds.backup.target, Folder(new), quietly).problems
        outcomes.add(bool(problems))
        if not problems:
            assert states_in(new) == {"a": 1, "b": 1, "c": 1}
            assert len(list(new.glob("sessions/*/*.artifacts/*"))) == 1
            assert len(list(new.glob("sessions/*/deleted-*"))) == 1
        assert all("missing or damaged" in problem for problem in problems)
        path.write_bytes(content)
    assert outcomes == {True, False}


@pytest.mark.parametrize("how", ["missing", "flipped"])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_any_one_harmed_object_is_replaced(data, tmp_path, how, is_restarted):
    rounds = filled(data)
    for hour, path in enumerate(sorted(rounds.files()), 2):
        if path.exists():
            harm(path, how)
        rounds = Rounds(data) if is_restarted else rounds
        assert not rounds.at(hour * HOUR).problems
        assert rounds.states_at(hour * HOUR) == {"a": 1, "b": 1, "c": 1}
        assert len(list(tmp_path.glob("new/sessions/*/deleted-*"))) == 1
        assert (
            len(list(rounds.copy.glob(f"rounds/{max(rounds.copy.glob('rounds/*')).stem}.*"))) == 2
        )


def test_a_restore_names_what_it_lacks_and_brings_back_the_rest(data, tmp_path):
    write(data, a=1)
    back_up(data, copy := tmp_path / "copy")
    before = set(copy.glob("objects/*/*"))
    write(data, b=1)
    back_up(data, copy)
    max(set(copy.glob("objects/*/*")) - before, key=os.path.getsize).write_bytes(b"rot")
    outcome = cli("restore", copy, "--data", tmp_path / "new", "--json")
    (problem,) = json.loads(outcome.stdout)["problems"]
    assert (outcome.returncode, "'b'" in problem) == (1, True)
    with open_runtime_blocking(tmp_path / "new") as runtime:
        assert runtime.session("a").snapshot().state == 1


@pytest.mark.parametrize("kind", [["--incremental"], []])
def test_a_session_that_a_restore_lacks_stays_damaged(data, tmp_path, kind):
    write(data, alice="only hers", bob=1)
    succeeds("backup", *kind, copy := tmp_path / "copy", "--data", data)
    for path in filter(os.path.isfile, copy.rglob("*")):
        content = path.read_bytes()
        if b"only hers" in (gzip.decompress(content) if kind else content):
            path.unlink()
    restored = cli("restore", copy, "--data", new := tmp_path / "new")
    assert (restored.returncode, "'alice'" in restored.stdout + restored.stderr) == (1, True)
    assert cli("verify", "--data", new).returncode == 1
    with open_runtime_blocking(new) as runtime:
        assert runtime.session("bob").snapshot().state == 1
        with pytest.raises(StorageError, match="damaged"):
            runtime.session("alice").save_state(0, 0)
