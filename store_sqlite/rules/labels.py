"""Short texts on a session, by which it can be listed."""

from typing import Annotated

import attrs
from msgspec import Meta

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import TooLargeError
from cellkeep.store_sqlite.values.events import LabelsChanged

_MOST = 32
LabelName = Annotated[str, Meta(min_length=1, max_length=64)]
LabelValue = Annotated[str, Meta(max_length=512)]


@attrs.frozen
class Labelled:
    """All of the session's labels."""

    labels: dict[str, str]


def set_labels(tx: Transaction, labels: dict[LabelName, LabelValue | None]) -> Labelled:
    """Set these labels, such as `{"owner": "ada"}`, and keep the others. `None` removes one.

    A rewind leaves labels as they are, and a fork copies them.
    """
    before = codec.decode(tx.head.labels)
    after = {name: value for name, value in (before | labels).items() if value is not None}
    if len(after) > _MOST:
        raise TooLargeError(f"A session can have {_MOST} labels. Remove some with None.")
    if after != before:
        tx.head.labels = codec.encode(after).decode()
        tx.emit(LabelsChanged(run_id=None, labels=after))
    return Labelled(after)
