"""Users' SQL reaches its own tables, in every ordinary way, and nothing else."""

import pytest

from cellkeep import MethodError
from cellkeep.testing import open_test_runtime
from tests.actors.cells.bank import account, deposit, query
from tests.support.helpers import dump, finish, scripted, stored_events
from tests.support.processes import cli

# The last statement of each must be refused.
REFUSED = [
    "SELECT * FROM _ck_events",
    'SELECT * FROM main."_CK_Events"',
    "SELECT * FROM '_ck_events'",
    "SELECT count(*) FROM/**/_ck_events",
    "DELETE FROM [_ck_session]",
    "DROP TABLE _ck_steps",
    "CREATE TABLE _ck_mine (x)",
    "CREATE INDEX mine ON _ck_events (body)",
    "CREATE TABLE copy (seq INTEGER PRIMARY KEY, body TEXT NOT NULL) | INSERT INTO copy SELECT * FROM _ck_events",
    "SELECT 1 FROM entries NATURAL JOIN _ck_events",
    "CREATE TABLE child (x REFERENCES _ck_events)",
    "ALTER TABLE entries RENAME TO _ck_next_release",
    "CREATE VIEW v AS SELECT * FROM _ck_events",
    "CREATE TRIGGER t AFTER INSERT ON entries BEGIN DELETE FROM _ck_events; END",
    "CREATE TRIGGER t AFTER INSERT ON _ck_events BEGIN SELECT 1; END",
    "CREATE VIRTUAL TABLE f USING fts5(body, content=_ck_events)",
    "CREATE VIRTUAL TABLE _ck USING fts5(body)",
    "SELECT * FROM pragma_table_info('_c' || 'k_events')",
    "CREATE TEMP TABLE t (x)",
    "CREATE TABLE temp.t (x)",
    "CREATE TEMP TRIGGER t AFTER INSERT ON entries BEGIN SELECT 1; END",
    "CREATE TRIGGER temp.t AFTER INSERT ON entries BEGIN SELECT 1; END",
    "CREATE VIRTUAL TABLE f USING fts5(body) | ALTER TABLE f RENAME TO _ck",
    "CREATE TABLE z (sql) | SELECT sql FROM z NATURAL FULL JOIN sqlite_stmt",
    "CREATE TABLE json_each (x)",
    "ALTER TABLE entries RENAME TO Pragma_table_xinfo",
    "CREATE TABLE child (x REFERENCES Unique_names ON DELETE CASCADE) | DROP TABLE unique_names",
    "ATTACH 'other.sqlite' AS other",
    "VACUUM",
    "VACUUM INTO 'other.sqlite'",
    "PRAGMA writable_schema = ON",
    "PRAGMA user_version = 9",
    "PRAGMA journal_mode = OFF",
    "PRAGMA max_page_count = 1000000",
    "PRAGMA foreign_keys = OFF",
    "PRAGMA database_list",
    "SELECT * FROM pragma_database_list",
    "UPDATE sqlite_master SET sql = ''",
    "SELECT * FROM dbstat",
    "CREATE VIRTUAL TABLE pages USING dbstat",
    "SELECT * FROM sqlite_dbpage",
    "SELECT * FROM sqlite_stmt",
    "SELECT load_extension('other')",
    "SELECT fts3_tokenizer('simple')",
    "COMMIT",
    "ROLLBACK",
    "RELEASE part0",
    "SAVEPOINT part",
    "SELECT 1; COMMIT",
]


@pytest.mark.parametrize("script", REFUSED)
async def test_what_is_not_the_cells_own_is_refused(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *setup, last = script.split(" | ")
    async with open_test_runtime([scripted("hi")], cells=[account], path="data") as runtime:
        session = runtime.session("s")
        await finish(session)
        await deposit(session, 1)
        for statement in setup:
            await query(session, statement)
        before = dump(tmp_path / "data")
        with pytest.raises(MethodError):
            await query(session, last)
        assert dump(tmp_path / "data") == before
        assert await deposit(session, 1) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


ORDINARY = [
    ("CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT, raw BLOB, size AS (length(body)))", []),
    ("CREATE TABLE session (event REFERENCES events ON DELETE CASCADE, note_ck_ TEXT, PRIMARY KEY (event)) WITHOUT ROWID", []),
    ("CREATE INDEX open_questions ON events (body ->> 'kind') WHERE size > 0", []),
    ("CREATE VIRTUAL TABLE search USING fts5(body, content=events, content_rowid=id)", []),
    ("CREATE VIRTUAL TABLE places USING rtree(id, west, east)", []),
    ("CREATE TRIGGER indexed AFTER INSERT ON events BEGIN INSERT INTO search (rowid, body) VALUES (new.id, new.body); END", []),
    ("CREATE VIEW kinds AS SELECT json_extract(body, '$.kind') AS kind FROM events", []),
    ("""INSERT INTO events (body, raw) VALUES ('{"kind":"boiler"}', x'00ff'), ('{"kind":"pump"}', NULL) RETURNING id""", [[1], [2]]),
    ("INSERT INTO session VALUES (1, 'a') ON CONFLICT DO NOTHING", []),
    ("INSERT INTO places VALUES (1, 0, 5)", []),
    ("DELETE FROM events WHERE id = 2 RETURNING size", [[15]]),
    ("ALTER TABLE entries ADD memo TEXT DEFAULT ''", []),
    ("ALTER TABLE unique_names RENAME TO names", []),
    ("ALTER TABLE names RENAME name TO title", []),
    ("ALTER TABLE entries DROP memo", []),
    ("ALTER TABLE entries ADD rank INTEGER DEFAULT 0 CHECK (rank >= 0)", []),
    ("CREATE VIRTUAL TABLE old_search USING fts4(content='names')", []),
    ("CREATE TABLE early (status DEFAULT 'deferred', x REFERENCES not_made_yet)", []),
    ("ANALYZE", []),
    ("REINDEX", []),
]  # fmt: skip
QUESTIONS = [
    ("SELECT rowid FROM search WHERE search MATCH 'boiler'", [[1]]),
    ("SELECT * FROM kinds", [["boiler"]]),
    ("SELECT hex(raw), row_number() OVER () FROM events", [["00FF", 1]]),
    ("SELECT id FROM places WHERE west < 1", [[1]]),
    ("SELECT name FROM pragma_table_info('names')", [["title"]]),
    ("SELECT value FROM json_each('[1]')", [[1]]),
    ("INSERT INTO events (body) VALUES ('{}') RETURNING id", [[3]]),
    ("DELETE FROM events WHERE id = 1", []),
    ("SELECT count(*) FROM session", [[0]]),
]


async def test_ordinary_sqlite_works_and_survives_a_fork_and_every_kind_of_copy(tmp_path):
    data = tmp_path / "data"
    async with open_test_runtime([scripted("hi")], cells=[account], path=data) as runtime:
        session = runtime.session("s")
        for sql, expected in ORDINARY:
            assert await query(session, sql) == expected, sql
        assert await query(session, "SELECT ?", ["_ck_events"]) == [["_ck_events"]]
        await finish(session)
        await session.fork("fork")
        assert len(await stored_events(session)) == 4
        await runtime.restart()
    for command in (
        ("verify", "--data", data),
        ("backup", tmp_path / "backup", "--data", data),
        ("restore", tmp_path / "backup", "--data", tmp_path / "restored"),
        ("export", "s", tmp_path / "s.zip", "--data", data),
        ("import", tmp_path / "s.zip", "--data", tmp_path / "imported"),
    ):
        assert (done := cli(*command)).returncode == 0, done.stderr
    for folder, id in [("data", "fork"), ("data", "s"), ("restored", "s"), ("imported", "s")]:
        async with open_test_runtime(cells=[account], path=tmp_path / folder) as runtime:
            for sql, expected in QUESTIONS:
                assert await query(runtime.session(id), sql) == expected, (folder, id, sql)


async def test_a_deferred_key_is_checked_when_its_method_ends():
    async with open_test_runtime(cells=[account]) as runtime:
        session = runtime.session("s")
        await query(
            session, "CREATE TABLE t (x REFERENCES unique_names DEFERRABLE INITIALLY DEFERRED)"
        )
        await runtime.crash()
        with pytest.raises(MethodError, match="FOREIGN KEY"):
            await query(session, "INSERT INTO t VALUES ('nobody')")
        assert await deposit(session, 1) == 1
