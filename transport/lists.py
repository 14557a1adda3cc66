"""The routes that span sessions, as the server, its client and its OpenAPI document know them."""

from typing import NamedTuple

from cellkeep.actors.reports.failures import FailurePage
from cellkeep.actors.reports.usage import UsageReport
from cellkeep.actors.runtime.node.listing import PendingPage, SessionPage

LABELS = "label.NAME"


class ListRoute(NamedTuple):
    result: type
    parameters: tuple[str, ...]
    summary: str


# Each is at /v1/NAME.
LISTS = {
    "sessions": ListRoute(
        SessionPage,
        ("search", "status", "agent", "after", "limit", LABELS),
        "A page of sessions, the newest first.",
    ),
    "pending": ListRoute(
        PendingPage,
        ("search", "agent", "after", "limit", LABELS),
        "A page of the calls that wait for an answer.",
    ),
    "failures": ListRoute(
        FailurePage,
        ("since", "cause", "search", "agent", "after", "limit", LABELS),
        "Failed turns and parked deliveries, with their causes.",
    ),
    "usage": ListRoute(UsageReport, ("by", "since"), "Tokens and their cost."),
}
