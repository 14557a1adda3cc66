"""Incremental backups to an S3 server on loopback: what they add to a server, and each round."""

import contextlib
import itertools
import os
import random
import time
from pathlib import Path

from cellkeep import open_runtime_blocking
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget
from tests.bench.rig import cpu_seconds, fill_with_sessions, megabytes, serve_command, size_of
from tests.support.processes import free_port, service
from tests.support.s3 import remote_at, s3_server


def backups(rig, scale):
    sessions = scale(10_000, 20)
    with rig.folder() as folder, s3_server(folder / "s3", port := free_port()):
        env = os.environ | remote_at(port)
        fill_with_sessions(folder / "data", sessions)
        alone = _watch_a_server(folder, [], env, scale(10, 0))
        beside = _watch_a_server(folder, ["--backup-to", "store:bucket/a"], env, scale(125, 0))
        for measure, value in beside.items():
            yield (
                f"A backup of 10,000 sessions / {measure} / Result",
                "cellkeep",
                value - alone[measure],
            )
        for total in (sessions // 10, sessions):
            changes = [n for n in (0, 10, 100, 1000) if n <= total]
            measured = rig.in_process("backup", total, folder / "s3", *changes, env=env)
            del measured["bytes"]
            for measure, value in measured.items():
                yield f"A round of a backup / {total:,} sessions, {measure}", "cellkeep", value


def backup_history(rig, scale):
    """Rounds that thinning would drop are left out, but for the last two hours."""
    sessions, hours, dice = scale(10_000, 100), scale(7 * 24, 3), random.Random(0)
    minutes = [*range(0, (hours - 2) * 60, 60), *range((hours - 2) * 60, hours * 60)]
    with rig.folder() as folder:
        fill_with_sessions(data := folder / "data", sessions + 1)
        start = now = time.time()
        backup = Backup(Folder(data), FolderTarget(folder / "target"), now=lambda: now)
        for before, minute in itertools.pairwise([-1, *minutes]):
            with open_runtime_blocking(data, sync=False) as runtime:
                for _ in range(minute - before):
                    _write_a_note(runtime.session("busy"), dice)
                changing = sessions * minute // 6000 - sessions * before // 6000
                for number in dice.sample(range(sessions), changing):
                    _write_a_note(runtime.session(f"{number:08}"), dice)
            now = start + 60 * minute
            assert not backup.run(lambda done, total: None).problems
        ratio = size_of(folder / "target") / size_of(data)
        yield "A week of rounds: the target's size against the folder's", "cellkeep", ratio


def _write_a_note(session, dice):
    session.save_state(dice.randbytes(500).hex(), session.snapshot().version)


def _watch_a_server(folder, options, env, idle_seconds):
    command = [*serve_command(folder / "data", port := free_port()), *options]
    with service(command, port, folder, env=env) as server:
        began, peaks = time.monotonic(), dict.fromkeys(("VmRSS", "RssAnon"), 0)
        while True:
            for field in peaks:
                peaks[field] = max(peaks[field], _with_children(server.pid, field))
            if not options or any(folder.glob("data/.cellkeep-backup/last-good*")):
                break
            assert "failed" not in next(folder.glob("python*.log")).read_text()
            time.sleep(0.02)
        took = time.monotonic() - began
        time.sleep(idle_seconds / 2)  # The second round does the hourly check of the target.
        cpu = cpu_seconds(server.pid)
        time.sleep(idle_seconds)
        return {
            "the first round, s": took,
            "peak memory added with rclone, MB": peaks["VmRSS"],
            "the same without program files, MB": peaks["RssAnon"],
            "memory added when idle, MB": megabytes(server.pid),
            "CPU added when idle, % of a core": 100
            * (cpu_seconds(server.pid) - cpu)
            / (idle_seconds or 1),
        }


def _with_children(pid, field):
    total = megabytes(pid, field)
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError, TypeError):  # It has just ended.
            for child in children.read_text().split():
                # Until it has become rclone, a child shares the server's memory.
                if Path(f"/proc/{child}/comm").read_text() == "rclone\n":
                    total += megabytes(child, field)
    return total
