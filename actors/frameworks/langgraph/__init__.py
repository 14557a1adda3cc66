"""The driver for a LangGraph graph."""
