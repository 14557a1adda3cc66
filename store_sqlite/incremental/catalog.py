"""The catalog: which copies make up a backup.

It is a series of numbered files. A *full* one lists every session, and each later one lists only
what changed. So a round writes in proportion to its changes.
"""

import gzip
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import attrs
import msgspec

from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.targets import Target
from cellkeep.store_sqlite.values.errors import InvalidRequestError

FORMAT = 1
COPY_NAME = re.compile(r"(copies/[0-9a-f]/[a-z0-9-]+-[0-9a-f]{32})\.[^/]*")
_PAGE_NAME = re.compile(r"catalog/[0-9]{10}-[0-9a-f]{16}\.json\.gz")
_PAGES_BETWEEN_FULL_ONES = 100

Hash = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One session's copy. Without `updated_at` it lacks an artifact, and is made again."""

    updated_at: float | None
    database: Hash
    artifacts: tuple[Hash, ...]


class Page(msgspec.Struct, frozen=True):
    """One file of the catalog. In `sessions`, `None` stands for a deletion."""

    format: int
    # The page before it, unless this one is full.
    follows: str | None
    # The data folder that wrote it.
    writer: str
    # The stamp of the last index that agreed with the backup on which sessions exist.
    index: int
    taken_at: float
    sessions: dict[str, Entry | None]
    problems: list[str]


class _AnyPage(msgspec.Struct):
    format: int


def prefix_of(session_id: str) -> str:
    """How the names of all a session's copies begin."""
    path = Folder(Path()).session_path(session_id)
    return f"copies/{path.parent.name}/{path.stem}"


def prefix_in(name: str) -> str:
    return name.partition(".")[0]


def database_name(session_id: str, hash: str) -> str:
    return f"{prefix_of(session_id)}.{hash}.sqlite.gz"


def artifact_name(session_id: str, hash: str) -> str:
    return f"{prefix_of(session_id)}.{hash}"


def names_in(session_id: str, entry: Entry | None) -> Iterator[str]:
    if entry is not None:
        yield database_name(session_id, entry.database)
        yield from (artifact_name(session_id, hash) for hash in entry.artifacts)


@attrs.define
class Catalog:
    """What the pages add up to. With no page `in_force`, it is empty or its pages are damaged."""

    # All the pages at the target, oldest first, and those that were applied.
    listed: list[str] = attrs.Factory(list)
    in_force: list[str] = attrs.Factory(list)
    sessions: dict[str, Entry] = attrs.Factory(dict)
    # The newest page that can be read.
    newest: Page | None = None

    @property
    def problems(self) -> list[str]:
        return self.newest.problems if self.newest else []

    @property
    def needs_a_full_page(self) -> bool:
        return not 0 < len(self.in_force) < _PAGES_BETWEEN_FULL_ONES

    def new_name(self) -> str:
        """It is partly random, so that two writers see each other and overwrite nothing."""
        number = _number(self.listed[-1]) + 1 if self.listed else 1
        return f"catalog/{number:010}-{secrets.token_hex(8)}.json.gz"

    def add(self, name: str, page: Page) -> None:
        if page.follows is None:
            self.in_force, self.sessions = [], {}
        self.in_force.append(name)
        self.newest = msgspec.structs.replace(page, sessions={})
        for session_id, entry in page.sessions.items():
            if entry is None:
                self.sessions.pop(session_id, None)
            else:
                self.sessions[session_id] = entry


def in_utc(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment))


def encode(page: Page) -> bytes:
    return gzip.compress(msgspec.json.encode(page), compresslevel=6, mtime=0)


def list_pages(target: Target) -> list[str]:
    return sorted(filter(_PAGE_NAME.fullmatch, target.names("catalog")))


def read(target: Target, listed: list[str], scratch: Path) -> Catalog:
    try:
        target.download(listed, scratch)
        pages = {name: page for name in listed if (page := _decode(target, scratch / name))}
    finally:
        shutil.rmtree(scratch / "catalog", ignore_errors=True)
    catalog = Catalog(listed, newest=pages[max(pages)] if pages else None)
    chain, wanted = [], max(listed, default=None)
    while wanted in pages:
        chain.append((wanted, page := pages.pop(wanted)))
        wanted = page.follows
    if wanted is None:
        for name, page in reversed(chain):
            catalog.add(name, page)
    elif (now_listed := list_pages(target)) != listed:
        return read(target, now_listed, scratch)  # A round has just replaced them by a full page.
    return catalog


def _decode(target: Target, path: Path) -> Page | None:
    try:
        content = gzip.decompress(path.read_bytes())
        if msgspec.json.decode(content, type=_AnyPage).format > FORMAT:
            raise InvalidRequestError(f"A newer cellkeep wrote {target.label}. Upgrade this one.")
        return msgspec.json.decode(content, type=Page)
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError):
        return None


def _number(name: str) -> int:
    return int(Path(name).name.partition("-")[0])
