"""What is raised in place of running a tool a second time."""

from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import ToolInvocationError

from cellkeep.store_sqlite.values.records import Outcome


class AlreadyRan(ToolInvocationError):
    """It has this base because a `ToolNode` answers that with a message, and raises the rest."""

    def __init__(self, tool: str, task: str, outcome: Outcome, real: ToolMessage) -> None:
        Exception.__init__(self, str(real.content))
        self.tool_name, self.task, self._outcome, self._real = tool, task, outcome, real
        self._has_given_content = False

    @property
    def message(self) -> Any:  # type: ignore[override]
        """A `ToolNode` reads this, unless it has a handler of errors that writes its own text."""
        self._has_given_content = True
        return self._real.content

    def restore(self, message: ToolMessage) -> Outcome:
        real = self._real
        message.status = real.status
        # Otherwise middleware has changed the result, perhaps to hide something.
        if message.content == real.content or not self._has_given_content:
            message.content, message.artifact = real.content, real.artifact
        return self._outcome


class AlreadyCommanded(GraphBubbleUp):
    """The tool's result was a `Command`, which no message can stand for."""

    def __init__(self, tool: str, task: str) -> None:
        super().__init__(f"The tool {tool} has run already.")
        self.tool_name, self.task = tool, task
