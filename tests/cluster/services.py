"""The outside programs, each started on loopback for the length of a block."""

import contextlib
import glob
import itertools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx2
import pytest

from tests.support.processes import free_port, service, wait_for


def program(name):
    debian = os.pathsep.join(["/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")])
    return shutil.which(name) or shutil.which(name, path=debian) or pytest.skip(f"needs {name}")


@contextlib.contextmanager
def bucket(folder, actions=None):
    """SeaweedFS. Yields a replica's URL. `KEYS` may do all, or else the key "tester" `actions`."""
    names = [
        "master.port",
        "master.port.grpc",
        "volume.port",
        "volume.port.grpc",
        "filer.port",
        "filer.port.grpc",
        "s3.port.grpc",
        "s3.port",
    ]
    ports = {name: free_port() for name in names}
    (folder / "weed").mkdir()
    command = [
        program("weed"),
        "server",
        "-dir=weed",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        "-s3.port.iceberg=0",
    ]
    command += [
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=200",
        "-volume.max=50",
        "-master.raftHashicorp",
    ]
    if actions:
        key = {"accessKey": "tester", "secretKey": "not-a-secret"}
        users = {"identities": [{"name": "tester", "credentials": [key], "actions": actions}]}
        (folder / "users.json").write_text(json.dumps(users))
        command.append("-s3.config=users.json")
    with service(
        [*command, *(f"-{name}={port}" for name, port in ports.items())],
        ports["s3.port"],
        folder,
        env={**os.environ, **KEYS},
    ):
        made = f"http://127.0.0.1:{ports['filer.port']}/buckets/backups/probe"
        wait_for(lambda: httpx2.put(made, content=b"x", trust_env=False, timeout=30).is_success)
        yield f"s3://backups/node?endpoint=http://127.0.0.1:{ports['s3.port']}&region=us-east-1"


KEYS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
    # The bucket speaks plain HTTP, so the machine's own bundle has no use.
    "AWS_CA_BUNDLE": "",
}


@contextlib.contextmanager
def redis(folder):
    command = [
        program("redis-server"),
        "--bind",
        "127.0.0.1",
        "--port",
        port := free_port(),
        "--save",
        "",
    ]
    with service(command, port, folder):
        yield f"redis://127.0.0.1:{port}"


class Postgres:
    def __init__(self, folder):
        self._folder, self.port = folder, free_port()
        self._who = {"user": "nobody"} if os.geteuid() == 0 else {}  # It refuses to run as root.
        self.url = f"postgresql://test@127.0.0.1:{self.port}/postgres"
        self._numbers = itertools.count()
        if self._who:
            shutil.chown(folder, **self._who)
        self._run("initdb", "-D", "db", "-U", "test", "-A", "trust", "-E", "UTF8", "-N")

    def _run(self, name, *arguments):
        command = [program(name), *arguments]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True, **self._who)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k ''"
        self._run("pg_ctl", "start", "-w", "-D", "db", "-l", "log", "-o", options)

    def stop(self, how="immediate"):
        """By default as in a crash."""
        self._run("pg_ctl", "stop", "-w", "-D", "db", "-m", how)

    def new_database(self):
        sql(self.url, f"CREATE DATABASE test{(number := next(self._numbers))}")
        return f"{self.url.rpartition('/')[0]}/test{number}"


def sql(url, statement, *parameters):
    psycopg = pytest.importorskip("psycopg", reason="needs the postgres extra")
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else None


@contextlib.contextmanager
def open_folder():
    """One that the user who runs Postgres can enter."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@contextlib.contextmanager
def postgres_server():
    pytest.importorskip("psycopg", reason="needs the postgres extra")
    with open_folder() as folder:
        (server := Postgres(folder)).start()
        try:
            yield server
        finally:
            with contextlib.suppress(subprocess.CalledProcessError):
                server.stop()


@contextlib.contextmanager
def postgres():
    with postgres_server() as server:
        yield server.url
