"""The catalog: which copies make up a backup.

It is a series of numbered files. A *full* one lists every session, and each later one lists only
what changed. So a round writes in proportion to its changes.
"""

import gzip
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import attrs
import msgspec

from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.targets import Target
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

FORMAT = 1
COPY_NAME = re.compile(r"(copies/[0-9a-f]/[a-z0-9-]+-[0-9a-f]{32})\.[^/]*")
_PAGE_NAME = re.compile(r"catalog/([0-9]{10})\.json\.gz")
_PAGES_BETWEEN_FULL_ONES = 100

Hash = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One session's copy. Without `updated_at` it lacks an artifact, and is made again."""

    updated_at: float | None
    database: Hash
    artifacts: tuple[Hash, ...]


class Page(msgspec.Struct, frozen=True):
    """One file of the catalog. `None` stands for a session that was deleted."""

    format: int
    writer: str
    taken_at: float
    is_full: bool
    sessions: dict[str, Entry | None]
    problems: list[str]


class _AnyPage(msgspec.Struct):
    format: int


def prefix_of(session_id: str) -> str:
    """How the names of all a session's copies begin."""
    path = Folder(Path()).session_path(session_id)
    return f"copies/{path.parent.name}/{path.stem}"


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
    """What the pages add up to. `writer` is the id of the data folder that wrote the newest."""

    # All the pages at the target, oldest first, and those of them that are in force.
    listed: list[str] = attrs.Factory(list)
    in_force: list[str] = attrs.Factory(list)
    sessions: dict[str, Entry] = attrs.Factory(dict)
    writer: str | None = None
    taken_at: float = 0
    problems: list[str] = attrs.Factory(list)

    @property
    def unreadable(self) -> list[str]:
        """Pages after the newest one in force. Some storage keeps half of a cut-off upload."""
        return [name for name in self.listed if name > self.in_force[-1]]

    @property
    def next_name(self) -> str:
        return f"catalog/{(_number(self.listed[-1]) if self.listed else 0) + 1:010}.json.gz"

    @property
    def needs_a_full_page(self) -> bool:
        return bool(self.unreadable) or not 0 < len(self.in_force) < _PAGES_BETWEEN_FULL_ONES

    def add(self, name: str, page: Page) -> None:
        if page.is_full:
            self.in_force, self.sessions = [], {}
        self.in_force.append(name)
        self.writer, self.taken_at, self.problems = page.writer, page.taken_at, page.problems
        for session_id, entry in page.sessions.items():
            if entry is None:
                self.sessions.pop(session_id, None)
            else:
                self.sessions[session_id] = entry


def encode(page: Page) -> bytes:
    return gzip.compress(msgspec.json.encode(page), compresslevel=6, mtime=0)


def list_pages(target: Target) -> list[str]:
    return sorted(filter(_PAGE_NAME.fullmatch, target.names("catalog")))


def read(target: Target, listed: list[str], scratch: Path) -> Catalog:
    try:
        target.download(listed, scratch)
        # A round elsewhere may have just replaced them by a full page.
        is_whole = all((scratch / name).exists() for name in listed)
        if not is_whole and (now_listed := list_pages(target)) != listed:
            return read(target, now_listed, scratch)
        catalog = Catalog(listed)
        for name, page in reversed(_pages_in_force(target, listed, scratch)):
            catalog.add(name, page)
        return catalog
    finally:
        shutil.rmtree(scratch / "catalog", ignore_errors=True)


def _pages_in_force(target: Target, listed: list[str], folder: Path) -> list[tuple[str, Page]]:
    """From the newest that can be read, back to a full one."""
    pages: list[tuple[str, Page]] = []
    for name in reversed(listed):
        page = _decode(target, folder / name)
        if pages and (page is None or _number(name) != _number(pages[-1][0]) - 1):
            break
        if page is not None:
            pages.append((name, page))
            if page.is_full:
                return pages
    if listed:
        raise StorageError(
            f"The catalog of the backup at {target.label} is damaged: a file of it is missing or"
            " cannot be read. Back up to a new address.",
            cause="damaged",
        )
    return []


def _decode(target: Target, path: Path) -> Page | None:
    try:
        content = gzip.decompress(path.read_bytes())
        if msgspec.json.decode(content, type=_AnyPage).format > FORMAT:
            raise InvalidRequestError(f"A newer cellkeep wrote {target.label}. Upgrade this one.")
        return msgspec.json.decode(content, type=Page)
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError):
        return None


def _number(name: str) -> int:
    return int(Path(name).name.partition(".")[0])
