"""The map of slots to nodes, and moving slots from one node's folder to another's."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

import attrs
import msgspec

from cellkeep.store_sqlite.disk import blobs, deleted_ids, durable
from cellkeep.store_sqlite.disk.connections import EmptiedError
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index
from cellkeep.store_sqlite.disk.shard import SLOTS, Shard, slot_of
from cellkeep.store_sqlite.maintenance.copies import (
    Progress,
    copy_artifacts_in,
    copy_session,
    reading,
)
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError


@attrs.frozen
class Node:
    """`address` is HOST:PORT. `slots` is text such as "0-63,200"."""

    address: str
    slots: str = ""


def parse_slots(text: str) -> frozenset[int]:
    slots: set[int] = set()
    for span in filter(None, "".join(text.split()).split(",")):
        found = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", span)
        if found is None or not int(found[1]) <= int(found[2] or found[1]) < SLOTS:
            raise InvalidRequestError(
                f"{span!r} is not a slot or a range of slots in 0-{SLOTS - 1}."
            )
        slots.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return frozenset(slots)


def spans(slots: Iterable[int]) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for slot in sorted(slots):
        first = found.pop()[0] if found and found[-1][1] == slot - 1 else slot
        found.append((first, slot))
    return found


def _format(slots: Iterable[int]) -> str:
    return ",".join(f"{first}-{last}" for first, last in spans(slots))


def read_map(path: Path) -> dict[str, Node]:
    with durable.storage_errors(path):
        given = codec.parse(path.read_bytes(), str(path))
    try:
        nodes = msgspec.convert(given, dict[str, Node])
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{path} is not a map of nodes: {error}.") from None
    for name, node in nodes.items():
        # Both go into the proxy's configuration.
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise InvalidRequestError(f"{name!r} cannot name a node. Use letters, digits, _ and -.")
        check_address(node.address)
    owned = [slot for node in nodes.values() for slot in parse_slots(node.slots)]
    if wrong := [slot for slot in range(SLOTS) if owned.count(slot) != 1]:
        raise InvalidRequestError(
            f"In {path}, the slots {_format(wrong)} do not have one node each."
        )
    return nodes


def check_address(address: str) -> None:
    if not re.fullmatch(r"[\w.:\[\]-]+:[0-9]{1,5}", address, re.ASCII):
        raise InvalidRequestError(f"{address!r} is not an address such as 127.0.0.1:8485.")


def _shard_of(nodes: dict[str, Node], name: str) -> Shard:
    if name not in nodes:
        raise InvalidRequestError(f"The map has no node {name!r}. It has: {', '.join(nodes)}.")
    peers = tuple(node.address for other, node in nodes.items() if other != name)
    return Shard(name, parse_slots(nodes[name].slots), peers)


def join(map_path: Path, name: str, folder: Folder) -> Shard:
    """Make a folder the node `name`. For one that is already, only bring its peers up to date."""
    wanted, current = _shard_of(read_map(map_path), name), Shard.load(folder.root)
    if current is not None and (current.node, current.slots) != (name, wanted.slots):
        raise InvalidRequestError(
            f"{folder.root} is the node {current.node!r}, with the slots {_format(current.slots)}."
            " Only `cellkeep cluster move` changes that."
        )
    with (
        folder.locked() if current is None else contextlib.nullcontext(),
        durable.storage_errors(folder.root),
    ):
        if current is None and _sessions_in(folder, frozenset(range(SLOTS)) - wanted.slots):
            raise InvalidRequestError(
                f"{folder.root} has sessions in other slots. Give it all slots, and then move some."
            )
        wanted.save(folder.root)
    return wanted


def move(
    map_path: Path, slots: frozenset[int], source: Folder, target: Folder, progress: Progress
) -> int:
    """Hand slots over between two stopped nodes. Wherever it is cut short, running it again works.

    At no moment do both own a slot, and the sessions keep their epochs.
    """
    nodes = read_map(map_path)
    with source.locked(), target.locked(), durable.storage_errors(target.root):
        giver, taker = Shard.load(source.root), Shard.load(target.root)
        if giver is None or taker is None or giver.node == taker.node:
            raise InvalidRequestError("The two folders must first join the map, as two nodes.")
        theirs = _shard_of(nodes, giver.node).slots | _shard_of(nodes, taker.node).slots
        if not slots <= theirs:
            raise InvalidRequestError(f"Neither node has the slots {_format(slots - theirs)}.")
        for name, owned in (
            (giver.node, parse_slots(nodes[giver.node].slots) - slots),
            (taker.node, parse_slots(nodes[taker.node].slots) | slots),
        ):
            nodes[name] = attrs.evolve(nodes[name], slots=_format(owned))
        leaving = _sessions_in(source, slots)
        attrs.evolve(_shard_of(nodes, giver.node), slots=giver.slots - slots).save(source.root)
        for folder in (source, target):
            durable.remove_database(folder.index_path)
        for done, (session_id, path) in enumerate(leaving, 1):
            # Once the taker owns a slot, its copies are the newer ones.
            if slot_of(session_id) not in taker.slots:
                copy_session(path, target.session_path(session_id))
                if target.replicated_mark.exists():
                    copy_artifacts_in(target.session_path(session_id))
            progress(done, len(leaving))
        deleted_ids.merge(source, target)
        attrs.evolve(_shard_of(nodes, taker.node), slots=taker.slots | slots).save(target.root)
        durable.write_new_file(map_path, msgspec.json.format(codec.encode(nodes)) + b"\n")
        for _, path in leaving:
            blobs.sweep(blobs.folder_for(path), set())
            durable.remove_database(path)
        for folder in (source, target):
            with contextlib.closing(Index(folder)) as index:
                index.rebuild()
    return len(leaving)


def _sessions_in(folder: Folder, slots: frozenset[int]) -> list[tuple[str, Path]]:
    found = []
    for path in sorted(folder.session_paths()):
        with contextlib.suppress(EmptiedError), reading(path) as tx:
            found += [(tx.head.id, path)] * (slot_of(tx.head.id) in slots)
    return found
