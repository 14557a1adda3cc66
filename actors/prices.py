"""What a model call costs, in dollars."""

import contextlib
import datetime
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from cellkeep.store_sqlite.values.errors import InvalidRequestError, RunFailedError
from cellkeep.store_sqlite.values.records import Usage
from cellkeep.store_sqlite.values.spent import Price, Priced

# By a model's name.
Prices = dict[str, Price]


def checked_prices(given: Mapping[str, Sequence[float]] | None) -> Prices | None:
    if given is None:
        return None
    example = 'as in prices={"gpt-4o": (2.5, 10)}, in dollars for a million tokens'
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"Give the prices by the model's name, {example}.")
    for name, row in given.items():
        is_a_row = isinstance(name, str) and isinstance(row, tuple | list) and len(row) in (2, 3)
        if not (is_a_row and all(isinstance(n, int | float) and 0 <= n < math.inf for n in row)):
            raise InvalidRequestError(
                f"Give the prices of input and output for {name!r}, {example}."
            )
    return {name: (row[0], row[1], (*row[2:], row[0])[0]) for name, row in given.items()}


def cost_at(price: Price, input: int, output: int, cached: int) -> float:
    cached = min(cached, input)
    return ((input - cached) * price[0] + output * price[1] + cached * price[2]) / 1e6


def cost_of(model: Priced, usage: Usage, own: Prices, now: float) -> float:
    """By the user's `own` table, or else by that of genai-prices."""
    cached = min(usage.cached_tokens, usage.input_tokens)
    if (row := own.get(model.name)) is not None:
        return cost_at(row, usage.input_tokens, usage.output_tokens, cached)
    if (cost := _listed_cost(model, usage.input_tokens, usage.output_tokens, cached, now)) is None:
        raise RunFailedError(
            f"The model {model.name!r} has no known price, so a budget in dollars cannot allow it."
            " Give its price in the Budget's prices.",
            cause="unknown_price",
        )
    return cost


@functools.lru_cache(maxsize=4096)
def price_of(model: Priced, input_tokens: int, now: float) -> Price | None:
    """For a request of that length."""
    size = max(1, input_tokens)
    if model.own is not None or (base := _listed_cost(model, size, 0, 0, now)) is None:
        return model.own
    with_output = _listed_cost(model, size, 1000, 0, now) or 0
    all_cached = _listed_cost(model, size, 0, size, now) or 0
    return base / size * 1e6, (with_output - base) * 1e3, all_cached / size * 1e6


def _listed_cost(model: Priced, input: int, output: int, cached: int, now: float) -> float | None:
    with contextlib.suppress(ImportError):
        import genai_prices

        counts = genai_prices.Usage(
            input_tokens=input, output_tokens=output, cache_read_tokens=cached
        )
        at = datetime.datetime.fromtimestamp(now, datetime.UTC)
        places: list[dict[str, Any]] = [{"provider_api_url": model.url}] * bool(model.url)
        for place in (*places, {"provider_id": model.provider}, {}):
            with contextlib.suppress(LookupError):
                found = genai_prices.calc_price(
                    counts, model.name, genai_request_timestamp=at, **place
                )
                return float(found.total_price)
    return None
