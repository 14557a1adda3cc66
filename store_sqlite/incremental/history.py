"""A target's rounds: which one stands for a time, which are kept, and what only the rest need."""

import math
import re
import time
from collections.abc import Iterator
from pathlib import Path

from cellkeep.store_sqlite.incremental import catalog, format_1, objects
from cellkeep.store_sqlite.incremental.catalog import Listed, Round
from cellkeep.store_sqlite.incremental.targets import Target

HOUR, DAY = 3600, 86400
DEFAULT_KEEP = 7 * DAY
# Up to each age, the rounds are kept that stood at each multiple of its step. A step divides the
# next, so a round that is wanted later has not been dropped earlier.
_STEPS = {DAY: HOUR, 7 * DAY: 6 * HOUR, math.inf: DAY}
_OURS = re.compile(r"\w+/[0-9a-f]/([a-z0-9-]+-)?[0-9a-f]{32}(\.[^/]*)?")


class History:
    """`rounds` are as the target listed them, oldest first."""

    def __init__(self, target: Target, scratch: Path) -> None:
        self.target, self.scratch = target, scratch
        self.rounds = format_1.list_rounds(target, scratch) + catalog.list_rounds(target)

    def read(self, listed: Listed) -> Round:
        reader = format_1.read if format_1.is_its(listed) else catalog.read
        return reader(self.target, listed, self.scratch)

    def at(self, moment: float) -> Listed | None:
        return next((each for each in reversed(self.rounds) if each.taken_at <= moment), None)

    def is_as_listed(self, *added: Listed) -> bool:
        """Whether nobody else has added or removed a round."""
        own = [each.name for each in (*self.rounds, *added) if not format_1.is_its(each)]
        return [each.name for each in catalog.list_rounds(self.target)] == own

    def thin(self, now: float, keep: float) -> None:
        kept = {self.at(moment) for moment in self._moments_to_keep(now, keep)}
        recent = now - min(HOUR, keep)
        kept |= {self.at(recent), *self.rounds[-1:]}
        old = [each for each in self.rounds if each not in kept and each.taken_at < recent]
        # The newest file of a format 1 catalog goes last, or the one before would stand for it.
        for files in (slice(-1), slice(-1, None)):
            self.target.remove([file for each in old for file in each.files[files]])
        self.rounds = [each for each in self.rounds if each not in old]

    def _moments_to_keep(self, now: float, keep: float) -> Iterator[float]:
        first = min((each.taken_at for each in self.rounds), default=now)
        for age, step in _STEPS.items():
            start = max(first, now - min(age, keep))
            yield from range(math.ceil(start / step) * step, int(now) + 1, step)

    def stored(self) -> set[str]:
        """The names of our objects. Any other file there is left alone."""
        names = [*self.target.names(objects.DIRECTORY), *self.target.names(format_1.DIRECTORY)]
        return set(filter(_OURS.fullmatch, names))

    def needed(self, newest: Round) -> set[str]:
        """The names of the objects that any round can reach."""
        keys, earlier = set(newest.keys()), self.rounds[:-1]
        if earlier and format_1.is_its(earlier[0]):
            keys.update(self.read(earlier.pop(0)).keys())
        pages: set[str] = set()
        for readable in catalog.read_contents(self.target, earlier, self.scratch):
            pages.update(page for each in readable for page in each.pages if page not in keys)
            keys.update(key for each in readable for key in each.keys)
        for page in catalog.read_pages(self.target, sorted(pages), self.scratch):
            keys.update(key for entry in (page or {}).values() for key in entry.keys)
        return set(map(objects.name_of, keys))


def in_utc(moment: float) -> str:
    """Rounded up, so that it names its own round when it is given to `--at`."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(math.ceil(moment)))
