"""Keeping a target sound and small. Each function gives the keys of the objects to send again."""

import bisect
import math

from cellkeep.store_sqlite.incremental import format_1, objects
from cellkeep.store_sqlite.incremental.catalog import Round
from cellkeep.store_sqlite.incremental.history import DAY, History
from cellkeep.store_sqlite.incremental.workplace import Workplace

_SECONDS_TO_CHECK_ALL = 7 * DAY
_LEAST_CHECKED, _MOST_CHECKED, _CHECKED_AT_ONCE = 16, 10_000, 64


def tidy(history: History, newest: Round, place: Workplace, now: float, keep: float) -> set[str]:
    """Thin the rounds, remove the objects that none needs, and see that the newest has all its."""
    if not history.rounds:
        return set()  # What a first round has sent so far spares the next try.
    place.note_upkeep(now)
    history.thin(now, keep)
    stored = history.stored()
    if place.swept_for != (state := [len(stored), *(each.name for each in history.rounds)]):
        unused = stored - history.needed(newest)
        if history.is_as_listed():
            history.target.remove(unused)
            place.swept_for = [len(stored - unused), *state[1:]]
    return {key for key in newest.keys() if objects.name_of(key) not in stored}  # noqa: SIM118


def check_a_share(
    history: History, newest: Round, place: Workplace, now: float
) -> tuple[set[str], bool]:
    """Read the next few of the newest round's objects. Also say if its own file needs writing."""
    if not history.rounds:
        return set(), True
    keys, (last_key, last_time) = sorted(set(newest.keys())), place.last_check(now)
    due = math.ceil(len(keys) * (now - last_time) / _SECONDS_TO_CHECK_ALL)
    start = bisect.bisect(keys, last_key)
    share = [*keys[start:], *keys[:start]][: min(max(due, _LEAST_CHECKED), _MOST_CHECKED)]
    damaged, listed = set[str](), history.rounds[-1]
    is_file_damaged = format_1.is_its(listed) or len(listed.files) < 2
    for first in range(0, len(share) or 1, _CHECKED_AT_ONCE):
        some, files = share[first : first + _CHECKED_AT_ONCE], () if first else listed.files
        names = [*map(objects.name_of, some), *files]
        with objects.downloaded(history.target, names, history.scratch) as got:
            damaged.update(key for key in some if not got.is_intact(key))
            is_file_damaged |= any(got.unpacked(file) is None for file in files)
    # Until the damage has been mended, the next round looks at the same share.
    if share and not damaged:
        place.note_check(share[-1], now)
    return damaged, is_file_damaged
