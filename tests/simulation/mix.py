"""What one seed tries: its features, and its settings."""

import datetime

from cellkeep import Limits

FEATURES = (
    "alarms",
    "approvals",
    "attachments",
    "backups",
    "boards",
    "cells",
    "clock changes",
    "crashes",
    "custom runs",
    "deploys",
    "families",
    "forks",
    "full disk",
    "handoffs",
    "labels",
    "middleware",
    "queued input",
    "refusals",
    "retention",
    "rewinds",
    "shared budgets",
    "steering",
    "waits",
)
ZONE = "America/New_York"
# Just before 01:30 on the night that its clocks go back, both times; and before each change.
_NEAR_CLOCK_CHANGES = [
    "2030-11-03T01:29:30-04:00",
    "2030-11-03T01:29:30-05:00",
    "2030-11-03T01:59:30-04:00",
    "2030-03-10T01:59:30-05:00",
]


def topology_of(seed, without=()):
    topology = {3: "workers", 4: "cluster"}.get(seed % 5, "alone")
    return "alone" if topology in without else topology


def draw_features(dice, without=()):
    share = dice.choice([0.3, 0.6, 0.9])
    return {name for name in FEATURES if dice.random() < share} - set(without)


def draw_limits(dice, features):
    chosen = {"idle_seconds": dice.choice([0, 1, 30]), "awake_sessions": dice.choice([5, 50])}
    if "attachments" in features:
        chosen["inline_result_bytes"] = 1000
    if "cells" in features:
        chosen["request_id_seconds"] = 86400  # Longer than all the clock's jumps together.
    if "retention" in features:
        chosen["keep_messages"], chosen["keep_events"] = dice.choice(
            [(2, None), (4, None), (None, 8), (None, 30), (4, 20)]
        )
        chosen["keep_days"] = dice.choice([None, 1])
    return Limits(**chosen)


def draw_start(dice, features):
    near = dice.choice(_NEAR_CLOCK_CHANGES) if "clock changes" in features else "2030-01-01T00:00Z"
    return datetime.datetime.fromisoformat(near).timestamp()
