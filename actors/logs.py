"""The one logger. Records carry `session_id` and `run_id` where there are such."""

from __future__ import annotations

import logging

log = logging.getLogger("cellkeep")


def about(session_id: str, run_id: str | None = None) -> logging.LoggerAdapter[logging.Logger]:
    return logging.LoggerAdapter(log, {"session_id": session_id, "run_id": run_id})
