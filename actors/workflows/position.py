"""Where in a workflow a task is. Each task inherits the position of the one that made it."""

import contextvars
from typing import Any

import attrs

from cellkeep.actors.tools.context import Invocation
from cellkeep.actors.workflows.tasks import Tasks


@attrs.frozen
class Position:
    """It is `within` a step whose own task is `owner`, and just `after` another step."""

    tasks: Tasks
    invocation: Invocation
    owner: Any
    within: str = ""
    after: str = ""
    # The count of steps that had ended when this task, or the one that made it, last had a result.
    follows: int = 0
    # The task that made the step `after`. The tasks that it then starts all share this position.
    task: Any = None
    # The paths of the steps around it, outermost first.
    enclosing: tuple[str, ...] = ()
    # Whether one of those steps is tried again if it fails.
    may_retry: bool = False


position = contextvars.ContextVar[Position | None]("position", default=None)
