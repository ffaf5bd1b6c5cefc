"""`uniqueItems`, which no grammar can enforce: a model may repeat an item, and the repeat is then taken out."""

import json
from typing import Any

from kvport.text.schemas import Schema, listed, properties_of, referenced, subschemas


def has_sets(schema: Schema) -> bool:
    return any(part.get("uniqueItems") is True for _, part in subschemas(schema))


def text_without_repeats(text: str, schema: Schema) -> str:
    """Return the JSON text with no repeat in any of its sets. One that has none, or was cut short, stays as it is."""
    try:
        value = json.loads(text)
        mended = without_repeats(value, schema)
        return text if mended == value else json.dumps(mended, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return text


def without_repeats(value: Any, root: Schema, schemas: list[Any] | None = None) -> Any:
    """Return the value with only the first of equal items in each array that `schemas`, or else `root`, calls a set."""
    if not isinstance(value, dict | list):
        return value
    applying = _applying([root] if schemas is None else schemas, root)
    if isinstance(value, dict):
        return {key: without_repeats(item, root, _of_property(applying, key)) for key, item in value.items()}
    items = [without_repeats(item, root, _of_item(applying, index)) for index, item in enumerate(value)]
    if not any(schema.get("uniqueItems") is True for schema in applying):
        return items
    firsts: dict[Any, Any] = {}
    for item in items:
        firsts.setdefault(_identity(item), item)
    return list(firsts.values())


def _applying(schemas: list[Any], root: Schema) -> list[Schema]:
    """Return the schemas, and all that they refer to or combine."""
    found: dict[int, Schema] = {}
    pending = list(schemas)
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending.append(referenced(schema.get("$ref"), root))
            pending += [part for keyword in ("allOf", "anyOf", "oneOf") for part in listed(schema, keyword)]
    return list(found.values())


def _of_property(schemas: list[Schema], key: str) -> list[Any]:
    found = []
    for schema in schemas:
        by_pattern = named.values() if isinstance(named := schema.get("patternProperties"), dict) else ()
        own = properties_of(schema).get(key)
        found += [schema.get("additionalProperties"), *by_pattern] if own is None else [own]
    return found


def _of_item(schemas: list[Schema], index: int) -> list[Any]:
    return [(listed(schema, "prefixItems")[index : index + 1] or [schema.get("items")])[0] for schema in schemas]


def _identity(value: Any) -> Any:
    """Return a key that two values share if JSON Schema calls them equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return ("array", *map(_identity, value)) if isinstance(value, list) else (isinstance(value, bool), value)
