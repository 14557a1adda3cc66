"""Tokens, with what they were spent on."""

from typing import NamedTuple

import attrs

from cellkeep.store_sqlite.values.records import Usage

HOUR, DAY = 3600, 86400
# Dollars for a million tokens of input, of output and of cached input.
Price = tuple[float, float, float]
# The hour since 1970, the JSON of `[agent, *Priced]`, the calls, and the fields of `Usage`.
UsageRow = tuple[int, str, int, int, int, int, int, int]


class Priced(NamedTuple):
    """What a model's price is looked up by. `own` is the one that a `Budget` gave it."""

    name: str
    provider: str | None = None
    url: str | None = None
    own: Price | None = None


@attrs.frozen
class Spent:
    """By one call."""

    agent: str
    model: Priced
    usage: Usage
