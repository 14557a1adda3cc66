"""Users' values as JSON, the way that both frameworks write them: with Pydantic."""

from collections.abc import Callable
from typing import Any

import pydantic_core

from cellkeep.store_sqlite.values import codec


def as_json(value: Any, fallback: Callable[[Any], Any] | None = None) -> Any:
    return pydantic_core.to_jsonable_python(
        codec.repair(value), bytes_mode="base64", inf_nan_mode="null", fallback=fallback
    )
