"""Builds the grammar of arguments that are written one by one, where strings are not in JSON's quotes."""

import re
from collections.abc import Iterator
from typing import Any

from kvport.text.constraints.grammar import json_rule, regex_rule
from kvport.text.constraints.schemas import (
    Schema,
    alternatives,
    listed,
    listed_values,
    properties_of,
    referenced,
    standalone,
    string_pattern,
    type_in,
    type_of,
)
from kvport.text.tools.lark_rules import ANY_TEXT, LarkRules, Piece, Rule, quoted, without
from kvport.text.tools.syntax import KEY, QuotedArguments, TaggedArguments
from kvport_common.errors import KvportError

_ANY_KEY = Rule(r"/[a-zA-Z0-9_$@.\-]{1,64}/")
_COMMA = Rule("/, ?/")
_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_INTRICATE = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
_MAX_DEPTH = 20


class ArgumentGrammar:
    """The rules for one tool's arguments. A `root` of None allows any arguments."""

    def __init__(self, rules: LarkRules, notation: TaggedArguments | QuotedArguments, root: Schema | None) -> None:
        self._rules, self._notation = rules, notation
        self._root, self._is_free = root or {}, root is None
        self._nested_rules: dict[tuple[int, bool], tuple[Any, Rule]] = {}

    def rule(self, name: str) -> Rule:
        """Return the rule for all the arguments. `name` is the tool's, for a message."""
        rules, notation = self._rules, self._notation
        if self._is_free:
            argument = self._argument(None, True)
            return rules.optional(argument, rules.repeated(notation.separator, argument))
        objects = alternatives(self._root, self._root)
        if any(_INTRICATE & plain.keys() for plain in objects):
            raise KvportError(f"This model writes arguments one by one, so {name}'s must be plain `properties`.")
        return rules.one_of(self._arguments(plain) for plain in objects)

    def _arguments(self, plain: Schema) -> Rule:
        members = [(self._argument(key, schema), is_required) for key, schema, is_required in self._properties(plain)]
        return self._members(members, self._notation.separator)

    def _properties(self, plain: Schema) -> list[tuple[str, Any, bool]]:
        """Return each property's key, its schema and whether it is required, in the order that the template has."""
        required = dict.fromkeys(map(str, listed(plain, "required")), plain.get("additionalProperties", True))
        schemas = dict.fromkeys(properties_of(plain)) | required | properties_of(plain)
        keys = sorted(schemas, key=str.lower) if self._notation.is_sorted else schemas
        return [(key, schemas[key], key in required) for key in keys if schemas[key] is not False]

    def _members(self, members: list[tuple[Rule, bool]], separator: Piece) -> Rule:
        """Return the rule for the members in order, optional or not, with the separator between those that come."""
        rules = self._rules
        if not separator:
            return rules.sequence(
                *(member if is_required else rules.optional(member) for member, is_required in members)
            )
        from_start = after_one = Rule("")
        for body, is_required in reversed(members):
            member = rules.named(body.lark)
            first = rules.sequence(member, after_one)
            from_start = rules.one_of([first] if is_required else [first, from_start])
            later = rules.sequence(separator, member) if is_required else rules.optional(separator, member)
            after_one = rules.named(rules.sequence(later, after_one).lark)
        return from_start

    def _argument(self, key: str | None, schema: Any) -> Rule:
        """Return the rule for one argument. A `key` of None allows any."""
        notation = self._notation
        if isinstance(notation, QuotedArguments):
            return self._rules.sequence(
                notation.opening, key or _ANY_KEY, notation.middle, self._nested(schema, 0), notation.suffix
            )
        return self._rules.one_of(self._tagged(notation, key, plain) for plain in self._typed(schema))

    def _typed(self, schema: Any) -> Iterator[Schema]:
        """Yield alternatives that have one type each, unless they are too intricate."""
        for plain in alternatives(schema, self._root):
            self._rules.charge(len(plain) + 100)
            if _INTRICATE & plain.keys() or isinstance(plain.get("type"), str):
                yield plain
            elif values := listed_values(plain):
                yield from (plain | {"type": kind} for kind in dict.fromkeys(map(type_of, values)))
            else:
                yield from (plain | {"type": kind} for kind in ([type_in(plain)] if type_in(plain) else _ANY_TYPE))

    def _tagged(self, notation: TaggedArguments, key: str | None, plain: Schema) -> Rule:
        rules, kind = self._rules, str(plain.get("type"))
        opening, middle = notation.typed_tags.get(kind, (notation.opening, notation.middle))
        tag = rules.sequence(opening, key or _ANY_KEY, middle)
        if key is None and KEY in notation.closing:
            before, _, after = notation.closing.partition(KEY)
            return rules.sequence(tag, rules.until(before), _ANY_KEY, after)
        closing = notation.closing.replace(KEY, key or "")
        if kind != "string" or _INTRICATE & plain.keys():
            return rules.sequence(tag, self._json(plain), closing)
        padding, mark, rest = closing.partition(closing.split()[0])
        return rules.sequence(tag, self._text(plain, padding, mark), rest)

    def _text(self, plain: Schema, padding: str, mark: str) -> Rule:
        """Return the rule for a string with no escapes, and the mark that ends it."""
        rules, limits = self._rules, _limits(plain)
        if rules.has_tokens(mark) or len(mark) == 1 or listed_values(plain) or string_pattern(plain):
            return rules.ended(f"({' & '.join([without(mark), *limits])})", padding + mark)
        if limits:  # llguidance runs out of fuel on a long count that it has to intersect with anything.
            return rules.lazy(f"{_counted(plain, padding, mark)} {quoted(padding)}? {quoted(mark)}")
        if not padding:
            return rules.until(mark)
        # Within a line, a text may spell the mark, unless a tag follows that would end it there when it is read.
        spelled = f'~({ANY_TEXT} {quoted(mark)} /\\s*/ "<" {ANY_TEXT})'
        return rules.ended(f"({without(padding + mark)} & {spelled})", padding + mark)

    def _json(self, plain: Schema) -> Rule:
        rule = self._rules.named(json_rule(standalone(plain, self._root)))
        words = _PYTHON_WORDS.get(str(plain.get("type"))) if len(plain) == 1 else None
        return self._rules.one_of([rule, Rule(words)]) if words else rule

    def _nested(self, schema: Any, depth: int) -> Rule:
        """Return the rule for a value in a notation that quotes strings. All references to a schema share it."""
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            schema = referenced(schema["$ref"], self._root) or schema
        schema = schema or True
        if (key := (id(schema), depth > 0)) not in self._nested_rules:
            self._nested_rules[key] = schema, (name := self._rules.reserve())
            options = [option for plain in self._typed(schema) for option in self._spellings(plain, depth)]
            self._rules.define(name, self._rules.one_of(options).lark)
        return self._nested_rules[key][1]

    def _spellings(self, plain: Schema, depth: int) -> Iterator[Rule]:
        notation = self._notation
        assert isinstance(notation, QuotedArguments)
        rules, kind, quote = self._rules, plain.get("type"), notation.closing
        if kind == "string" and quote and not _INTRICATE & plain.keys():
            if notation.has_escapes and quote == '"':
                yield self._json(plain)
                return
            if notation.own_quote:
                yield rules.sequence(quote, self._text(plain, "", quote))
            else:
                yield rules.sequence(quote, rules.ended(_within_quotes(notation, plain, is_nested=depth > 0), quote))
            if quote == "'":  # For a text with an apostrophe or an escape.
                yield self._json(plain)
        elif quote not in ("", '"') and depth < _MAX_DEPTH and (pieces := self._container(plain, depth + 1)):
            yield rules.sequence(*pieces)
        else:
            yield self._json(plain)

    def _container(self, plain: Schema, depth: int) -> list[Piece]:
        """Spell a list or an object in the template's own notation, or nothing if its schema is too demanding."""
        rules, keywords = self._rules, plain.keys() - {"type"}
        if plain.get("type") == "array" and keywords <= {"items", "minItems", "maxItems"}:
            least, most, items = plain.get("minItems", 0), plain.get("maxItems"), plain.get("items", True)
            if not (isinstance(items, dict) or items is True) or type(least) is not int or most in (0, 1):
                return []
            item = self._nested(items, depth)
            counts = f"{{{max(least - 1, 0)},{most - 1 if type(most) is int else ''}}}"
            some = rules.sequence(item, rules.repeated(_COMMA, item, counts=counts))
            return ["[", some if least else rules.optional(some), "]"]
        if plain.get("type") != "object" or not keywords <= {"properties", "required", "additionalProperties"}:
            return []
        if properties := self._properties(plain):
            if not all(re.fullmatch(r"[\w$@.\-]+", key) for key, _, _ in properties):
                return []
            members = [
                (rules.sequence(self._key(key), self._nested(own, depth)), must) for key, own, must in properties
            ]
            return ["{", self._members(members, _COMMA), "}"]
        if (values := plain.get("additionalProperties", True)) is False:
            return ["{", "}"]
        entry = rules.sequence(self._key(None), self._nested(values, depth))
        return ["{", rules.optional(entry, rules.repeated(_COMMA, entry)), "}"]

    def _key(self, key: str | None) -> Rule:
        """Return the rule for a key within an object, and its colon. Only Python's notation quotes it."""
        name = _ANY_KEY.lark if key is None else quoted(key)
        if self._notation.closing != "'":
            return Rule(f'{name} ":"')
        spellings = (f"{quoted(quote)} {name} {quoted(quote)}" for quote in "'\"")
        return Rule(f"{self._rules.terminal(' | '.join(spellings)).lark} /: ?/")


def _within_quotes(notation: QuotedArguments, plain: Schema, *, is_nested: bool) -> str:
    """Return the terminal for the text between Python's quotes, such that reading ends it where the grammar does."""
    quote, limits = notation.closing, _limits(plain)
    if not (notation.has_escapes or is_nested):
        allowed = f"/([^{quote}]|{quote} ?[a-zA-Z0-9])*/"
    elif limits:  # They count characters as they are read, so there may be no escapes.
        allowed = rf"/[^{quote}\\]*/"
    else:
        allowed = rf"""/([^{quote}\\]|\\[nrt'"\\])*/"""
    return f"({' & '.join([allowed, *limits])})"


def _limits(plain: Schema) -> list[str]:
    """Return a terminal for each thing that the schema asks of a string."""
    limits = []
    if (values := listed_values(plain)) is not None:
        limits.append(f"({' | '.join(quoted(text) for text in values if isinstance(text, str))})")
    if "minLength" in plain or "maxLength" in plain:
        limits.append(regex_rule(f"(?s:.{{{plain.get('minLength', 0)},{plain.get('maxLength', '')}}})"))
    if pattern := string_pattern(plain):
        before = "" if "^" in pattern.replace("[^", "") else ANY_TEXT
        limits.append(f"({before} {regex_rule(pattern)} {'' if '$' in pattern else ANY_TEXT})")
    return limits


def _counted(plain: Schema, padding: str, mark: str) -> str:
    """Return the terminal for a string of the schema's length, in which the mark cannot begin before the least."""
    least, most = (own if type(own := plain.get(key)) is int else None for key in ("minLength", "maxLength"))
    least = least or 0
    first, second, pad = ("".join(rf"\x{{{ord(one):x}}}" for one in text) for text in (mark[0], mark[1], padding))
    start, used = f"[^{first}]{{{least - 1}}}[^{first}{pad}]" if least else "", least  # The padding does not count.
    if least and (most is None or most >= 4 * (least + len(padding))):  # There is room to count a pair as one.
        start, used = f"({start}|([^{first}]|{first}[^{second}]){{{least + len(padding)}}})", 2 * (least + len(padding))
    return regex_rule(f"{start}(?s:.{{0,{'' if most is None else most - used}}})")
