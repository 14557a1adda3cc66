"""A type's JSON schema. msgspec writes it, and pydantic's models describe themselves."""

from typing import Any

import msgspec

from cellkeep.store_sqlite.values import codec

Schema = dict[str, Any]


def json_schema(kind: Any) -> Schema:
    """A type's schema, with its own definition at the top rather than behind a reference."""
    own = msgspec.json.schema(kind, schema_hook=lambda _: {"title": ""}).get("$defs", {})
    foreign: Schema = {}

    def describe_foreign(kind: type) -> Schema:
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"{kind.__name__} cannot be built from JSON")
        schema = _apart_from(own | foreign, kind.model_json_schema())
        foreign.update(schema.pop("$defs", {}))
        # msgspec takes an empty schema for a hook that does not know the type.
        return schema or {"title": "Any"}

    schema = msgspec.json.schema(kind, schema_hook=describe_foreign)
    definitions = schema.pop("$defs", {}) | foreign
    if (name := schema.get("$ref", "").rpartition("/")[2]) in definitions:
        reference = schema.pop("$ref")
        schema |= definitions[name]
        if f'"{reference}"' not in codec.to_text(definitions):
            del definitions[name]
    return {**schema, "$defs": definitions} if definitions else schema


def _apart_from(known: Schema, schema: Schema) -> Schema:
    """Two modules may each have a class `Status`, and a schema names a class without its module."""
    while clashes := [
        n for n, inner in schema.get("$defs", {}).items() if known.get(n, inner) != inner
    ]:
        name = clashes[0]
        new_name = f"{name}_{codec.digest(schema['$defs'][name])[:6]}"
        text = codec.to_text(schema).replace(f'"#/$defs/{name}"', f'"#/$defs/{new_name}"')
        schema = codec.decode(text)
        schema["$defs"][new_name] = schema["$defs"].pop(name)
    return schema
