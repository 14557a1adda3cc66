"""Drivers for agents that were written for another framework.

The framework runs its own loop, on asyncio. Its driver does three things. It keeps the framework's
own history in the session's file (`history_rows`). It copies what the loop says and does into the
transcript (`mirror`), in the same commits. And it notes each tool before it starts, so that a run
that takes over after a crash (`past`) never starts it a second time.

`link` is the only way between the two threads. Nothing outside the subfolders imports a
framework.
"""
