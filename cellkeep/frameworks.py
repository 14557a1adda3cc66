"""Run an agent that was written for another framework, unchanged, in cellkeep's sessions."""

from cellkeep.actors.frameworks.turn_context import TurnContext
from cellkeep.actors.frameworks.wrapping import from_langgraph, from_openai_agents, from_pydantic_ai

__all__ = ["TurnContext", "from_langgraph", "from_openai_agents", "from_pydantic_ai"]
