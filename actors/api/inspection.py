"""The inspector's reads that depend on who asks."""

from typing import Any

from cellkeep.actors.api.caller_request import Call


async def methods(call: Call) -> dict[str, Any]:
    """The methods that this caller may invoke, with the schemas of their arguments."""
    caller = call.caller
    return {
        "methods": [
            {"name": code.name, "cell": code.cell, "about": code.about, "schema": code.schema}
            for cell in call.kernel.cells.values()
            for code in cell.methods.values()
            if not caller.has_session_token or (code.is_public and code.cell == caller.cell)
        ]
    }
