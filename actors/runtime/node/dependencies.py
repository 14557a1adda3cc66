"""The parts of the kernel that every actor works with."""

from collections.abc import Callable, Mapping

import attrs

from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.node.hook_calls import HookCalls
from cellkeep.actors.runtime.node.kernel_tasks import Tasks
from cellkeep.actors.runtime.node.scheduler import Scheduler
from cellkeep.actors.runtime.observer import Observer
from cellkeep.actors.runtime.session.port import Driver
from cellkeep.store_sqlite.disk.session_file import SessionFile


@attrs.frozen(kw_only=True)
class Dependencies:
    kernel: Kernel
    drivers: Mapping[str, Driver]
    tasks: Tasks
    hooks: HookCalls
    scheduler: Scheduler
    observer: Observer
    # Gives a session's file, not yet opened.
    file_of: Callable[[str], SessionFile]
    # A passive host does what it is asked, and nothing of its own accord. Maintenance uses one.
    is_passive: bool
