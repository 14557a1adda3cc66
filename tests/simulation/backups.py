"""Incremental backups to a target that fails at any point, each checked by a restore."""

import contextlib
import shutil
import sqlite3

import trio

from cellkeep import InvalidRequestError, StorageError
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.restoring import restore_all
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget

# A restore gives each session a new epoch, and has it ask its children again.
_RENEWED = ("_ck_session", "_ck_outbox", "_ck_questions")


class FailingTarget(FolderTarget):
    """It may stop before, amid or after any transfer, and then keeps half of a copy that it was taking."""

    def __init__(self, root, dice):
        super().__init__(root)
        self.dice, self.fault_rate, self.took_a_round = dice, 0, False

    def upload(self, source, names):
        # Names are hashes, and the dice must depend on neither their order nor their number.
        ordered = sorted(names)
        for part in (ordered[::2], ordered[1::2]):
            first = next((self.root / name for name in part if name.startswith("objects")), None)
            self._may_fail(half_written=first)
            super().upload(source, part)
            self.took_a_round |= any(name.startswith("rounds") for name in part)
        self._may_fail()

    def remove(self, names):
        self._may_fail()
        super().remove(sorted(names)[::2])
        self._may_fail()
        super().remove(names)

    def _may_fail(self, half_written=None):
        if self.dice.random() < self.fault_rate:
            if half_written and not half_written.exists():
                half_written.parent.mkdir(parents=True, exist_ok=True)
                half_written.write_bytes(b"half")
            raise StorageError("Injected.", cause="injected", retryable=True)


def contents(folder):
    found = {}
    for path in folder.glob("sessions/*/*.sqlite"):
        if not path.name.startswith("damaged"):
            with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
                listed = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
                tables = [name for (name,) in listed if name not in _RENEWED]
                rows = {name: db.execute(f"SELECT * FROM {name}").fetchall() for name in tables}
                hashes = [hash for (hash,) in db.execute("SELECT hash FROM _ck_artifacts")]
                blobs = [(path.with_suffix(".artifacts") / hash).read_bytes() for hash in hashes]
                found[db.execute("SELECT id FROM _ck_session").fetchone()[0]] = rows, blobs
    return found


def is_only_the_planted_damage(problems):
    return len(problems) == 1 and "/damaged-" in problems[0]


class Backups:
    def __init__(self, data, dice, checker, faults, now):
        self.data, self.dice, self.checker, self.faults = data, dice, checker, faults
        self.new_backup = lambda: Backup(Folder(data), self.target, dice.choice([1, 600]), now)
        self.target = FailingTarget(data.with_name("backup"), dice)
        self.backup, self.last_good = self.new_backup(), None

    async def take_some(self):
        for _ in range(3):
            await trio.sleep(self.dice.expovariate(0.1))
            self.target.fault_rate = self.dice.choice([0, 0.15])
            if self.dice.random() < 0.3:
                self.backup = self.new_backup()
            if not self._take_one():
                self._check_a_restore()

    def take_the_last(self):
        self.target.fault_rate = 0
        self._take_one()
        self._check_a_restore()

    def _take_one(self):
        self.target.took_a_round, is_good = False, False
        with contextlib.suppress(StorageError):
            problems = self.backup.run(lambda done, total: None).problems
            self.checker.require(
                is_only_the_planted_damage(problems), "backup", f"it reported {problems}"
            )
            is_good = True
        self.faults["good backups" if is_good else "failed backups"] += 1
        if is_good or self.target.took_a_round:
            self.last_good = contents(self.data)
            for session_id in self.last_good:
                self.checker.met(session_id, "backups")
        return is_good

    def _check_a_restore(self):
        restored, found = self.data.with_name("restored"), None
        with contextlib.suppress(InvalidRequestError):
            problems = restore_all(self.target, Folder(restored), lambda done, total: None).problems
            if is_only_the_planted_damage(problems):
                found = contents(restored)
        self.checker.require(
            found == self.last_good, "backup", "a restore is not the last good one"
        )
        shutil.rmtree(restored)
