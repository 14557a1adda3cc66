"""What a session can still do when its disk is full or its file is damaged.

On a full disk it can be read. In both cases it can be deleted.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.session.mailbox import Lane, Request
from cellkeep.store_sqlite.disk.session_file import SessionFile
from cellkeep.store_sqlite.rules import deletion
from cellkeep.store_sqlite.rules.delivery import outbox
from cellkeep.store_sqlite.values.errors import CellkeepError, StorageError


@attrs.frozen
class Unanswered:
    """The requests to refuse, and those to answer by removing the file and then its `children`."""

    refused: list[Request]
    deleters: list[Request] = attrs.Factory(list)
    children: Sequence[str] = ()


def of_damaged_file(requests: list[Request]) -> Unanswered:
    """No rule can run, so a deletion that has a condition must be refused like the rest."""
    refused = [request for request in requests if request.lane is not Lane.DELETE]
    return Unanswered(refused, [request for request in requests if request.lane is Lane.DELETE])


async def on_full_disk(kernel: Kernel, file: SessionFile, requests: list[Request]) -> Unanswered:
    """Try each request by itself without committing, and answer those that need no write."""
    rules = [*(request.rule for request in requests), deletion.children, outbox.owes_sends]
    stream = kernel.stream(file.view.head.id)
    try:
        *batches, children, owes_sends = await kernel.platform.in_storage_thread(
            file.try_out, rules, kernel.platform.now(), stream.sockets
        )
    except StorageError:
        return Unanswered(requests)
    head, left = file.view.head, Unanswered([], [], children.answers[0])
    stream.move_to(head.epoch, head.seq)
    for request, batch in zip(requests, batches, strict=True):
        if request.lane.deletes and owes_sends.answers[0]:
            left.refused.append(request)  # Its sends would go with the file.
        elif request.lane.deletes and batch.view.head.deleting:
            left.deleters.append(request)
        elif batch.wrote:
            left.refused.append(request)
        else:
            stream.broadcast(batch.broadcasts)
            request.give(batch.answers[0])
    return left


async def delete_orphans(kernel: Kernel, orphans: Sequence[str], deleters: list[Request]) -> None:
    """Their parent had no room to write them envelopes, so they are deleted after it."""
    answer: Any = deletion.Deleted(True)
    for child in orphans:
        try:
            await kernel.ask(child, deletion.delete, Lane.DELETE, is_urgent=True)
        except CellkeepError as error:
            answer = error
    for request in deleters:
        request.give(answer)
