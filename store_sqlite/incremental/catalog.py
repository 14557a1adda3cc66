"""What each round holds.

A round's file names *pages*, which are objects that each list some of the sessions. So a round
stands by itself, and still writes only the pages that have changed. The file is stored twice, since
nothing else would show that the newest round was missing.
"""

import hashlib
import re
import secrets
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import attrs
import msgspec

from cellkeep.store_sqlite.incremental import objects
from cellkeep.store_sqlite.incremental.objects import Uploader
from cellkeep.store_sqlite.incremental.targets import Target
from cellkeep.store_sqlite.maintenance.moment import Stamp
from cellkeep.store_sqlite.values.errors import InvalidRequestError

FORMAT = 2
DIRECTORY = "rounds"
_NAME = re.compile(rf"({DIRECTORY}/[0-9]{{10}}-([0-9]+)-[0-9a-f]{{16}})\.[ab]")
_SESSIONS_IN_FEW_PAGES = 500

Hash = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
Key = Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{32}|copies/[0-9a-f]/[a-z0-9.-]+)\Z")]
IdsFile = Annotated[str, msgspec.Meta(pattern=r"^sessions/[0-9a-f]/deleted-[0-9a-f]{2}\Z")]


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One session's copy: the keys of its file, and of each artifact."""

    updated_at: float | None
    exchanges: int
    database: tuple[Key, ...]
    artifacts: tuple[tuple[Hash, tuple[Key, ...]], ...] = ()

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.updated_at, self.exchanges)

    @property
    def keys(self) -> list[str]:
        return [*self.database, *(key for _, keys in self.artifacts for key in keys)]


class Contents(msgspec.Struct):
    """A round's own file. `keep` is in seconds, and `deleted_ids` gives a size and keys."""

    format: int = FORMAT
    keep: float | None = None
    pages: list[Key] = []
    deleted_ids: dict[IdsFile, tuple[int, tuple[Key, ...]]] = {}
    problems: list[str] = []

    @property
    def keys(self) -> list[str]:
        return [*self.pages, *(key for _, keys in self.deleted_ids.values() for key in keys)]


class _AnyFormat(msgspec.Struct):
    format: int


@attrs.frozen
class Listed:
    """A round as a listing shows it. Its name is partly random, so no two writers share one."""

    name: str
    taken_at: float
    files: tuple[str, ...]

    @classmethod
    def after(cls, earlier: Sequence["Listed"], taken_at: float) -> "Listed":
        number = int(Path(earlier[-1].name).name[:10]) + 1 if earlier else 1
        name = f"{DIRECTORY}/{number:010}-{int(taken_at * 1000)}-{secrets.token_hex(8)}"
        return cls(name, int(taken_at * 1000) / 1000, (f"{name}.a", f"{name}.b"))


@attrs.define
class Round:
    """`is_whole` unless its own file or one of its pages is missing or damaged."""

    contents: Contents = attrs.Factory(Contents)
    sessions: dict[str, Entry] = attrs.Factory(dict)
    is_whole: bool = True

    def keys(self) -> Iterator[str]:
        yield from self.contents.keys
        yield from (key for entry in self.sessions.values() for key in entry.keys)


def list_rounds(target: Target) -> list[Listed]:
    """Oldest first."""
    found: dict[tuple[str, int], list[str]] = {}
    for name in filter(None, map(_NAME.fullmatch, sorted(target.names(DIRECTORY)))):
        found.setdefault((name[1], int(name[2])), []).append(name[0])
    return [Listed(name, time / 1000, tuple(files)) for (name, time), files in found.items()]


def read_contents(target: Target, rounds: Iterable[Listed], scratch: Path) -> list[list[Contents]]:
    """For each round, those of its two files that can be read."""
    with objects.downloaded(
        target, (file for each in rounds for file in each.files), scratch
    ) as got:
        return [
            [found for file in each.files if (found := _decode(target, got.unpacked(file)))]
            for each in rounds
        ]


def read_pages(
    target: Target, keys: Iterable[str], scratch: Path
) -> Iterator[dict[str, Entry] | None]:
    with objects.downloaded(target, map(objects.name_of, keys), scratch) as got:
        for content in map(got.read, keys):
            yield None if content is None else msgspec.json.decode(content, type=dict[str, Entry])


def read(target: Target, listed: Listed, scratch: Path) -> Round:
    if not (readable := read_contents(target, [listed], scratch)[0]):
        return Round(is_whole=False)
    found = Round(readable[0])
    for page in read_pages(target, found.contents.pages, scratch):
        found.sessions |= page or {}
        found.is_whole &= page is not None
    return found


def add_pages(sessions: dict[str, Entry], uploader: Uploader, held: Container[str]) -> list[str]:
    digits = 1 if len(sessions) <= _SESSIONS_IN_FEW_PAGES else 2
    pages: dict[str, dict[str, Entry]] = {}
    for id, entry in sessions.items():
        pages.setdefault(hashlib.sha256(id.encode()).hexdigest()[:digits], {})[id] = entry
    encode = msgspec.json.Encoder(order="deterministic").encode
    return sorted(uploader.add(encode(page), held) for page in pages.values())


def _decode(target: Target, content: bytes | None) -> Contents | None:
    try:
        if msgspec.json.decode(content or b"", type=_AnyFormat).format > FORMAT:
            raise InvalidRequestError(f"A newer cellkeep wrote {target.label}. Upgrade this one.")
        return msgspec.json.decode(content or b"", type=Contents)
    except msgspec.DecodeError:
        return None
