"""Schemas, regular expressions and choices, as grammars in llguidance's form of Lark."""

import json
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark

from kvport.errors import KvportError
from kvport.settings import MAX_GRAMMAR_CHARACTERS, Settings

# llguidance's time grows with the square of each of these.
MAX_OPTIONAL_PROPERTIES = 1000
MAX_MEMBERS = 5000
"""The properties of one object, or the branches of one `oneOf`."""

# Forcing would need the tokenizer's own encoding, and a token that is forced has to be run all the same.
HEADER = '%llguidance {"no_forcing": true}\n'
# One line with optional spaces: where any whitespace is allowed, a small model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_PATTERNS_TRIED = 100
_DATA = ("const", "enum", "default", "examples")

Schema = dict[str, Any]


class Grammar(NamedTuple):
    lark: str
    name: str
    """What the user gave, for messages."""
    schema: Schema | None = None

    def failure(self, verb: str, error: str) -> KvportError:
        cause = (_bad_pattern(self.schema, error) if self.schema and verb == "used" else None) or _cause(error)
        return KvportError(f"The {self.name} cannot be {verb}: {cause}. Correct or simplify it.")


def grammar_of(settings: Settings) -> Grammar:
    """For settings that are constrained."""
    if settings.json_schema is not None:
        return Grammar(f"start: {json_rule(settings.json_schema)}", "JSON schema", settings.json_schema)
    if settings.regex is not None:
        return Grammar(f"start: {_regex(settings.regex)}", "regex")
    if settings.choices is not None:
        return Grammar(f"start: CHOICE\nCHOICE: {one_of(settings.choices)}", "list of choices")
    assert settings.grammar is not None
    return Grammar(settings.grammar, "grammar")


def one_of(texts: Iterable[str]) -> str:
    return " | ".join(map(json.dumps, texts))


def json_rule(schema: Schema) -> str:
    try:
        text = json.dumps({"x-guidance": _LAYOUT, **schema}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise KvportError(f"The JSON schema must be plain JSON data: {error}.") from error
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise KvportError(f"The JSON schema is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters. Shorten it.")
    for place, part in subschemas(schema):
        _check_size(place, part)
    return f"%json {text}"


def require_usable(schema: Schema, name: str) -> None:
    """For a schema that will be a part of a larger grammar, where a failure could not be traced to it."""
    grammar = Grammar(f"start: {json_rule(schema)}", name, schema)
    if error := _error(grammar.lark):
        raise grammar.failure("used", error)


def subschemas(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """The schema and each one within it, with the name of the property that it belongs to."""
    pending: list[tuple[str, Any]] = [("", schema)]
    while pending:
        place, part = pending.pop()
        if isinstance(part, list | tuple):
            pending += [(place, item) for item in part]
        elif isinstance(part, dict):
            yield place, part
            for keyword, value in part.items():
                if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                    pending += [(f"{place}.{name}".lstrip(".")[-100:], own) for name, own in value.items()]
                elif keyword not in _DATA:
                    pending.append((place, value))


def _check_size(place: str, schema: Schema) -> None:
    properties, required, branches = (
        value if isinstance(value := schema.get(keyword), dict | list | tuple) else ()
        for keyword in ("properties", "required", "oneOf")
    )
    for count, limit, what in (
        (len(properties) - len(required), MAX_OPTIONAL_PROPERTIES, "optional properties"),
        (max(len(properties), len(required)), MAX_MEMBERS, "properties"),
        (len(branches), MAX_MEMBERS, "branches of oneOf"),
    ):
        if count > limit:
            raise KvportError(
                f"The JSON schema has {count:,} {what} in {place or 'its top level'}, over the limit of {limit:,}. "
                "Split or simplify it."
            )


def _regex(pattern: str) -> str:
    r"""\d and \w are ASCII, as in a schema's patterns."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _bad_pattern(schema: Schema, failure: str) -> str | None:
    """llguidance does not say where a pattern stands. Those that its message quotes are tried first."""
    places: dict[str, str] = {}
    for place, part in subschemas(schema):
        of_names = part.get("patternProperties")
        patterns = (part.get("pattern"), *(of_names if isinstance(of_names, dict) else ()))
        places |= {pattern: place or "its top level" for pattern in patterns if isinstance(pattern, str)}
    quoted = failure.partition(HEADER.strip())[0][:2000]
    for pattern in sorted(places, key=lambda pattern: pattern[:40] not in quoted)[:_PATTERNS_TRIED]:
        if error := _error(f"start: {_regex(pattern)}"):
            shown = pattern if len(pattern) <= 100 else reprlib.repr(pattern)
            return f"the pattern {shown} of {places[pattern]} does not compile ({_cause(error)})"
    return None


def _error(lark: str) -> str | None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(HEADER + lark)
    return messages[0] if failed else None


def _cause(error: str) -> str:
    """The one line that says why. The rest quotes the grammar."""
    lines = error.strip().splitlines()
    line = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
    return line.rpartition("compile JSON schema: ")[2].rpartition("(in regex): ")[2][:200]
