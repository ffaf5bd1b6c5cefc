"""The parts of a written tool call. Each can read itself from text, and give its rule in a grammar."""

import ast
import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, Protocol

from kvport.errors import KvportError
from kvport.text.grammars import Schema, json_rule, one_of, subschemas

Tools = Mapping[str, Schema]
"""Each tool's name, and the schema of its arguments."""

_NAME = re.compile(r"\s*([\w.\-]+)")
_SPACE = re.compile(r"\s*")
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_STRING_LIMITS = frozenset({"pattern", "format", "minLength", "maxLength"})
_COMPOSITIONS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})


@dataclass
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)


class MismatchError(ValueError):
    """The text is not what was to be read."""


def _no_constant(name: str) -> NoReturn:
    raise MismatchError


DECODER = json.JSONDecoder(strict=False, parse_constant=_no_constant)


@lru_cache(maxsize=256)
def _loosely(literal: str) -> re.Pattern[str]:
    return re.compile("".join(rf"\s*{re.escape(character)}" for character in "".join(literal.split())))


@dataclass
class Scanner:
    text: str
    tools: Tools
    position: int = 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self.text, self.position)):
            raise MismatchError
        self.position = found.end()
        return found

    def expect(self, literal: str) -> None:
        """Models are free with whitespace."""
        self.take(_loosely(literal))

    def json_object(self) -> dict[str, Any]:
        try:
            value, self.position = DECODER.raw_decode(self.text, self.take(_SPACE).end())
        except (ValueError, RecursionError):
            raise MismatchError from None
        if not isinstance(value, dict):
            raise MismatchError
        return value


class Rules(Protocol):
    def literal(self, text: str) -> str: ...

    def named(self, rule: str) -> str:
        """Some rules must stand alone. Gives the name to use for one."""

    def text_until(self, closing: str) -> str:
        """Any text, and then `closing`."""


class CallPart(Protocol):
    def read(self, scanner: Scanner, call: ToolCall) -> None: ...

    def rule(self, rules: Rules, name: str, schema: Schema) -> str: ...


class FixedText(NamedTuple):
    text: str

    def read(self, scanner: Scanner, call: ToolCall) -> None:
        scanner.expect(self.text)

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        return rules.literal(self.text)


class ToolName:
    def read(self, scanner: Scanner, call: ToolCall) -> None:
        call.name = scanner.take(_NAME)[1]

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        return json.dumps(name)


class CallId(NamedTuple):
    """Models often leave it out, and the server makes its own."""

    label: str

    def read(self, scanner: Scanner, call: ToolCall) -> None:
        with suppress(MismatchError):
            scanner.expect(self.label)
            scanner.take(_NAME)

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        return f"{rules.literal(self.label)} /[a-zA-Z0-9]{{9}}/"


class JsonArguments:
    def read(self, scanner: Scanner, call: ToolCall) -> None:
        call.arguments = scanner.json_object()

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        return rules.named(json_rule(_closed(schema)))


class JsonCall(NamedTuple):
    """One object that holds the name and the arguments, which a model may write in any order."""

    name_key: str
    arguments_key: str

    def read(self, scanner: Scanner, call: ToolCall) -> None:
        found = scanner.json_object()
        key = next((key for key in (self.arguments_key, "arguments", "parameters") if key in found), None)
        if not isinstance(found.get(self.name_key), str) or (key is None and len(found) > 1):
            raise MismatchError
        call.name, arguments = found[self.name_key], found.get(key or "") or {}
        call.arguments = Scanner(arguments, {}).json_object() if isinstance(arguments, str) else arguments
        if not isinstance(call.arguments, dict):
            raise MismatchError

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        arguments = copy.deepcopy(_closed(schema))
        arguments.pop("$id", None)  # References are about to start from the whole call.
        for _, part in subschemas(arguments):
            if isinstance(target := part.get("$ref"), str) and target.partition("/")[0] == "#":
                part["$ref"] = f"#/properties/{self.arguments_key}{target[1:]}"
        properties = {self.name_key: {"const": name}, self.arguments_key: arguments}
        return rules.named(json_rule(_closed({"properties": properties, "required": list(properties)})))


class TaggedArguments(NamedTuple):
    """Each argument as `opening` KEY `middle` VALUE `closing`. A string has no quotes, so the schema tells its type."""

    opening: str
    middle: str
    closing: str

    def read(self, scanner: Scanner, call: ToolCall) -> None:
        properties = _properties(scanner.tools.get(call.name, {}))
        end = re.match(r"(\s*)(\S+)", self.closing)
        assert end
        while key := self._key(scanner):
            if (stop := scanner.text.find(end[2], scanner.position)) < 0:
                raise MismatchError
            padding = self.middle[len(self.middle.rstrip()) :]
            text = scanner.text[scanner.position : stop].removeprefix(padding).removesuffix(end[1])
            call.arguments[key] = _typed(text, properties.get(key, {}))
            scanner.position = stop
            scanner.expect(self.closing)

    def _key(self, scanner: Scanner) -> str | None:
        start = scanner.position
        try:
            scanner.expect(self.opening)
            key = scanner.take(re.compile(rf"\s*([^\n{re.escape(self.middle.strip()[:1])}]+)"))[1].rstrip()
            scanner.expect(self.middle)
        except MismatchError:
            scanner.position = start
            return None
        return key

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        if _COMPOSITIONS & schema.keys():
            raise KvportError(f"This model writes arguments one by one, so {name}'s must be plain `properties`.")
        shared = {keyword: schema[keyword] for keyword in ("$defs", "definitions") if keyword in schema}
        required: dict[str, Schema] = {key: {} for key in schema.get("required", ())}
        return " ".join(
            f"({rules.literal(self.opening + key + self.middle)} {self._value(rules, shared | own)})"
            + ("" if key in required else "?")
            for key, own in (required | _properties(schema)).items()
        )

    def _value(self, rules: Rules, schema: Schema) -> str:
        if not _is_bare_text(schema):
            return f"{rules.named(json_rule(schema))} {rules.literal(self.closing)}"
        if listed := [schema["const"]] if "const" in schema else schema.get("enum"):
            return f"({one_of(text for text in listed if isinstance(text, str))}) {rules.literal(self.closing)}"
        return rules.text_until(self.closing)


def _closed(schema: Schema) -> Schema:
    """An object's schema that allows no property beyond those it lists, unless it says that there may be some."""
    is_open = _COMPOSITIONS & schema.keys() or "patternProperties" in schema
    if is_open or not _properties(schema).keys() >= set(schema.get("required", ())):
        return {"type": "object", **schema}
    return {"type": "object", "additionalProperties": False, **schema}


def _properties(schema: Schema) -> dict[str, Schema]:
    listed = schema.get("properties")
    return (
        {key: own if isinstance(own, dict) else {} for key, own in listed.items()} if isinstance(listed, dict) else {}
    )


def _is_bare_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and not _STRING_LIMITS & schema.keys()


def _typed(text: str, schema: Schema) -> Any:
    """Templates write what is not a string as JSON, or as Python does."""
    if _is_bare_text(schema):
        return text
    branches = schema.get("anyOf", schema.get("oneOf"))
    kinds = [own.get("type") for own in (branches if isinstance(branches, list) else [schema]) if isinstance(own, dict)]
    allowed = [name for kind in kinds for name in (kind if isinstance(kind, list) else [kind])]
    allowed += ["integer"] * ("number" in allowed)
    for parse in (DECODER.decode, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(parse(text.strip()), allow_nan=False))
            if "string" not in allowed or _JSON_TYPES.get(type(value), "null") in allowed:
                return value
    return text
