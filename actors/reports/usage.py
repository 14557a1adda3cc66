"""Tokens and their cost, over all sessions."""

import collections
import datetime
import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import attrs

from cellkeep.actors.prices import cost_at, price_of
from cellkeep.actors.runtime.node.listing import Query
from cellkeep.store_sqlite.disk.usage_sums import UsageSums
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Usage
from cellkeep.store_sqlite.values.spent import DAY, HOUR, Price, Priced

# The calls, the fields of `Usage`, the dollars, and the tokens that have no price.
_NOTHING = (0, 0, 0, 0, 0, 0, 0.0, 0)


@attrs.frozen(kw_only=True)
class UsageGroup:
    """What one agent, model, day, hour or value of a label has spent.

    key: `None` for the total, and for sessions without the label or calls of an unknown model.
    cost: in dollars, for all but the `unpriced_tokens`, whose model has no known price.
    """

    key: str | None
    calls: int
    usage: Usage
    cost: float
    unpriced_tokens: int


@attrs.frozen
class UsageReport:
    """Days and hours are in UTC, and in their order. Other groups have the costliest first."""

    by: str
    groups: tuple[UsageGroup, ...]
    total: UsageGroup


def report(sums: UsageSums, query: Query) -> UsageReport:
    by_model: dict[tuple[str, int], Sequence[float]] = collections.defaultdict(lambda: (0,) * 6)
    for _, hour, what, *counts in sums.rows:
        place = what, hour * HOUR // DAY
        by_model[place] = _plus(by_model[place], counts)
    prices = {place: _price(*place, *map(int, counts[:2])) for place, counts in by_model.items()}
    key_of = _key_for(query, sums)
    groups: dict[str | None, Sequence[float]] = collections.defaultdict(lambda: _NOTHING)
    for session_id, hour, what, *counts in sums.rows:
        key = key_of(session_id, hour, what)
        cost = _cost(prices[what, hour * HOUR // DAY], *counts[1:4])
        groups[key] = _plus(groups[key], (*counts, *cost))
    found = sorted((_group(*each) for each in groups.items()), key=lambda each: each.key or "")
    if query.by not in ("day", "hour"):
        found.sort(key=lambda g: (-g.cost, -g.usage.input_tokens - g.usage.output_tokens))
    total = _group(None, functools.reduce(_plus, groups.values(), _NOTHING))
    return UsageReport(query.by, tuple(found), total)


def _plus(one: Iterable[float], other: Iterable[float]) -> Sequence[float]:
    return list(map(operator.add, one, other))


@functools.lru_cache(maxsize=1024)
def _read(what: str) -> tuple[str, Priced]:
    agent, name, *rest = codec.decode(what)
    provider, url, own = rest or (None, None, None)
    return agent, Priced(name or "", provider, url, own and tuple(own))


def _price(what: str, day: int, calls: int, input_tokens: int) -> Price | None:
    """Some models cost more for long requests. They are priced by the day's average one."""
    return price_of(_read(what)[1], input_tokens // max(1, calls), (day + 0.5) * DAY)


def _cost(price: Price | None, input: int, output: int, cached: int) -> tuple[float, int]:
    if price is None:
        return 0.0, input + output
    return cost_at(price, input, output, cached), 0


def _key_for(query: Query, sums: UsageSums) -> Callable[[str, int, str], str | None]:
    if query.by == "agent":
        return lambda id, hour, what: _read(what)[0]
    if query.by == "model":
        return lambda id, hour, what: _read(what)[1].name or None
    if query.label is not None:
        return lambda id, hour, what: _label_of(id, sums)
    form = "%Y-%m-%d" if query.by == "day" else "%Y-%m-%dT%H:00Z"
    return lambda id, hour, what: _written(hour, form)


@functools.lru_cache(maxsize=1024)
def _written(hour: int, form: str) -> str:
    return f"{datetime.datetime.fromtimestamp(hour * HOUR, datetime.UTC):{form}}"


def _label_of(session_id: str | None, sums: UsageSums) -> str | None:
    """A sub-agent's session that lacks the label has its parent's."""
    value = None
    while value is None and session_id in sums.owners:
        value, session_id = sums.owners[session_id]
    return value


def _group(key: str | None, sums: Sequence[float]) -> UsageGroup:
    calls, *tokens, cost, unpriced = sums
    return UsageGroup(
        key=key,
        calls=int(calls),
        usage=Usage(*map(int, tokens)),
        cost=round(cost, 9),
        unpriced_tokens=int(unpriced),
    )
