"""`cellkeep cluster`: configuring HAProxy and Litestream, and moving slots."""

import json
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import click

from cellkeep._cli.maintenance import conclude, on_folder, show_progress
from cellkeep._cli.target import report
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.shard import SLOTS
from cellkeep.store_sqlite.maintenance import replicas, slot_map
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.store_sqlite.values.session_ids import CHILD_MARK, FAMILY_LENGTH

_MAP = click.argument(
    "map_path", metavar="MAP", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)

_HAPROXY = """\
defaults
    mode http
    option redispatch
    timeout connect 2s
    timeout http-request 30s
    timeout client 1h
    timeout server 1h
    timeout tunnel 5m

frontend cellkeep
    bind {bind}
    option http-buffer-request
    http-request set-var(txn.id) path,field(4,/),url_dec if {{ path_beg /v1/sessions/ }}
    http-request set-var(txn.id) req.body,json_query('$.id') if {{ path_beg /v1/chat/ }}
    http-request set-var(txn.id) path,field(5,/),url_dec if {{ path_reg ^/v1/chat/[^/]+/ }}
    http-request set-var(txn.id) req.body,json_query('$.threadId') if {{ path_beg /v1/ag-ui/ }}
    http-request set-var(txn.slot) int(0) if {{ var(txn.id) -m found }}
    http-request set-var(txn.slot) var(txn.id),field(1,{mark}),bytes(0,{length}),crc32,mod({slots})
{routes}
    default_backend any_node

backend any_node
{all_servers}
{backends}"""


@click.group(hidden=True)
def cluster() -> None:
    """Run several nodes behind HAProxy, and replicate them with Litestream."""


@cluster.command()
@_MAP
@click.argument("node")
@on_folder
def join(map_path: Path, node: str, folder: Folder, as_json: bool) -> None:
    """Make a data folder the node NODE of MAP. It then refuses other nodes' sessions."""
    shard = slot_map.join(map_path, node, folder)
    report(shard, f"{folder.root} is the node {node}, with {len(shard.slots)} slots.", as_json)


@cluster.command()
@_MAP
@click.option("--bind", default="127.0.0.1:8484", help="Where the proxy listens.")
def haproxy(map_path: Path, bind: str) -> None:
    """Print HAProxy's configuration for MAP."""
    nodes = slot_map.read_map(map_path)
    slot_map.check_address(bind)
    routes = [
        f"    use_backend node_{name} if {{ var(txn.slot) -m int {first}:{last} }}"
        for name, node in nodes.items()
        for first, last in slot_map.spans(slot_map.parse_slots(node.slots))
    ]
    servers = {name: f"    server {name} {node.address}" for name, node in nodes.items()}
    configuration = _HAPROXY.format(
        bind=bind,
        mark=CHILD_MARK,
        length=FAMILY_LENGTH,
        slots=SLOTS,
        routes="\n".join(routes),
        all_servers="\n".join(servers.values()),
        backends="".join(f"\nbackend node_{name}\n{line}\n" for name, line in servers.items()),
    )
    click.echo(configuration, nl=False)


@cluster.command()
@_MAP
@click.argument("slots")
@click.argument("source", type=Folder.at)
@click.argument("target", type=Folder.at)
def move(map_path: Path, slots: str, source: Folder, target: Folder) -> None:
    """Move SLOTS, such as 0-63, between two stopped nodes' folders, and update MAP."""
    wanted = slot_map.parse_slots(slots)
    count = slot_map.move(map_path.absolute(), wanted, source, target, show_progress("Moved"))
    click.echo(
        f"Moved {count} sessions. Start both nodes, and write the proxy's configuration again."
    )


@cluster.command()
@click.argument("replica")
@on_folder
def litestream(replica: str, folder: Folder, as_json: bool) -> None:
    """Ready a stopped node for replication to REPLICA, and print Litestream's configuration."""
    _check_replica(replica)
    replicas.enable(folder, show_progress("Readied"))
    watched = {"dir": str(folder.root), "pattern": "*.sqlite", "recursive": True, "watch": True}
    # JSON is YAML too, and it quotes any path.
    click.echo(json.dumps({"dbs": [{**watched, "replica": {"url": replica}}]}, indent=2))


@cluster.command()
@click.argument("replica")
@on_folder
def restore(replica: str, folder: Folder, as_json: bool) -> int:
    """Fill an empty data folder from Litestream's REPLICA. Stop the old node first."""
    base = _check_replica(replica)
    if shutil.which("litestream") is None:
        raise click.ClickException("This needs the litestream program on the PATH.")

    def fetch(name: Path, output: Path) -> bool:
        url = base._replace(path=f"{base.path.rstrip('/')}/{name.as_posix()}").geturl()
        command = ["litestream", "restore", "-if-replica-exists", "-o", str(output), url]
        if (outcome := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise StorageError(
                f"litestream failed on {name}: {(outcome.stderr or outcome.stdout)[-400:]}"
            )
        return output.exists()

    copied = replicas.rebuild(folder, fetch, show_progress("Fetched"))
    return conclude(copied, as_json, f"Restored {copied.sessions} sessions to {folder.root}.")


def _check_replica(url: str) -> urllib.parse.SplitResult:
    if "://" not in url:
        raise click.BadParameter(f"{url!r} is not a replica's URL, such as s3://bucket/node-a")
    return urllib.parse.urlsplit(url)


COMMANDS = (cluster,)
