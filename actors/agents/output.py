"""Typed final output: asking for it, and reading it from a reply."""

import re
from typing import Any

import msgspec

from cellkeep.actors.signatures import json_schema
from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import InvalidRequestError, RunFailedError

_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)


def instructions_for(kind: Any) -> str:
    schema = codec.to_text(json_schema(kind))
    return f"Your final reply must be only JSON that matches this schema:\n{schema}"


def read(text: str, kind: Any) -> Any:
    """Models often put JSON in a Markdown fence, whatever they are told."""
    try:
        value = codec.parse(text, "The reply")
    except InvalidRequestError as error:
        if (fenced := _FENCED.search(text)) is None or "```" in fenced[1]:
            raise RunFailedError(error.message, cause="invalid_output") from None
        return read(fenced[1], kind)
    return validate(value, kind)


def validate(value: Any, kind: Any) -> Any:
    try:
        return codec.copy(codec.convert(value, kind))
    except msgspec.ValidationError as error:
        message = f"The output does not match its type: {error}."
        raise RunFailedError(message, cause="invalid_output") from None
