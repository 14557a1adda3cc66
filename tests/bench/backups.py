"""Incremental backups to an S3 server on loopback: what they add to a server, and each round."""

import contextlib
import os
import time
from pathlib import Path

from tests.bench.rig import cpu_seconds, fill_with_sessions, megabytes, serve_command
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
            yield f"Backup at 10,000 sessions: {measure}", "cellkeep", value - alone[measure]
        for total in (sessions // 10, sessions):
            changes = [n for n in (0, 10, 100, 1000) if n <= total]
            measured = rig.in_process("backup", total, folder / "s3", *changes, env=env)
            del measured["bytes"]
            for measure, value in measured.items():
                yield f"A round at {total:,} sessions, {measure}", "cellkeep", value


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
        took, cpu = time.monotonic() - began, cpu_seconds(server.pid)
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
