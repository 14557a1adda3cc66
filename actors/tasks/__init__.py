"""Watching the tasks that users' code starts, on trio and on asyncio, through one interface."""
