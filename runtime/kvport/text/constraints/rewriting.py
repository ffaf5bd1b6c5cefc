"""Rewrites the parts of a JSON schema that llguidance refuses into ones that it enforces."""

import math
import re
from itertools import islice
from typing import Any

from kvport.text.constraints.schemas import (
    ANNOTATIONS,
    STRING_KEYWORDS,
    Schema,
    alternatives,
    listed,
    listed_values,
    properties_of,
    referenced,
    string_pattern,
    subschemas,
)

_MAX_ALTERNATIVES = 1000
_MAX_REWRITES = 1000  # Each follows references, so many of them could read one large definition again and again.
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")


def make_enforceable(root: Schema) -> None:
    """Rewrite the schema in place, so that llguidance takes it. What fits the result fits the original.

    The result may hold one part in many places, so it can be far longer as text.
    """
    rewrites, parts = 0, [schema for _, schema in subschemas(root)]
    may_shrink = any(schema.get("uniqueItems") for schema in parts) and _sets_may_shrink(parts, root)
    for schema in parts:
        if may_shrink or schema.get("uniqueItems") is False:
            schema.pop("uniqueItems", None)  # `unique_items.py` removes the repeats.
        _exclude_whole_bounds(schema)
        schema.pop("default", None)  # It may be NaN.
        if isinstance(name := schema.get("format"), str) and name not in _ENFORCED_FORMATS:
            if pattern := string_pattern(schema):
                schema["pattern"] = pattern
            del schema["format"]  # JSON Schema makes an unknown format a mere annotation.
        rewrites += "propertyNames" in schema or "oneOf" in schema
        if "propertyNames" in schema and rewrites <= _MAX_REWRITES:
            _spell_out_names(schema, root)
        if "oneOf" in schema and "anyOf" not in schema and rewrites <= _MAX_REWRITES and _make_exclusive(schema, root):
            schema["anyOf"] = schema.pop("oneOf")
        # pydantic's Decimal is a number, or a string with a look-ahead.
        if usable := [branch for branch in listed(schema, "anyOf") if not _looks_around(branch)]:
            schema["anyOf"] = usable


def _sets_may_shrink(parts: list[Schema], root: Schema) -> bool:
    """Return whether every set can be found in an answer, and still fits when only one of its items is left."""
    if any(referenced(schema["$ref"], root) is None for schema in parts if "$ref" in schema):
        return False
    if all(schema.get("minItems", 0) in (0, 1) for schema in parts):
        return True
    joining = [schema for schema in parts if schema.keys() & {"minItems", "uniqueItems", "allOf"}]
    plains = (plain for schema in joining for plain in alternatives(schema, root))
    return len(joining) <= _MAX_REWRITES and not any(
        plain.get("uniqueItems") and plain.get("minItems", 0) not in (0, 1) for plain in plains
    )


def _exclude_whole_bounds(schema: Schema) -> None:
    """Move an exclusive bound just inside a range narrower than 1, as llguidance lets 0 through for 0 < x <= 0.5."""
    for own, inclusive, other, sign in (("Minimum", "minimum", "Maximum", 1), ("Maximum", "maximum", "Minimum", -1)):
        bound, far = schema.get(f"exclusive{own}"), schema.get(other.lower(), schema.get(f"exclusive{other}"))
        if inclusive in schema or not (isinstance(bound, int | float) and isinstance(far, int | float)):
            continue
        if abs(bound) < 1e6 and bound % 1 == 0 and sign * bound < sign * far < sign * bound + 1:
            digits = 6 - math.floor(math.log10(abs(far - bound)))
            schema[inclusive] = round(bound + sign * 10.0**-digits, digits)


def _looks_around(schema: Any) -> bool:
    return isinstance(schema, dict) and bool(_LOOK_AROUND.search(str(schema.get("pattern"))))


def _spell_out_names(schema: Schema, root: Schema) -> None:
    """Turn the `propertyNames` of a dictionary into `properties` or `patternProperties`."""
    names = schema["propertyNames"]
    if isinstance(names, dict) and names.keys() - ANNOTATIONS == {"$ref"}:
        names = referenced(names["$ref"], root)
    if not isinstance(names, dict) or names.keys() - ANNOTATIONS - STRING_KEYWORDS:
        return
    if schema.keys() & {"properties", "patternProperties"} or len(listed(names, "enum")) > _MAX_ALTERNATIVES:
        return
    value, keys, pattern = schema.get("additionalProperties", True), listed_values(names), string_pattern(names)
    has_length = "minLength" in names or "maxLength" in names
    if keys is not None and not has_length and not pattern:
        schema["properties"] = {key: value for key in keys if isinstance(key, str)}
    elif keys is None and not (pattern and has_length):
        lengths = f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        schema["patternProperties"] = {pattern or lengths: value}
    else:
        return
    del schema["propertyNames"]
    schema["additionalProperties"] = False


def _make_exclusive(schema: Schema, root: Schema) -> bool:
    """Whether no value fits two branches of the `oneOf`. In a tagged union, that takes making the tag required."""
    leaves: list[Schema] = []
    pending = list(listed(schema, "oneOf"))
    while pending and len(leaves) < _MAX_ALTERNATIVES:
        branch = pending.pop()
        if not isinstance(branch, dict):
            return False
        if "discriminator" in branch:  # It has a tag of its own, and is rewritten by itself.
            pending += listed(branch, "oneOf")
        else:
            leaves.append(referenced(branch.get("$ref"), root) or branch)
    if pending or not leaves:
        return False
    if _are_distinct(leaves):
        return True
    discriminator = schema.get("discriminator")
    named = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    for tag in [named] if isinstance(named, str) else islice(properties_of(leaves[0]), 8):
        tags = [properties_of(leaf).get(tag) for leaf in leaves]
        if all(leaf.get("type") == "object" for leaf in leaves) and (all(tags) if named else _are_distinct(tags)):
            for leaf in leaves:
                if tag not in listed(leaf, "required"):
                    leaf["required"] = [*listed(leaf, "required"), tag]
            return True
    return False


def _are_distinct(schemas: list[Any]) -> bool:
    """Return whether each lists its values, and no two share one."""
    seen: set[Any] = set()
    for schema in schemas:
        values = listed_values(schema) if isinstance(schema, dict) else None
        if not values or len(seen) + len(values) > 5 * _MAX_ALTERNATIVES:
            return False
        if any(isinstance(value, dict | list) for value in values) or not seen.isdisjoint(values):
            return False
        seen.update(values)
    return True
