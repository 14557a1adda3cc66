"""The tool that a model gets when its history holds a result too large to show."""

import codecs
from typing import Any

from cellkeep.actors.api.board import Board
from cellkeep.actors.api.performing import perform
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.context import ToolContext
from cellkeep.actors.tools.tool import tool
from cellkeep.store_sqlite.board.artifacts import READ_TOOL
from cellkeep.store_sqlite.transaction import ANYONE
from cellkeep.store_sqlite.values import codec

_LONGEST_RANGE = 32_000


@tool(name=READ_TOOL, on_crash="rerun")
async def read_artifact(
    ctx: ToolContext, artifact_id: str, offset: int = 0, length: int = 4000
) -> dict[str, Any]:
    """Read a range of bytes, as text, from a result that was too large to show."""
    return await read_range(ctx.board(), artifact_id, offset, length)


async def read_range(board: Board, artifact_id: str, offset: int, length: int) -> dict[str, Any]:
    length = max(4, min(length, _LONGEST_RANGE))
    read = await board.read_artifact(artifact_id, offset=offset, length=length)
    # A character that the range cuts in two is left for the next read.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(read.data, final=offset + length >= read.size)
    end = offset + len(read.data) - len(decoder.getstate()[0])
    return {"text": text, "size": read.size, "next_offset": end if end < read.size else None}


async def whole_result(port: Port, artifact: dict[str, Any]) -> Any:
    """A model is shown the start of a large result, but a user's code needs all of it."""
    asked = {"artifact_id": artifact["id"]}
    found = await perform(port.kernel, ANYONE, port.session_id, "read_artifact", asked)
    if artifact["media_type"].startswith("text/"):
        return found.data.decode(errors="ignore")
    return codec.decode(found.data)
