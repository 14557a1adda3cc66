"""Users' values as JSON, the way that the frameworks write them: with Pydantic."""

from collections.abc import Callable
from typing import Any

import pydantic
import pydantic_core

from cellkeep.actors.frameworks.framework_run import unstorable
from cellkeep.store_sqlite.values import codec


def as_json(value: Any, fallback: Callable[[Any], Any] | None = None) -> Any:
    return pydantic_core.to_jsonable_python(
        codec.repair(value), bytes_mode="base64", inf_nan_mode="null", fallback=fallback
    )


def output_as_json(output: Any) -> Any:
    """With its secrets, since its caller must get the very value."""
    try:
        whole = pydantic.TypeAdapter(Any).dump_python(output, by_alias=True)
        return codec.with_secrets(as_json(output), whole)
    except pydantic_core.PydanticSerializationError as error:
        advice = "Use an output type that Pydantic can turn into JSON."
        raise unstorable("The agent's output", error, advice) from error
