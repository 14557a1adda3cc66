"""The records that operations and contexts return, beside those in `cellkeep` itself."""

from cellkeep.actors.api.artifact_bytes import ArtifactBytes
from cellkeep.actors.api.board import Updated
from cellkeep.actors.cells.method import Method
from cellkeep.actors.reports.failures import FailureGroup, FailurePage
from cellkeep.actors.reports.usage import UsageGroup, UsageReport
from cellkeep.actors.tools.context import OptionalAwait
from cellkeep.actors.tools.file_results import File
from cellkeep.store_sqlite.board.artifacts import ArtifactRemoved, Artifacts
from cellkeep.store_sqlite.board.claims import AddedWork, Claimed, WorkList
from cellkeep.store_sqlite.board.documents import Documents, Escalated
from cellkeep.store_sqlite.board.facts import AddedFact, Contradiction, FactLog, FactView
from cellkeep.store_sqlite.cells.invocations import Invoked
from cellkeep.store_sqlite.disk.index_entries import IndexEntry
from cellkeep.store_sqlite.rules.deletion import Deleted
from cellkeep.store_sqlite.rules.delivery.redelivery import Deliveries
from cellkeep.store_sqlite.rules.delivery.undelivered import Delivery
from cellkeep.store_sqlite.rules.given_up import FailureInfo
from cellkeep.store_sqlite.rules.labels import Labelled
from cellkeep.store_sqlite.rules.reads import (
    Checkpoints,
    EventPage,
    FoundMessage,
    Messages,
    Runs,
    TurnState,
)
from cellkeep.store_sqlite.rules.runs.entries import Abandoned
from cellkeep.store_sqlite.rules.runs.failed_turns import FailedTurns
from cellkeep.store_sqlite.rules.runs.interrupts import Stopped
from cellkeep.store_sqlite.rules.runs.run_start import Started
from cellkeep.store_sqlite.rules.state import Saved, StatusSet
from cellkeep.store_sqlite.rules.transcript.answers import Submitted
from cellkeep.store_sqlite.rules.transcript.forks import Forked
from cellkeep.store_sqlite.rules.transcript.model_calls import ModelCallPage
from cellkeep.store_sqlite.rules.waits.alarms import AlarmCancelled, AlarmSet
from cellkeep.store_sqlite.rules.waits.signals import Signalled
from cellkeep.store_sqlite.sandbox import Row
from cellkeep.store_sqlite.values.board_records import Artifact, Conflict, Document, Fact, WorkItem
from cellkeep.store_sqlite.values.records import Alarm, Checkpoint, Failure, LeftOut

__all__ = [
    "Abandoned",
    "AddedFact",
    "AddedWork",
    "Alarm",
    "AlarmCancelled",
    "AlarmSet",
    "Artifact",
    "ArtifactBytes",
    "ArtifactRemoved",
    "Artifacts",
    "Checkpoint",
    "Checkpoints",
    "Claimed",
    "Conflict",
    "Contradiction",
    "Deleted",
    "Deliveries",
    "Delivery",
    "Document",
    "Documents",
    "Escalated",
    "EventPage",
    "Fact",
    "FactLog",
    "FactView",
    "FailedTurns",
    "Failure",
    "FailureGroup",
    "FailureInfo",
    "FailurePage",
    "File",
    "Forked",
    "FoundMessage",
    "IndexEntry",
    "Invoked",
    "Labelled",
    "LeftOut",
    "Messages",
    "Method",
    "ModelCallPage",
    "OptionalAwait",
    "Row",
    "Runs",
    "Saved",
    "Signalled",
    "Started",
    "StatusSet",
    "Stopped",
    "Submitted",
    "TurnState",
    "Updated",
    "UsageGroup",
    "UsageReport",
    "WorkItem",
    "WorkList",
]
