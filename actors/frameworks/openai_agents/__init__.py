"""The driver for an agent of the OpenAI Agents SDK."""
