"""The figures of the scaling page: `python -m tests.cluster.measure`."""

import contextlib
import json
import resource
import statistics
import sys
import time
import types
from pathlib import Path

from tests.bench.rig import Rig, cpu_seconds, megabytes, serve_command
from tests.cluster import services
from tests.support.helpers import ROOT
from tests.support.processes import free_port, service


def behind_haproxy(rig, **slots):
    with rig.folder() as folder, contextlib.ExitStack() as stack:
        for name, port in services.write_map(folder, **slots).items():
            stack.enter_context(service(serve_command(folder / name, port), port, folder))
        stack.enter_context(services.haproxy(folder, port := free_port()))
        return rig.drive(types.SimpleNamespace(port=port), "turns", 100, 1, 10)["turns_per_second"]


def with_litestream(rig, sessions=1000):
    with rig.folder() as folder, services.bucket(folder) as replica:
        replicating = services.litestream(folder, folder / "data", replica)
        node = types.SimpleNamespace(port=free_port())
        with (
            replicating as process,
            service(serve_command(folder / "data", node.port), node.port, folder),
        ):
            rig.drive(node, "turns", 10, sessions // 10, 1)
            time.sleep(45)  # Until it has caught up, and the sessions sleep.
            cpu = cpu_seconds(process.pid)
            time.sleep(10)
            idle_share = (cpu_seconds(process.pid) - cpu) / 10
            return {
                "megabytes": megabytes(process.pid),
                "idle share of a core": idle_share,
                "descriptors": len(list(Path(f"/proc/{process.pid}/fd").iterdir())),
                "turns a second at 100 more sessions": rig.drive(node, "turns", 100, 1, 10)[
                    "turns_per_second"
                ],
            }


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rig = Rig(sys.argv[1] if sys.argv[1:] else ROOT / "build/bench")
    rig.install()
    rounds = [
        (behind_haproxy(rig, a="0-255"), behind_haproxy(rig, a="0-127", b="128-255"))
        for _ in range(3)
    ]
    for label, rates in zip(("one node", "two nodes"), zip(*rounds, strict=True), strict=True):
        print(
            f"Turns a second behind HAProxy, {label}: {statistics.median(rates):.0f} of {rates}",
            flush=True,
        )
    print("Litestream with 1,000 sessions:", json.dumps(with_litestream(rig)))
