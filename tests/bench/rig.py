"""Installing the peers, and starting each contender in a fresh folder."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cellkeep import open_runtime_blocking
from cellkeep.store_sqlite.disk.folder import Folder
from tests.support.helpers import ROOT
from tests.support.processes import CELLKEEP, free_port, service

HERE = Path(__file__).parent
CONTENDERS = HERE / "contenders"
NPM_PEERS = [
    *("workerd@1.20261211.1", "ws@8.23.4", "esbuild@0.28.2"),
    *("agents@0.33.0", "@cloudflare/ai-chat@0.12.2", "ai@6.0.347", "zod@4.6.7", "react@19.3.1"),
]
BUNDLING = "--bundle --format=esm --conditions=workerd,worker,browser --log-level=error --external:cloudflare:workers --external:node:* --external:path --alias:cloudflare:email=./email.js"
WORKERD_CONFIG = """
using Workerd = import "/workerd/workerd.capnp";
const config :Workerd.Config = (
  services = [
    (name = "main", worker = (
      modules = [(name = "worker.js", esModule = embed "worker.js")],
      compatibilityDate = "2026-01-01",
      compatibilityFlags = [%s],
      globalOutbound = "loopback",
      bindings = [(name = "SESSIONS", durableObjectNamespace = "Session"), (name = "BATCH", json = "%s"), (name = "PROVIDER", text = "%s")],
      durableObjectNamespaces = [(className = "Session", uniqueKey = "bench", enableSql = true, preventEviction = true)],
      durableObjectStorage = (localDisk = "disk"))),
    (name = "loopback", network = (allow = ["local"])),
    (name = "disk", disk = (path = "data", writable = true))],
  sockets = [(name = "http", address = "127.0.0.1:%d", http = (), service = "main")]);
"""


class Rig:
    def __init__(self, home, beside=None):
        """`beside` is a commit to measure too, as the contender "earlier"."""
        self.home, self.beside = Path(home).absolute(), beside
        self.ours = ["cellkeep", "earlier"] if beside else ["cellkeep"]

    def install(self):
        self.home.mkdir(parents=True, exist_ok=True)
        if not (self.home / "venv").exists():
            subprocess.run([sys.executable, "-m", "venv", self.home / "venv"], check=True)
        for command in (
            [
                self.home / "venv/bin/pip",
                "install",
                "--quiet",
                "--no-compile",
                "-r",
                HERE / "peers.txt",
            ],
            ["npm", "install", "--silent", "--prefix", self.home, *NPM_PEERS],
            [
                "cc",
                "-shared",
                "-fPIC",
                "-o",
                self.home / "slow_sync.so",
                CONTENDERS / "slow_sync.c",
            ],
        ):
            subprocess.run(command, check=True, stdout=sys.stderr)
        self._bundle_the_agents_sdk()
        if self.beside:
            shutil.rmtree(earlier := self.home / "earlier", ignore_errors=True)
            earlier.mkdir()
            archive = subprocess.check_output(["git", "archive", self.beside], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)

    def _bundle_the_agents_sdk(self):
        shutil.copy(CONTENDERS / "agents_sdk.js", self.home)
        (self.home / "email.js").write_text("export class EmailMessage {}")
        bundle = ["node_modules/.bin/esbuild", "agents_sdk.js", "--outfile=agents_bundle.js"]
        subprocess.run([*bundle, *BUNDLING.split()], cwd=self.home, check=True)

    def environment_of(self, contender):
        earlier = {"PYTHONPATH": str(self.home / "earlier")} if contender == "earlier" else {}
        return {**os.environ, **earlier}

    @contextlib.contextmanager
    def provider(self):
        port = free_port()
        with service(["node", CONTENDERS / "provider.mjs", port], port, self.home):
            yield f"http://127.0.0.1:{port}/v1"

    @contextlib.contextmanager
    def folder(self):
        with tempfile.TemporaryDirectory(dir=self.home) as name:
            os.sync()  # So that nobody pays for the writes of whoever ran before.
            yield Path(name)

    def in_process(self, name, *arguments, env=None, under=()):
        python = (
            self.home / "venv/bin/python"
            if name.startswith(("langgraph", "dbos"))
            else sys.executable
        )
        with self.folder() as folder:
            command = [*under, python, CONTENDERS / f"run_{name}.py", folder, *map(str, arguments)]
            lines = subprocess.check_output(
                command, env={**os.environ, **(env or {})}, text=True
            ).splitlines()
            measured = {key: value for line in lines for key, value in json.loads(line).items()}
            return measured | {"bytes": size_of(folder)}

    @contextlib.contextmanager
    def server(self, name, *options, provider="", env=None, **settings):
        port = free_port()
        settings["env"] = self.environment_of(name) | {"PROVIDER": provider} | (env or {})
        with self.folder() as folder:
            (folder / "data").mkdir()
            if name in ("workerd", "Agents SDK"):
                is_bare = name == "workerd"
                script = CONTENDERS / "worker.js" if is_bare else self.home / "agents_bundle.js"
                shutil.copy(script, folder / "worker.js")
                flags, packs = "" if is_bare else '"nodejs_compat"', json.dumps("batch" in options)
                (folder / "config.capnp").write_text(
                    WORKERD_CONFIG % (flags, packs, provider, port)
                )
                (binary,) = self.home.glob("node_modules/@cloudflare/workerd-*/bin/workerd")
                command = [binary, "serve", "config.capnp"]
            else:
                command = [*serve_command(folder / "data", port), *options]
            with service(command, port, folder, **settings) as process:
                process.port, process.folder = port, folder
                yield process

    def client_command(self, server, *arguments):
        return ["node", CONTENDERS / "client.mjs", str(server.port), *map(str, arguments)]

    def drive(self, server, *arguments):
        return json.loads(
            subprocess.check_output(
                self.client_command(server, *arguments), cwd=self.home, timeout=600
            )
        )

    @contextlib.contextmanager
    def holding(self, server, sessions):
        command = self.client_command(server, "hold", sessions)
        with subprocess.Popen(
            command, cwd=self.home, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as client:
            assert client.stdout.readline() == b"{}\n"
            yield
            client.communicate()


def serve_command(data, port):
    app = CONTENDERS / "cellkeep_app.py"
    return [*CELLKEEP, "serve", app, "--data", data, "--port", str(port), "--log-level", "warning"]


def seconds_to_start(data, env=None):
    began, command = time.perf_counter(), serve_command(data, 0)
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=data, env=env) as server:
        assert b"http://" in server.stdout.readline()
        took = time.perf_counter() - began
        server.terminate()
    return took


def fill_with_sessions(folder, sessions):
    """Real sessions take too long to make, so one is made and its file is copied under new ids."""
    with open_runtime_blocking(folder) as runtime:
        runtime.session("original").save_state(1, 0)
    layout = Folder(folder)
    image = layout.session_path("original").read_bytes()
    ids = [f"{number:08}" for number in range(sessions - 1)]
    for id in ids:
        layout.session_path(id).parent.mkdir(exist_ok=True)
        layout.session_path(id).write_bytes(image.replace(b"original", id.encode()))
    with contextlib.closing(sqlite3.connect(layout.index_path)) as index, index:
        copy = "INSERT INTO sessions (id, updated_at) SELECT ?, updated_at FROM sessions WHERE id = 'original'"
        index.executemany(copy, [(id,) for id in ids])
    with open_runtime_blocking(folder) as runtime:
        assert runtime.session(ids[-1]).snapshot().state == 1


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def from_proc(pid, file, field):
    return int(
        re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)[1]
    )


def megabytes(pid, field="VmRSS"):
    return from_proc(pid, "status", field) * 1024 / 1e6


def cpu_seconds(pid):
    """Of all its threads, in the kernel too. This is Linux's clock for another process."""
    return time.clock_gettime((~pid << 3) | 2)
