"""An actor's life, as a table.

An actor starts UNOPENED. The first request makes it read its file. If the file shows a run that
was cut off, the actor commits the run that carries the turn on, and only then is READY. From there
it goes to COMMITTING and back, once for each batch of requests.

If anything fails, the actor cannot know what reached the disk. So it is RESETTING while it forgets
what is in memory, and then UNOPENED, exactly as after a crash.

Going to sleep is not a state. It closes the mailbox, and the actor serves what is left in there
before it is CLOSED. Any later request goes to a new actor.
"""

import enum


class State(enum.IntEnum):
    UNOPENED = enum.auto()
    RECOVERING = enum.auto()
    READY = enum.auto()
    COMMITTING = enum.auto()
    RESETTING = enum.auto()
    CLOSED = enum.auto()


class Happening(enum.IntEnum):
    FILE_OPENED = enum.auto()
    BATCH_BEGAN = enum.auto()
    BATCH_ENDED = enum.auto()
    FILE_REMOVED = enum.auto()
    FAILED = enum.auto()
    RESET = enum.auto()
    ENDED = enum.auto()


TRANSITIONS = {
    State.UNOPENED: {
        Happening.BATCH_BEGAN: State.RECOVERING,
        Happening.FILE_OPENED: State.READY,
        # A file that is damaged, or on a full disk, can still be deleted.
        Happening.FILE_REMOVED: State.UNOPENED,
        Happening.FAILED: State.RESETTING,
        Happening.ENDED: State.CLOSED,
    },
    State.RECOVERING: {
        Happening.BATCH_ENDED: State.UNOPENED,
        Happening.FAILED: State.RESETTING,
        Happening.ENDED: State.CLOSED,
    },
    State.READY: {
        Happening.BATCH_BEGAN: State.COMMITTING,
        Happening.FILE_REMOVED: State.UNOPENED,
        Happening.FAILED: State.RESETTING,
        Happening.ENDED: State.CLOSED,
    },
    State.COMMITTING: {
        Happening.BATCH_ENDED: State.READY,
        Happening.FAILED: State.RESETTING,
        Happening.ENDED: State.CLOSED,
    },
    State.RESETTING: {
        Happening.RESET: State.UNOPENED,
        Happening.ENDED: State.CLOSED,
    },
}

# The actor has read its file, and has recovered its run.
OPEN = (State.READY, State.COMMITTING)
# The actor cannot yet say which run has the session, so no effect may start.
UNCERTAIN = (State.RECOVERING, State.COMMITTING, State.RESETTING)
