"""Agents and tools, and the task that drives a run."""
