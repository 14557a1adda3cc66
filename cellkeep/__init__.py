"""Durable Objects for AI agents, in one Python process.

The public modules are this one, `cellkeep.aio`, `cellkeep.events`, `cellkeep.frameworks`,
`cellkeep.locks`, `cellkeep.results` and `cellkeep.testing`.
"""

from cellkeep._plain import connect_blocking, open_runtime_blocking
from cellkeep.actors.agents.agent import Agent, Hooks
from cellkeep.actors.api.board import Board
from cellkeep.actors.api.handles import EventStream, Session, Turn
from cellkeep.actors.bridges.blocking import (
    BlockingBoard,
    BlockingSession,
    BlockingSessions,
    BlockingTurn,
)
from cellkeep.actors.cells.cell import Cell
from cellkeep.actors.cells.context import CellContext
from cellkeep.actors.middleware.budget import Budget
from cellkeep.actors.middleware.context import InputContext, MiddlewareContext
from cellkeep.actors.middleware.summarize import Summarize
from cellkeep.actors.models.fallback import Fallback
from cellkeep.actors.models.model import Model, ModelRequest, Reply, ToolSpec
from cellkeep.actors.models.providers.anthropic import AnthropicModel
from cellkeep.actors.models.providers.openai import OpenAIModel
from cellkeep.actors.observers.telemetry import Telemetry
from cellkeep.actors.opening import Runtime, open_runtime
from cellkeep.actors.runtime.node.listing import PendingPage, SessionInfo, SessionPage
from cellkeep.actors.tools.board_tools import board_tools
from cellkeep.actors.tools.context import ToolContext
from cellkeep.actors.tools.file_results import ToolResult
from cellkeep.actors.tools.mcp import MCPServer
from cellkeep.actors.tools.tool import Tool, tool
from cellkeep.actors.workflows.context import RunContext
from cellkeep.store_sqlite.disk.index_entries import PendingInfo
from cellkeep.store_sqlite.values.cell_code import Connection
from cellkeep.store_sqlite.values.errors import (
    AgentAlreadyRunningError,
    AnswerConflictError,
    CellkeepError,
    FencingTokenMismatchError,
    ForbiddenError,
    InvalidRequestError,
    MethodError,
    ModelError,
    NotFoundError,
    OverloadedError,
    RunFailedError,
    RunStartAbandonedError,
    RunStartConflictError,
    RunStartOutcomeUnknownError,
    RunStartRejectedError,
    RunSupersededError,
    StaleStateError,
    StepCommitConflictError,
    StorageError,
    TooLargeError,
    ToolCallError,
    ToolError,
    TransportError,
    UnauthorizedError,
    classify_error,
)
from cellkeep.store_sqlite.values.events import (
    Broadcast,
    CallPending,
    ChildEvent,
    CustomEvent,
    Event,
    MessageAdded,
    Partial,
    ReasoningDelta,
    Reset,
    RunFinished,
    RunStarted,
    RunTerminated,
    SendRefused,
    TextDelta,
)
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.store_sqlite.values.model_calls import ModelAttempt, ModelCallRecord
from cellkeep.store_sqlite.values.records import (
    Message,
    Part,
    PendingCall,
    Run,
    Snapshot,
    ToolCall,
    TurnResult,
    Usage,
    Wait,
)
from cellkeep.transport.access import Access
from cellkeep.transport.client.client import Client, connect
from cellkeep.transport.server.gate import AccessRequest
from cellkeep.transport.server.serving import Server, serve
from cellkeep.transport.tokens import create_token

__all__ = [
    "Access",
    "AccessRequest",
    "Agent",
    "AgentAlreadyRunningError",
    "AnswerConflictError",
    "AnthropicModel",
    "BlockingBoard",
    "BlockingSession",
    "BlockingSessions",
    "BlockingTurn",
    "Board",
    "Broadcast",
    "Budget",
    "CallPending",
    "Cell",
    "CellContext",
    "CellkeepError",
    "ChildEvent",
    "Client",
    "Connection",
    "CustomEvent",
    "Event",
    "EventStream",
    "Fallback",
    "FencingTokenMismatchError",
    "ForbiddenError",
    "Hooks",
    "InputContext",
    "InvalidRequestError",
    "Limits",
    "MCPServer",
    "Message",
    "MessageAdded",
    "MethodError",
    "MiddlewareContext",
    "Model",
    "ModelAttempt",
    "ModelCallRecord",
    "ModelError",
    "ModelRequest",
    "NotFoundError",
    "OpenAIModel",
    "OverloadedError",
    "Part",
    "Partial",
    "PendingCall",
    "PendingInfo",
    "PendingPage",
    "ReasoningDelta",
    "Reply",
    "Reset",
    "Run",
    "RunContext",
    "RunFailedError",
    "RunFinished",
    "RunStartAbandonedError",
    "RunStartConflictError",
    "RunStartOutcomeUnknownError",
    "RunStartRejectedError",
    "RunStarted",
    "RunSupersededError",
    "RunTerminated",
    "Runtime",
    "SendRefused",
    "Server",
    "Session",
    "SessionInfo",
    "SessionPage",
    "Snapshot",
    "StaleStateError",
    "StepCommitConflictError",
    "StorageError",
    "Summarize",
    "Telemetry",
    "TextDelta",
    "TooLargeError",
    "Tool",
    "ToolCall",
    "ToolCallError",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "ToolSpec",
    "TransportError",
    "Turn",
    "TurnResult",
    "UnauthorizedError",
    "Usage",
    "Wait",
    "board_tools",
    "classify_error",
    "connect",
    "connect_blocking",
    "create_token",
    "open_runtime",
    "open_runtime_blocking",
    "serve",
    "tool",
]
