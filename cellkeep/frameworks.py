"""Run an agent that was written for Pydantic AI or LangGraph, unchanged, in cellkeep's sessions."""

from cellkeep.actors.frameworks.turn_context import TurnContext
from cellkeep.actors.frameworks.wrapping import from_langgraph, from_pydantic_ai

__all__ = ["TurnContext", "from_langgraph", "from_pydantic_ai"]
