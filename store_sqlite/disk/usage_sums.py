"""The usage of many sessions, summed as far as a report allows."""

from collections.abc import Iterable
from typing import Any

import attrs

from cellkeep.store_sqlite.disk.index_entries import Summary

SUMS = "sum(calls), sum(input), sum(output), sum(cached), sum(reasoning), sum(estimated)"


@attrs.frozen
class Grain:
    """From the hour `first`, in spans of so many `hours`. With a `label`, for each session."""

    first: int
    hours: int
    label: str | None


@attrs.define
class UsageSums:
    """Each row is a session's id, or "" for many, and then as a `UsageRow`.

    owners: for each session that has the label or a parent, the label's value and that parent.
    """

    rows: list[Any] = attrs.Factory(list)
    owners: dict[str, tuple[str | None, str | None]] = attrs.Factory(dict)

    def add(self, summaries: Iterable[Summary], grain: Grain) -> "UsageSums":
        for each in summaries:
            entry = each.entry
            self.rows += [(entry.id, *row) for row in each.usage if row[0] >= grain.first]
            self.owners[entry.id] = entry.labels.get(grain.label or ""), entry.parent
        return self
