"""Run an agent that was written for Pydantic AI or LangGraph, unchanged, in cellkeep's sessions."""

from cellkeep.actors.frameworks.wrapping import from_langgraph, from_pydantic_ai

__all__ = ["from_langgraph", "from_pydantic_ai"]
