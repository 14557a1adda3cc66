"""Typed final output: asking for it, and reading it from a reply."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, RunFailedError
from cellkeep.store_sqlite.values.user import hints, user_values
from cellkeep.store_sqlite.values.user.json_schemas import json_schema

_THOUGHTS = re.compile(r"\A\s*<(think|thinking)>.*?</\1>", re.DOTALL)
_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
_JSON_OPENS = re.compile(r"""\{\s*(?:["'}]|\w+\s*:)|\[\s*(?:[-\d"{\[\]]|true|false|null)""")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*"|[\[\]{}]')
_FOOTNOTE_OR_CHECKBOX = re.compile(r"\[\s*\d*\]")
_SET_APART = re.compile(r"(\A|\n|:|`|json)[ \t]*\Z", re.IGNORECASE)


def schema_of(kind: Any) -> dict[str, Any]:
    return json_schema(hints.adapt(kind))


def instructions_for(schema: dict[str, Any]) -> str:
    return f"Your final reply must be only JSON that matches this schema:\n{codec.to_text(schema)}"


def read(text: str, kind: Any) -> Any:
    """Models wrap JSON in fences and prose, whatever they are told. A doubtful one is refused."""
    text = _THOUGHTS.sub("", text)
    with contextlib.suppress(InvalidRequestError):
        return validate(codec.parse(text, "The reply"), kind)
    schema = schema_of(kind)
    fenced = [each.strip() for each in _FENCED.findall(text)]
    candidates = [each for each in _bracketed(text) if _is_meant(each, schema)] or fenced
    answers, problem = [], "The reply holds no valid JSON."
    for candidate in candidates:
        try:
            answers.append(validate(codec.parse(candidate, "The reply"), kind))
            problem = ""
        except (InvalidRequestError, RunFailedError) as error:
            problem = error.message  # If this is the last, an earlier one was only a draft.
    if not problem and not all(codec.same(answer, answers[0]) for answer in answers):
        problem = "The reply holds several different answers."
    if problem:
        raise RunFailedError(problem, cause="invalid_output")
    return answers[0]


def _bracketed(text: str) -> Iterator[str]:
    """The outermost objects and arrays, broken ones too, whose pieces must not pass for answers."""
    end = 0
    while opening := _JSON_OPENS.search(text, end):
        start, end, depth = opening.start(), len(text), 0
        for token in _STRING_OR_BRACKET.finditer(text, start):
            depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
            if depth == 0:
                end = token.end()
                break
        is_prose = _FOOTNOTE_OR_CHECKBOX.fullmatch(text, start, end)
        if not is_prose or _SET_APART.search(text[max(0, start - 20) : start]):
            yield text[start:end]


def _is_meant(candidate: str, schema: dict[str, Any]) -> bool:
    """Whether it may be an attempt at the answer, and not some other JSON that the reply quotes."""
    definitions = schema.get("$defs", {})
    for member in schema.get("anyOf") or schema.get("oneOf") or [schema]:
        member = definitions.get(member.get("$ref", "").rpartition("/")[2], member)
        if member.get("type") not in (None, "object" if candidate[0] == "{" else "array"):
            continue
        keys = member.get("properties")
        if not keys or any(re.search(rf"""[{{,]\W*{re.escape(k)}\W*:""", candidate) for k in keys):
            return True
    return False


def validate(value: Any, kind: Any) -> Any:
    """The JSON to store, from which `output_as` builds what `kind` makes of the JSON `value`."""
    built = _build(value, kind)
    with contextlib.suppress(TypeError, ValueError, RunFailedError):
        filled_in = codec.copy(built)  # With the type's defaults.
        user_values.check_comes_back(built, _build(filled_in, kind), kind, "")
        return filled_in
    return value


def of_returned(returned: Any, kind: Any) -> Any:
    """`validate`, for the value that a workflow returned."""
    plain = user_values.as_json(returned, "The run's result")
    user_values.check_comes_back(returned, _build(plain, kind), kind, "The run's result")
    return validate(plain, kind)


def _build(value: Any, kind: Any) -> Any:
    try:
        return codec.convert(value, hints.adapt(kind))
    except msgspec.ValidationError as error:
        message = f"The output does not match its type: {error}."
        raise RunFailedError(message, cause="invalid_output") from None
