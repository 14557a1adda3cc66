"""Live streams: from a model's server over HTTP, through a session, to one websocket each."""

from tests.bench.rig import cpu_seconds


def live_streams(rig, scale):
    deltas = scale(250, 3)
    with rig.provider() as url:
        for streams in scale((10, 100, 200), (2,)):
            for contender in (*rig.ours, "workerd"):
                with rig.server(contender, provider=url) as server:
                    rig.drive(server, "streams", scale(10, 1), scale(50, 1))  # Warm up.
                    cpu = cpu_seconds(server.pid)
                    measured = rig.drive(server, "streams", streams, deltas)
                    used = (cpu_seconds(server.pid) - cpu) / (streams * deltas)
                yield f"{streams} live streams: CPU for each delta, µs", contender, 1e6 * used
                yield f"{streams} live streams: p99 delay, ms", contender, measured["p99"]
