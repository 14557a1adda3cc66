"""Rounds of a backup, after more and more sessions have changed. CPU includes rclone's."""

import json
import os
import resource
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from cellkeep import open_runtime_blocking
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import target_at
from tests.bench.rig import fill_with_sessions


def cpu_seconds():
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


def sizes():
    return {
        path: os.path.getsize(path)
        for path in Path(buckets, "bucket", total).rglob("*")
        if path.is_file()
    }


folder, total, buckets, *changes = sys.argv[1:]
fill_with_sessions(Path(folder), int(total) + 1)
backup = Backup(Folder(Path(folder)), target_at(f"store:bucket/{total}"))
for _ in range(2):  # The second does the hourly check of the target.
    backup.run(lambda done, total: None)
for count in map(int, changes):
    with open_runtime_blocking(folder) as runtime:
        for number in range(count):
            runtime.session(f"{number:08}").set_labels({"round": str(count)})
    before, cpu = sizes(), cpu_seconds()
    assert backup.run(lambda done, total: None).copied == count
    cpu = cpu_seconds() - cpu
    sent = sum(size for path, size in sizes().items() if path not in before)
    print(
        json.dumps({f"{count} changed / CPU, s": cpu, f"{count} changed / Sent, kB": sent / 1000})
    )
