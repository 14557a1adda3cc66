import functools

import pytest

from cellkeep import Cell, InvalidRequestError, MethodError
from cellkeep.testing import open_test_runtime
from tests.support.helpers import dump

FIRST = "CREATE TABLE t (x); INSERT INTO t VALUES ('a;b')"


def double(ctx):
    for row in ctx.sql("SELECT x FROM t"):
        ctx.sql("INSERT INTO t VALUES (?)", row["x"])


async def rows_with(path, *migrations, crash=None):
    cell = Cell("c", migrations=migrations)

    @cell.method
    def rows(ctx):
        ctx.emit("read")
        return [row["x"] for row in ctx.sql("SELECT x FROM t")]

    async with open_test_runtime(cells=[cell], path=path) as runtime:
        if crash:
            runtime.crash_at(1, crash)
        return await rows(runtime.session("s"))


@pytest.mark.parametrize("crash", [None, "before", "after"])
async def test_each_runs_once_and_in_order(tmp_path, crash):
    trigger = "CREATE TRIGGER g AFTER DELETE ON t BEGIN SELECT 1; SELECT 2; END; -- the end; really"
    assert await rows_with(tmp_path, FIRST, crash=crash) == ["a;b"]
    for _ in range(2):
        assert await rows_with(tmp_path, FIRST, double, trigger, crash=crash) == ["a;b"] * 2


async def test_layout_and_comments_are_not_an_edit(tmp_path):
    def double(ctx):
        """Now documented."""
        for row in ctx.sql("""SELECT x
                              FROM t"""):  # fmt: skip
            ctx.sql("INSERT INTO t VALUES (?)", row["x"])

    await rows_with(tmp_path, FIRST, globals()["double"])
    saved = (
        "\ufeff-- Our table.\r\nCREATE TABLE t(\r\n\tx\r\n);\r\nINSERT INTO t VALUES('a;b');\r\n"
    )
    assert await rows_with(tmp_path, saved, double) == ["a;b"] * 2


def divide(ctx):
    return 1 / 0


def edited(ctx):
    ctx.sql("DELETE FROM t")


@pytest.mark.parametrize(
    ("migrations", "cause", "complaint"),
    [
        (
            [FIRST, double, "DELETE FROM t", "DROP TABLE t; SELEC"],
            "failed",
            r"4 .*DROP TABLE t.*syntax",
        ),
        ([FIRST, double, "BEGIN; DELETE FROM t; COMMIT"], "failed", "Leave out BEGIN"),
        ([FIRST, double, "INSERT INTO t VALUES ('open"], "failed", "unrecognized token"),
        ([FIRST, double, divide], "failed", "3 .*ZeroDivisionError"),
        ([FIRST.replace("a;b", "a; b"), double], "edited", "1 .*CREATE TABLE t"),
        ([FIRST, edited], "edited", "2 .*double"),
        ([FIRST], "unknown", "2 .*double"),
    ],
)
async def test_a_bad_migration_is_refused_by_name_and_changes_nothing(
    tmp_path, migrations, cause, complaint
):
    await rows_with(tmp_path, FIRST, double)
    before = dump(tmp_path)
    with pytest.raises(MethodError, match=complaint) as raised:
        await rows_with(tmp_path, *migrations)
    assert (raised.value.cause, dump(tmp_path)) == (f"migration_{cause}", before)


@pytest.mark.parametrize(
    ("migration", "only_adds"),
    [
        (
            "CREATE TABLE u (y UNIQUE); INSERT INTO u SELECT x FROM t; CREATE VIEW v AS SELECT 1",
            True,
        ),
        (
            "ALTER TABLE t ADD y NOT NULL DEFAULT 0; UPDATE t SET y = 1; CREATE INDEX i ON t (y)",
            True,
        ),
        ("ALTER TABLE t ADD y CHECK (length(x) < 9)", False),
        ("CREATE UNIQUE INDEX i ON t (x)", False),
        ("CREATE TRIGGER g AFTER INSERT ON t BEGIN SELECT 1; END", False),
        ("CREATE TABLE u (y REFERENCES t)", False),
        ("UPDATE t SET x = x", False),
        ("ALTER TABLE t ADD y; DELETE FROM t WHERE y", False),
        (
            "CREATE TABLE u (x); INSERT INTO u SELECT * FROM t; DROP TABLE t; ALTER TABLE u RENAME TO t",
            False,
        ),
    ],
)
async def test_a_deploy_can_be_rolled_back_after_a_migration_that_only_added(
    tmp_path, migration, only_adds
):
    await rows_with(tmp_path, FIRST, migration)
    if only_adds:
        assert (
            await rows_with(tmp_path, FIRST)
            == await rows_with(tmp_path, FIRST, migration)
            == ["a;b"]
        )
    else:
        with pytest.raises(MethodError, match="did more than add"):
            await rows_with(tmp_path, FIRST)


async def test_an_edit_is_noticed_in_any_kind_of_function(tmp_path):
    def insert(ctx, value):
        ctx.sql("INSERT INTO t VALUES (? - ?)", value, 3)

    def swapped(ctx, value):
        ctx.sql("INSERT INTO t VALUES (? - ?)", 3, value)

    await rows_with(tmp_path, FIRST, functools.partial(insert, value=10))
    for function, value in ((insert, 11), (swapped, 10)):
        with pytest.raises(MethodError, match="has been edited"):
            await rows_with(tmp_path, FIRST, functools.partial(function, value=value))
    with pytest.raises(InvalidRequestError, match="Define it with def"):
        Cell("c", [lambda ctx: None])


@pytest.mark.parametrize("action", ["", "ON DELETE CASCADE", "DEFERRABLE INITIALLY DEFERRED"])
async def test_a_table_that_others_refer_to_is_rebuilt_together_with_them(tmp_path, action):
    first = f"""CREATE TABLE parent (id INTEGER PRIMARY KEY); INSERT INTO parent VALUES (1);
        CREATE TABLE t (x REFERENCES parent {action}); INSERT INTO t VALUES (1)"""
    new = "CREATE TABLE new (id INTEGER PRIMARY KEY); INSERT INTO new SELECT * FROM parent;"
    child = f"""CREATE TABLE new_t (x REFERENCES new {action}); INSERT INTO new_t SELECT * FROM t;
        DROP TABLE t; ALTER TABLE new_t RENAME TO t;"""
    swap = "DROP TABLE parent; ALTER TABLE new RENAME TO parent"
    await rows_with(tmp_path, first)
    with pytest.raises(MethodError, match="drop t first"):
        await rows_with(tmp_path, first, new + swap)
    assert await rows_with(tmp_path, first, new + child + swap) == [1]
