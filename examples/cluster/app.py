"""What `run.sh` serves if you name no app. Try `cellkeep chat http://127.0.0.1:8485`."""

import os

from cellkeep import Agent


def whoami() -> str:
    """Say which process has this session."""
    return f"process {os.getpid()}"


assistant = Agent("assistant", os.environ.get("MODEL") or "demo", tools=[whoami])
