"""JSON schemas in the narrow forms that providers accept. cellkeep still checks the full type."""

import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_COMBINERS = ("anyOf", "oneOf", "allOf")
_CLOSED_KEYWORDS = (
    *("type", "properties", "required", "items", "enum", "const", "description"),
    *("anyOf", "$ref", "$defs"),
)


def for_tool(schema: Schema) -> Schema:
    """The root must be a plain object with properties, so alternatives there are merged."""
    root = {key: value for key, value in schema.items() if key not in ("$schema", "enum", "not")}
    parts = [part for key in _COMBINERS for part in root.pop(key, None) or ()]
    parts += [{"$ref": root.pop("$ref")}] if "$ref" in root else []
    properties = dict(root.get("properties") or {})
    for part in (_resolved(part, schema) for part in parts if isinstance(part, dict)):
        for name, inner in (part.get("properties") or {}).items():
            known = properties.setdefault(name, inner)
            properties[name] = inner if known == inner else {"anyOf": [known, inner]}
    return _spelled_out(root | {"type": "object", "properties": properties})


def for_output(schema: Schema, *, all_required: bool) -> Schema | None:
    """The form that a provider can enforce, where every object lists its keys; if there is one."""
    try:
        return _closed(schema, all_required) if schema.get("type") == "object" else None
    except _OpenEndedError:
        return None


class _OpenEndedError(Exception):
    pass


def _resolved(part: Schema, root: Schema) -> Schema:
    *_, section, name = ["", "", *str(part.get("$ref", "")).split("/")]
    found: Schema = (root.get(section) or {}).get(name, part)
    return found


def _spelled_out(schema: Schema) -> Schema:
    schema = _each_inner(schema, _spelled_out)
    kinds = schema.get("type")
    if "array" in (kinds if isinstance(kinds, list) else [kinds]):
        items = schema.get("items")
        if members := schema.pop("prefixItems", items if isinstance(items, list) else None):
            schema["items"] = {"anyOf": members}
        elif not isinstance(items, dict):
            schema["items"] = {}
    # OpenAI compiles each pattern with Python, which lacks some of JavaScript's syntax.
    if not all(map(_compiles, [schema.get("pattern", ""), *schema.get("patternProperties", ())])):
        schema = {k: v for k, v in schema.items() if k not in ("pattern", "patternProperties")}
    if "required" in schema:
        names = schema["required"] if isinstance(schema["required"], list) else ()
        schema["required"] = [name for name in names if name in schema.get("properties", names)]
    return _with_enum_type(schema)


def _compiles(pattern: Any) -> bool:
    try:
        re.compile(pattern)
    except (re.error, TypeError, OverflowError):
        return False
    return True


def _closed(schema: Schema, all_required: bool) -> Schema:
    if "oneOf" in schema:
        schema = {**schema, "anyOf": schema["oneOf"]}
    closed = {key: value for key, value in schema.items() if key in _CLOSED_KEYWORDS}
    if "$ref" in closed:
        return {"$ref": closed["$ref"]}
    closed = _with_enum_type(_each_inner(closed, lambda inner: _closed(inner, all_required)))
    kind = closed.get("type")
    if not (kind or "anyOf" in closed) or (kind == "array" and not closed.get("items")):
        raise _OpenEndedError
    if kind != "object":
        return closed
    if not (properties := schema.get("properties")) or schema.get("additionalProperties"):
        raise _OpenEndedError
    if all_required:
        # A model can give a key its default. It would have to invent a value for any other.
        required = schema.get("required", ())
        if not all(name in required or "default" in properties[name] for name in properties):
            raise _OpenEndedError
        closed["required"] = list(properties)
    return closed | {"additionalProperties": False}


def _with_enum_type(schema: Schema) -> Schema:
    values = schema.get("enum")
    is_text = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return {"type": "string", **schema} if is_text else schema


def _each_inner(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    def apply(value: Any) -> Any:
        if isinstance(value, list):
            return [apply(item) for item in value]
        return change(value) if isinstance(value, dict) else value

    changed = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            changed[key] = {name: apply(inner) for name, inner in value.items()}
        elif key in (*_COMBINERS, "items", "prefixItems", "additionalProperties"):
            changed[key] = apply(value)
    return changed
