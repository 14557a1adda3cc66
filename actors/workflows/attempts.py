"""A step's function, and trying it again after a durable pause when it fails."""

import functools
from typing import Any

from cellkeep.actors.workflows.places import Place, Step
from cellkeep.actors.workflows.position import Position
from cellkeep.actors.workflows.recorder import Recorder
from cellkeep.store_sqlite.rules import waiting
from cellkeep.store_sqlite.values.errors import describe
from cellkeep.store_sqlite.values.stored import OpenWait

_LONGEST_BACKOFF_SECONDS = 3600


async def until_one_succeeds(
    recorder: Recorder, step: Step, around: Position, retries: int, backoff: float, place: Place
) -> Any:
    tasks, port = recorder.tasks, recorder.port
    pause = recorder.journal.waits.get(place.path)
    while True:
        if pause is not None:
            await recorder.waiters.until_ready(pause)
            await tasks.commit(waiting.note_backoff_ended, place.path)
            recorder.waiters.release(place.path)
            recorder.enter(step, place.path, around)
        within, seq = "".join(around.enclosing[-1:]), port.view.head.seq
        port.work_log.begin_step(place.path, step.name, within, seq, step.arguments)
        try:
            return await tasks.call(place.path, functools.partial(step.function, *step.arguments))
        except Exception as error:
            failures = 1 + (pause.failures if pause else 0)
            if failures > retries or recorder.replay.divergence or not port.is_live:
                raise
            port.work_log.end_attempt(place.path, error)
            seconds = backoff * 2.0 ** min(failures - 1, 100)
            seconds = min(seconds, max(backoff, _LONGEST_BACKOFF_SECONDS))
            port.log.warning(
                "The step %r will be tried again in %g s. %s", step.name, seconds, describe(error)
            )
        due = port.kernel.platform.now() + seconds
        pause = OpenWait(
            path=place.path,
            kind="time",
            name=step.name,
            due=due,
            note=place.note,
            failures=failures,
        )
        await tasks.commit(waiting.begin, pause, waiting.Unstored())
