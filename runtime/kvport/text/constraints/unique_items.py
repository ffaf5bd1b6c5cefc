"""Enforces `uniqueItems`, which no grammar can, by removing repeats afterwards. Such an array is called a set here."""

import json
from typing import Any

from kvport.text.constraints.schemas import (
    Schema,
    allows_kind,
    alternatives,
    listed,
    properties_of,
    referenced,
    subschemas,
)

_LEVELS_COMPARED = 2


def has_sets(schema: Schema) -> bool:
    """Return whether any part of the schema asks for `uniqueItems`."""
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
    if not _has_repeats(value) or (schemas is None and not has_sets(root)):
        return value
    applying = _applying([root] if schemas is None else schemas, root, value)
    if isinstance(value, dict):
        return {key: without_repeats(item, root, _of_property(applying, key)) for key, item in value.items()}
    items = [without_repeats(item, root, _of_item(applying, index)) for index, item in enumerate(value)]
    if not any(schema.get("uniqueItems") is True for schema in applying):
        return items
    firsts: dict[Any, Any] = {}
    for item in items:
        firsts.setdefault(_identity(item), item)
    return list(firsts.values())


def _has_repeats(value: Any) -> bool:
    if isinstance(value, list):
        return len(set(map(_identity, value))) < len(value) or any(map(_has_repeats, value))
    return isinstance(value, dict) and any(map(_has_repeats, value.values()))


def _applying(schemas: list[Any], root: Schema, value: Any) -> list[Schema]:
    """Return the schemas and all that they refer to or combine. Of a union, that is the branch of this value."""
    found: dict[int, Schema] = {}
    pending = list(schemas)
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [referenced(schema.get("$ref"), root), *listed(schema, "allOf")]
            for branches in (listed(schema, "anyOf"), listed(schema, "oneOf")):
                pending.append(next((one for one in branches if _has_shape(value, one, root, _LEVELS_COMPARED)), None))
    return list(found.values())


def _has_shape(value: Any, schema: Any, root: Schema, levels: int) -> bool:
    """Whether the value has the schema's type, tag, keys and number of items, down to so many levels within it."""

    def fits(plain: Schema) -> bool:
        if isinstance(value, dict) and levels:
            has_keys = all(isinstance(key, str) and key in value for key in listed(plain, "required"))
            inner = ((item, {"anyOf": _of_property([plain], key)}) for key, item in value.items())
            return has_keys and all(_has_shape(*pair, root, levels - 1) for pair in inner)
        if isinstance(value, list) and levels:
            least, most = (
                own if type(own := plain.get(key)) is int else len(value) for key in ("minItems", "maxItems")
            )
            inner = ((item, _of_item([plain], index)[0]) for index, item in enumerate(value))
            return least <= len(value) <= most and all(_has_shape(*pair, root, levels - 1) for pair in inner)
        return True

    return any(allows_kind(plain, value) and fits(plain) for plain in alternatives(schema, root))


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
