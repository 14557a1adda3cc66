"""A backup of format 1, which kept no history, as the one round that it amounts to.

Its catalog is a chain of files, each of which lists what changed since the one that it follows.
"""

import contextlib
import re
from pathlib import Path

import msgspec

from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental import objects
from cellkeep.store_sqlite.incremental.catalog import Contents, Entry, Hash, Listed, Round
from cellkeep.store_sqlite.incremental.targets import Target

DIRECTORY = "copies"
_NAME = re.compile(r"catalog/[0-9]{10}-[0-9a-f]{16}\.json\.gz")


class _Page(msgspec.Struct):
    follows: str | None
    taken_at: float
    sessions: dict[str, tuple[float | None, Hash, tuple[Hash, ...]] | None]
    problems: list[str]


def is_its(listed: Listed) -> bool:
    return bool(_NAME.fullmatch(listed.name))


def list_rounds(target: Target, scratch: Path) -> list[Listed]:
    if not (names := sorted(filter(_NAME.fullmatch, target.names("catalog")))):
        return []
    newest = _pages(target, names[-1:], scratch).get(names[-1])
    return [Listed(names[-1], newest.taken_at if newest else 0, tuple(names))]


def read(target: Target, listed: Listed, scratch: Path) -> Round:
    """Past a file that is damaged, it takes what the others say."""
    pages, chain = _pages(target, listed.files, scratch), list[_Page]()
    wanted: str | None = listed.name
    while wanted in pages:
        chain.insert(0, pages.pop(wanted))
        wanted = chain[0].follows
    found = Round(Contents(problems=chain[-1].problems if chain else []), is_whole=wanted is None)
    for page in chain if found.is_whole else [*pages.values(), *chain]:
        for id, copy in page.sessions.items():
            if copy is None:
                found.sessions.pop(id, None)
            else:
                found.sessions[id] = _entry(id, *copy)
    return found


def _entry(id: str, updated_at: float | None, database: str, artifacts: tuple[str, ...]) -> Entry:
    path = Folder(Path()).session_path(id)
    start = f"{DIRECTORY}/{path.parent.name}/{path.stem}"
    each = tuple((hash, (f"{start}.{hash}",)) for hash in artifacts)
    return Entry(updated_at, 0, (f"{start}.{database}.sqlite.gz",), each)


def _pages(target: Target, names: tuple[str, ...] | list[str], scratch: Path) -> dict[str, _Page]:
    pages = {}
    with objects.downloaded(target, names, scratch) as got:
        for name in names:
            with contextlib.suppress(msgspec.DecodeError):
                pages[name] = msgspec.json.decode(got.unpacked(name) or b"", type=_Page)
    return pages
