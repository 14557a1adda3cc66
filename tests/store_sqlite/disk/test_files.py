import contextlib
import sqlite3
import stat

import pytest

from cellkeep import InvalidRequestError, StorageError, open_runtime
from tests.support.helpers import finish, scripted, session_files, transcript

AGENTS = [scripted("hi", each_turn=True)]


async def test_ids_are_compared_exactly_and_stay_inside_the_folder(tmp_path):
    ids = ["Ann", "ann", "ann ", "...", "é", "e\u0301", "a\\b", "🙂" * 200, "'; DROP TABLE runs;--"]
    async with open_runtime(tmp_path / "odd ?#% name", AGENTS) as runtime:
        for id in ids:
            await finish(runtime.session(id), id)
        for id in ids:
            assert (await transcript(runtime.session(id)))[0] == ("user", id)
        assert {info.id for info in (await runtime.sessions()).sessions} == set(ids)
    names = {path.name.lower() for path in session_files(tmp_path / "odd ?#% name")}
    assert len(names) == len(ids)


@pytest.mark.parametrize("id", ["", ".", "..", "a/b", "a\n", "\x85", "x" * 201, "\ud800", 7])
async def test_bad_ids_are_refused(tmp_path, id):
    async with open_runtime(tmp_path, AGENTS) as runtime:
        with pytest.raises(InvalidRequestError, match="not a session id"):
            runtime.session(id)


async def test_data_is_private_to_its_owner(tmp_path):
    async with open_runtime(tmp_path / "data", AGENTS) as runtime:
        await finish(runtime.session("s"))
        for path in [tmp_path / "data", *(tmp_path / "data").rglob("*")]:
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


async def test_a_folder_has_one_owner(tmp_path):
    async with open_runtime(tmp_path, AGENTS) as runtime:
        with pytest.raises(StorageError, match="in use"):
            async with open_runtime(tmp_path, AGENTS):
                pass
        assert (await finish(runtime.session("s"))).text == "hi"


def from_the_future(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 999")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"not a database" * 500), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:3000]), "damaged"),
        (from_the_future, "newer_format"),
    ],
)
async def test_p10_a_damaged_file_is_refused_by_name_and_left_untouched(tmp_path, spoil, cause):
    async with open_runtime(tmp_path, AGENTS) as runtime:
        await finish(runtime.session("broken"))
    (path,) = session_files(tmp_path)
    spoil(path)
    spoiled = path.read_bytes()
    async with open_runtime(tmp_path, AGENTS) as runtime:
        with pytest.raises(StorageError, match="broken") as refusal:
            await runtime.session("broken").execute("x")
        assert refusal.value.cause == cause
        assert (await finish(runtime.session("whole"))).text == "hi"
    assert path.read_bytes() == spoiled


async def test_a_damaged_session_can_be_deleted(tmp_path):
    async with open_runtime(tmp_path, AGENTS) as runtime:
        await finish(runtime.session("s"))
    session_files(tmp_path)[0].write_bytes(b"")
    async with open_runtime(tmp_path, AGENTS) as runtime:
        assert (await runtime.session("s").delete()).deleted
        assert (await finish(runtime.session("s"))).text == "hi"
