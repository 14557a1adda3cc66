"""What has failed in all sessions, grouped by cause."""

import attrs

from cellkeep.actors.runtime.node import listing
from cellkeep.actors.runtime.node.listing import Query
from cellkeep.store_sqlite.rules.given_up import FailureInfo


@attrs.frozen(kw_only=True)
class FailureGroup:
    """The failures that have one cause. `message` is the newest one's."""

    cause: str
    count: int
    first_at: float
    last_at: float
    message: str


@attrs.frozen
class FailurePage:
    """`causes` sums up all pages, the commonest first. `failures` has the oldest first.

    Pass `next` as `after` for the following page.
    """

    causes: tuple[FailureGroup, ...]
    failures: tuple[FailureInfo, ...]
    next: str | None


def page(found: list[FailureInfo], query: Query) -> FailurePage:
    found = [f for f in found if query.cause in (None, f.cause, f.cause.partition(":")[0])]
    found.sort(key=_place_of)
    by_cause: dict[str, list[FailureInfo]] = {}
    for failure in found:
        by_cause.setdefault(failure.cause, []).append(failure)
    causes = [
        FailureGroup(
            cause=cause,
            count=len(alike),
            first_at=alike[0].failed_at,
            last_at=alike[-1].failed_at,
            message=alike[-1].message,
        )
        for cause, alike in by_cause.items()
    ]
    causes.sort(key=lambda group: (-group.count, group.cause))
    after = listing.failure_position(query)
    rest = [each for each in found if _place_of(each) > after]
    next = "{!r}/{}".format(*_place_of(rest[query.limit - 1])) if len(rest) > query.limit else None
    return FailurePage(tuple(causes), tuple(rest[: query.limit]), next)


def _place_of(failure: FailureInfo) -> tuple[float, str]:
    return failure.failed_at, f"{failure.session_id}/{failure.kind}/{failure.id}"
