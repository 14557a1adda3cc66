"""The driver for a Pydantic AI agent."""
