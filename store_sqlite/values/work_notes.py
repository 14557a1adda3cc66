"""What a trace needs and no event holds: a step's input, output and times, and tracebacks.

Session tokens read events, so none of this is in one.
"""

import sysconfig
import traceback
from pathlib import Path
from typing import Any, Literal

import msgspec

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import describe, first_in

_LONGEST_TEXT = 2000
_MOST_FRAMES = 12
_MOST_CAUSES = 4
_PLUMBING = {"cellkeep", "trio", "outcome", "anyio", "asyncio", "concurrent", "contextlib"}
LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Raised(msgspec.Struct, frozen=True):
    """`where` is the innermost line that is the user's own, if there is one."""

    message: str
    where: str | None = None
    traceback: str = ""


class WorkNote(msgspec.Struct, omit_defaults=True, frozen=True):
    """`name` is a step's name, a tool call's id, or a run's id.

    An `attempt` is a failure of a step that will be tried again, and `arguments` names those that
    middleware changed. `within` is the path of the step around a step, and `seq` the newest
    event when it began. One that is at work has no `ended_at`. A `signal` is noted when it is
    read, with the time at which it came.
    """

    kind: Literal["step", "attempt", "tool", "arguments", "run", "signal"]
    name: str
    started_at: float = 0.0
    ended_at: float | None = None
    outcome: str = "ok"
    path: str = ""
    within: str = ""
    seq: int = 0
    input: str = ""
    output: str = ""
    raised: Raised | None = None


def excerpt(*values: Any) -> str:
    """The values as JSON, cut short. One that JSON cannot hold shows only its type."""
    return cut(", ".join(map(_start_of, values)))


def _start_of(value: Any) -> str:
    try:
        if isinstance(value, str | bytes | list | tuple):
            value = value[:_LONGEST_TEXT]
        return codec.encode(value)[: 4 * _LONGEST_TEXT + 4].decode(errors="ignore")
    except Exception:
        return f"<{type(value).__name__}>"


def cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def raised_by(error: BaseException) -> Raised:
    """It follows the error's causes, and leaves out the frames of cellkeep and the event loop."""
    where, blocks, each = None, list[str](), first_in(error)
    for _ in range(_MOST_CAUSES):
        if frames := _frames_of(each):
            lines = "".join(traceback.format_list(frames[-_MOST_FRAMES:]))
            blocks.append(lines + cut(describe(each)))
            own = [frame for frame in frames if not frame.filename.startswith((*LIBRARIES, "<"))]
            if own and where is None:
                where = f"{Path(own[-1].filename).name}:{own[-1].lineno}, in {own[-1].name}"
        cause = each.__cause__ or (None if each.__suppress_context__ else each.__context__)
        if cause is None:
            break
        each = first_in(cause)
    text = "\n\nwhich came from:\n".join(blocks)
    return Raised(cut(describe(error)), where, text)


def _frames_of(error: BaseException) -> list[traceback.FrameSummary]:
    return [
        traceback.FrameSummary(
            frame.f_code.co_filename, line, frame.f_code.co_name, lookup_line=False
        )
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING
    ]
