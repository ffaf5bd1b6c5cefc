"""Reads JSON schemas: their parts, references, alternatives and types."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "discriminator", "$defs", "definitions", "$schema"}
)
"""Keywords that ask nothing of a value."""
STRING_KEYWORDS = frozenset({"type", "const", "enum", "pattern", "format", "minLength", "maxLength"})

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")
_NOT_COPIED = ANNOTATIONS | {"$id"}
_READ_KEYWORDS = (
    *("$ref", "allOf", "anyOf", "oneOf", "type", "const", "enum", "pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("prefixItems", "items", "additionalItems", "minItems", "maxItems", "uniqueItems"),
    *("properties", "required", "patternProperties", "additionalProperties", "minProperties", "maxProperties"),
)
_TYPE_NAMES: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TYPE_NAMES |= {list: "array", dict: "object", type(None): "null"}
_DISJOINT_TYPES = [{*pair} for pair in combinations(_TYPE_NAMES.values(), 2) if pair != ("integer", "number")]
_IMPLIED_TYPES = {"pattern": "string", "format": "string", "minLength": "string", "maxLength": "string"}
_MAX_STEPS = 256
_MAX_INLINED = 1 << 16  # Characters, by which copies of definitions may grow one schema.
_MAX_INLINED_DEPTH = 10

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE += r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_UUID = "H{8}-H{4}-%sH{3}-%sH{3}-H{12}"
FORMAT_PATTERNS = {
    "date": f"^({_DATE})$",
    "time": f"^{_TIME}$",
    "date-time": f"^({_DATE})T{_TIME}$",
    "duration": r"^P(\d+W|(\d+Y)?(\d+M)?\d+D|(\d+Y)?\d+M|\d+Y|(\d+D)?T((\d+H)?(\d+M)?\d+S|(\d+H)?\d+M|\d+H))$",
    "email": r"^[\w+-]+(\.[\w+-]+)*@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+$",
    "ipv4": rf"^({_OCTET}\.){{3}}{_OCTET}$",
    "uri": r"^[a-zA-Z][a-zA-Z0-9+.-]*:[\w.~:/?#@!$&'()*+,;=%-]+$",
    "uuid": f"^{_UUID % ('H', 'H')}$".replace("H", "[0-9a-fA-F]"),
    **{f"uuid{n}": f"^{_UUID % (n, '[89abAB]')}$".replace("H", "[0-9a-fA-F]") for n in range(1, 9)},
}
"""For strings that llguidance's own formats do not reach: keys, and arguments that are written without quotes."""


def subschemas(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Yield the schema and each one within it, with the name of the property that it belongs to."""
    pending: list[tuple[str, Any]] = [("", schema)]
    seen: set[int] = set()  # A caller's dict may hold itself.
    while pending:
        place, part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, list | tuple):
            pending += [(place, item) for item in part]
        elif isinstance(part, dict):
            yield place, part
            for keyword, value in part.items():
                if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                    pending += [(f"{place}.{name}".lstrip(".")[-100:], own) for name, own in value.items()]
                elif keyword not in _DATA:
                    pending.append((place, value))


def listed(schema: Schema, keyword: str) -> list[Any]:
    """Return the keyword's list, or an empty one where it is absent or malformed."""
    return value if isinstance(value := schema.get(keyword), list) else []


def properties_of(schema: Schema) -> dict[str, Any]:
    """Return the schema's `properties`, or nothing where they are absent or malformed."""
    return value if isinstance(value := schema.get("properties"), dict) else {}


def referenced(reference: Any, root: Schema) -> Schema | None:
    """Return the schema that a `$ref` such as `#/$defs/Unit` points to, or None for any other kind."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(reference).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        return found if isinstance(found, dict) else None
    return None


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return plain schemas of which a value fits one, with references, unions and lists of types resolved.

    A schema that is too intricate for that comes back as it is.
    """
    whole = schema if isinstance(schema, dict) else {}
    found: list[Schema] = []
    pending: list[tuple[Schema, list[Any]]] = [({}, [whole])]
    for _ in range(_MAX_STEPS):
        if not pending:
            return found or [whole]
        outer, parts = pending.pop()
        if not parts:
            found.append(outer)
            continue
        part, *parts = parts
        own = {key: part[key] for key in _READ_KEYWORDS if key in part} if isinstance(part, dict) else {}
        if (target := referenced(own.get("$ref"), root)) is not None:
            parts.append(target)
            del own["$ref"]
        parts += listed(own, "allOf")
        unions = [own.pop(keyword) for keyword in ("anyOf", "oneOf") if listed(own, keyword)]
        if listed(own, "type"):
            unions.append([{"type": kind} for kind in own.pop("type")[:8]])
        branches = unions.pop() if unions else []
        parts += [{"anyOf": union} for union in unions]
        own.pop("allOf", None)
        if {str(outer.get("type")), str(own.get("type"))} in _DISJOINT_TYPES:
            continue
        if len(parts) + len(branches) > _MAX_STEPS or (both := _merged(outer, own)) is None:
            break
        pending += [(both, [branch, *parts]) for branch in reversed(branches)] or [(both, parts)]
    return [whole]


def _merged(outer: Schema, inner: Schema) -> Schema | None:
    """Return one schema that asks what both do, or None where they differ in a keyword."""
    both = outer | inner
    for keyword in outer.keys() & inner.keys():
        if keyword == "required":
            both[keyword] = listed(outer, keyword) + listed(inner, keyword)
        elif keyword == "properties" and properties_of(outer).keys().isdisjoint(properties_of(inner)):
            both[keyword] = properties_of(outer) | properties_of(inner)
        elif outer[keyword] != inner[keyword]:
            return None
    return both


def standalone(schema: Schema, root: Schema) -> Schema:
    """Return a copy of a part of `root` that holds the definitions which it refers to, and no others."""
    names: dict[str, str] = {}
    copies = [_copied(schema)]
    for copy in copies:
        for _, part in subschemas(copy):
            if (target := referenced(part.get("$ref"), root)) is not None:
                if part["$ref"] not in names:
                    names[part["$ref"]] = f"d{len(names)}"
                    copies.append(_copied(target))
                part["$ref"] = f"#/$defs/{names[part['$ref']]}"
    return copies[0] | {"$defs": dict(zip(names.values(), copies[1:], strict=True))}


def inlined(root: Schema) -> Schema:
    """Return a copy of the schema with each definition in the place of its reference, for a model to read.

    An optional reference becomes the definition too. A recursive one stays, as do those past a limit of size.
    """
    room = _MAX_INLINED

    def filled(schema: Schema, around: list[str]) -> Schema:
        nonlocal room
        copy: Schema = json.loads(text := json.dumps(schema))
        room -= len(text) if around else 0
        for _, part in list(subschemas(copy)):
            branches = [one for one in listed(part, "anyOf") + listed(part, "allOf") if one != {"type": "null"}]
            reference = (branches[0] if len(branches) == 1 and isinstance(branches[0], dict) else part).get("$ref")
            target = None if reference in ("#", *around) else referenced(reference, root)
            if target is not None and room > 0 and len(around) < _MAX_INLINED_DEPTH:
                own = {key: value for key, value in part.items() if key not in ("$ref", "anyOf", "allOf")}
                part.clear()
                part.update(filled(target, [*around, str(reference)]) | own)
        return copy

    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    return filled({key: value for key, value in root.items() if key not in definitions}, []) | definitions


def _copied(schema: Schema) -> Schema:
    copy: Schema = json.loads(json.dumps({key: value for key, value in schema.items() if key not in _NOT_COPIED}))
    return copy


def type_of(value: Any) -> str:
    """Return JSON Schema's name for the type of a value."""
    return _TYPE_NAMES[type(value)]


def listed_values(schema: Schema) -> list[Any] | None:
    """Return the values that `const` or `enum` allows, or None where the schema has neither."""
    return [schema["const"]] if "const" in schema else listed(schema, "enum") or None


def type_in(plain: Schema) -> str | None:
    """Return the type of a schema from `alternatives`, or None where it states none."""
    kind = plain.get("type") or next((kind for keyword, kind in _IMPLIED_TYPES.items() if keyword in plain), None)
    return kind if isinstance(kind, str) else None


def allows_kind(plain: Schema, value: Any) -> bool:
    """Return whether a schema from `alternatives` lists the value or, where it lists none, allows its type."""
    if (values := listed_values(plain)) is not None:
        return any(own == value and isinstance(own, bool) == isinstance(value, bool) for own in values)
    return type_in(plain) in (None, type_of(value)) or (type_in(plain), type_of(value)) == ("number", "integer")


def string_pattern(schema: Schema) -> str | None:
    """Return the regex that a string must contain: its `pattern`, or else that of its `format`."""
    pattern = schema.get("pattern") or FORMAT_PATTERNS.get(str(schema.get("format")))
    return pattern if isinstance(pattern, str) else None
