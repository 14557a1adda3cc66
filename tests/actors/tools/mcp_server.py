"""A real MCP server: on stdio, or on the port that is given."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import CallToolResult

server = MCPServer("test")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def pid() -> int:
    """Say which process this is."""
    return os.getpid()


@server.tool()
def die() -> None:
    """Exit in the middle of the call."""
    os._exit(1)


@server.tool()
def report() -> CallToolResult:
    """Text, a link, an embedded resource and structured content."""
    content = [
        {"type": "text", "text": "See these."},
        {"type": "resource_link", "uri": "file:///q3.csv", "name": "Third quarter"},
        {"type": "resource", "resource": {"uri": "file:///note.txt", "text": "A note."}},
    ]
    return CallToolResult(content=content, structured_content={"total": 7})


@server.tool()
def rows() -> list[int]:
    """A list, which the server sends both as text and as structured content."""
    return [1, 2]


@server.tool()
async def dump(ctx: Context) -> str:
    """A large result. Reporting progress first makes the server answer with a stream."""
    await ctx.report_progress(1)
    return "x" * 2**21


@server.tool()
def whoami(ctx: Context) -> str:
    """The request's credential, and the connection that it came on."""
    headers = ctx.request_context.request.headers
    return f"{headers['authorization']} {ctx.request_context.request.client.port}"


if __name__ == "__main__":
    server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
