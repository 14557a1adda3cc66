"""cellkeep inside another app, on a real ASGI server in a thread."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import runpy
import socket
import subprocess
import sys
import threading

import pytest
import trio

import cellkeep
from cellkeep import Access, aio
from cellkeep.actors.api.handles import Sessions
from cellkeep.actors.bridges.bridged_backend import BridgedBackend
from cellkeep.actors.bridges.portal import Portal
from cellkeep.transport.tokens import read_token
from tests.support.helpers import ROOT
from tests.support.processes import ServerProcess, free_port

PREFIX = "/my/agents"


async def fastapi_on_uvicorn(mounted, listener, ready, stop):
    import fastapi
    import uvicorn

    (app := fastapi.FastAPI()).mount(PREFIX, mounted)
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=0.1)
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    ready()
    await stop.wait()
    server.should_exit = True
    await serving


async def hypercorn_alone(mounted, listener, ready, stop):
    from hypercorn.asyncio import serve
    from hypercorn.config import Config
    from hypercorn.middleware import DispatcherMiddleware

    config = Config.from_mapping(bind=[f"fd://{listener.detach()}"], graceful_timeout=0.1)
    ready()
    await serve(DispatcherMiddleware({PREFIX: mounted}), config, shutdown_trigger=stop.wait)


HOSTS = [fastapi_on_uvicorn, hypercorn_alone]


def by_token(admin_token):
    """An app whose users carry cellkeep's own tokens, so that the same tests fit both servers."""

    async def authenticate(connection, session_id):
        if admin_token is None:
            return Access(admin=True)
        grant = read_token(admin_token, connection.headers.get("authorization", "")[7:])
        if grant.is_admin:
            return Access(admin=True)
        if session_id not in (None, grant.session_id):
            raise cellkeep.ForbiddenError("This token opens only its own session.", cause="session")
        names = ("subject", "agent", "cell", "scopes", "claims")
        return Access(**{name: getattr(grant, name) for name in names})

    return authenticate


class _FromAnotherTrio(Portal):
    async def wait(self, future):
        done, here = trio.Event(), Portal(trio.lowlevel.current_trio_token())
        future.add_done_callback(lambda _: here.call_soon(done.set))
        await done.wait()
        return future.result()


@contextlib.contextmanager
def mounted_in_a_thread(path, agents, *, host=fastapi_on_uvicorn, limits=None, cells=(), **options):
    """Give the runtime as its asyncio program holds it, and the server."""
    for package in ("fastapi", "uvicorn", "websockets", "hypercorn"):
        pytest.importorskip(package, reason=f"needs {package}, from the dev extra")
    listener, started = socket.create_server(("127.0.0.1", 0)), concurrent.futures.Future()
    port = listener.getsockname()[1]
    limits = limits or cellkeep.Limits(shutdown_grace_seconds=0)

    async def main():
        stop = asyncio.Event()
        try:
            async with aio.open_runtime(path, agents, cells=cells, limits=limits) as runtime:
                handles = runtime, asyncio.get_running_loop(), stop
                mounted = aio.asgi(runtime, **options)
                await host(mounted, listener, lambda: started.set_result(handles), stop)
        except BaseException as error:
            started.set_exception(error)

    (thread := threading.Thread(target=asyncio.run, args=[main()], daemon=True)).start()
    runtime, loop, stop = started.result()
    try:
        yield runtime, cellkeep.Server(f"http://127.0.0.1:{port}{PREFIX}", port)
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        listener.close()


@contextlib.asynccontextmanager
async def mounted(path, agents, *, token=None, **options):
    """As `served`, for a test on trio."""
    options.setdefault("authenticate", by_token(token))
    with mounted_in_a_thread(path, agents, **options) as (runtime, server):
        portal = _FromAnotherTrio(runtime._portal._token)
        yield Sessions(BridgedBackend(runtime._inner._backend, portal)), server


class MountedProcess(ServerProcess):
    """As `ServerProcess`, with the app's agents and cells mounted in `host`."""

    def __init__(self, app, folder, host, env):
        super().__init__(app, folder, env=env | {"PYTHONPATH": str(ROOT)})
        self._command = [sys.executable, "-m", __name__, host.__name__, app, self.data]
        self.port = free_port()

    def start(self):
        super().start()
        self.url += PREFIX

    def _spawn(self, arguments, stdout, stderr):
        streams = {"stdout": stdout, "stderr": stderr, "start_new_session": True}
        return subprocess.Popen(
            [*self._command, str(self.port)], cwd=self.folder, env=self.env, **streams
        )


async def _serve(host, app, data, port):
    found, token = runpy.run_path(app).values(), os.environ.get("CELLKEEP_TOKEN") or None
    agents = [each for each in found if isinstance(each, cellkeep.Agent)]
    cells = [each for each in found if isinstance(each, cellkeep.Cell)]
    async with aio.open_runtime(data, agents, cells=cells) as runtime:
        listener = socket.create_server(("127.0.0.1", int(port)))
        ready = functools.partial(print, f"http://127.0.0.1:{port}", flush=True)
        await globals()[host](
            aio.asgi(runtime, authenticate=by_token(token)), listener, ready, asyncio.Event()
        )


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
