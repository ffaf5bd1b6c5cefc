"""Translates JSON schemas, regular expressions and choices to grammars in llguidance's form of Lark."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from llguidance import LLMatcher, regex_to_lark

from kvport.settings import MAX_GRAMMAR_CHARACTERS, Settings
from kvport.text.constraints.limits import OverLimitError, check_limits, on_large_stack
from kvport.text.constraints.rewriting import make_enforceable
from kvport.text.constraints.schemas import Schema, subschemas
from kvport.text.tokenizers.base import checked_text
from kvport_common.errors import KvportError

# Forcing would need the tokenizer's own encoding, and a token that is forced has to be run all the same.
HEADER = '%llguidance {"no_forcing": true}\n'
# One line with optional spaces: where any whitespace is allowed, a small model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LAYOUT |= {"json_allow_general_unicode_escapes": True}  # Or else "\u00e9" would be forced into a control character.
_PATTERNS_TRIED = 20


class Grammar(NamedTuple):
    """A grammar's text, and the JSON schema that it was made from, if any."""

    lark: str
    name: str
    """What the user gave, for messages."""
    schema: Schema | None = None

    def source(self) -> str:
        """Return the text to give llguidance, once it is known to be within the limits."""
        try:
            check_limits(HEADER + checked_text(self.lark))
        except OverLimitError as error:
            raise KvportError(f"The {self.name} {error}. Split or simplify it.") from None
        return HEADER + self.lark

    def error(self) -> str | None:
        """Return llguidance's message if the grammar does not compile."""
        text = self.source()
        failed, messages = on_large_stack(lambda: LLMatcher.validate_grammar_with_warnings(text))
        return messages[0] if failed else None

    def require_usable(self) -> None:
        """Raise unless the grammar compiles."""
        if error := self.error():
            raise self.failure("used", error)

    def failure(self, verb: str, error: str) -> KvportError:
        """Word an error of llguidance's as "The grammar cannot be `verb`"."""
        cause = (_bad_pattern(self.schema, error) if self.schema and verb == "used" else None) or _cause(error)
        return KvportError(f"The {self.name} cannot be {verb}: {cause}. Correct or simplify it.")


def grammar_of(settings: Settings) -> Grammar:
    """Return the grammar of settings that have a constraint."""
    if settings.json_schema is not None:
        return _schema_grammar(settings.json_schema, "JSON schema")
    if settings.regex is not None:
        return Grammar(f"start: {regex_rule(settings.regex)}", "regex")
    if settings.choices is not None:
        return Grammar(f"start: CHOICE\nCHOICE: {one_of(settings.choices)}", "list of choices")
    assert settings.grammar is not None
    return Grammar(settings.grammar, "grammar")


def one_of(texts: Iterable[str]) -> str:
    """Return the terminal that matches exactly one of the texts."""
    return " | ".join(map(json.dumps, texts))


def enforceable(schema: Schema) -> Schema:
    """Return a copy of the schema in the form that llguidance takes."""
    copy: Schema = json.loads(_as_text(schema, allow_nan=True))
    make_enforceable(copy)
    return copy


def json_rule(schema: Schema) -> str:
    """Return the rule for one line of JSON that fits a schema from `enforceable`."""
    return f"%json {_as_text({'x-guidance': _LAYOUT, **schema}, allow_nan=False)}"


def _as_text(schema: Schema, *, allow_nan: bool) -> str:
    """Write a schema as JSON, and stop as soon as it passes the limit on size."""
    pieces, length = [], 0
    try:
        for piece in json.JSONEncoder(allow_nan=allow_nan).iterencode(schema):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_GRAMMAR_CHARACTERS:
                raise KvportError(
                    f"The JSON schema is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters. Shorten it."
                )
    except (TypeError, ValueError, RecursionError) as error:
        raise KvportError(f"The JSON schema must be plain JSON data: {error}.") from error
    return "".join(pieces)


def require_usable(schema: Schema, name: str) -> None:
    """Refuse a schema that does not compile, by its own name. In a larger grammar it could not be traced."""
    _schema_grammar(schema, name).require_usable()


def require_all_usable(schemas: Mapping[str, Schema]) -> None:
    """Refuse the first named schema that does not compile. They are tried together first, in one trial."""
    _as_text(dict(schemas), allow_nan=True)
    rules = [f"schema{n}: {json_rule(enforceable(schema))}" for n, schema in enumerate(schemas.values())]
    start = " ".join(f"schema{n}" for n in range(len(rules)))
    if rules and Grammar("\n".join([f"start: {start}", *rules]), "set of tools").error():
        for name, schema in schemas.items():
            require_usable(schema, name)


def _schema_grammar(schema: Schema, name: str) -> Grammar:
    schema = enforceable(schema)
    return Grammar(f"start: {json_rule(schema)}", name, schema)


def regex_rule(pattern: str) -> str:
    """Return the terminal for a regex, in which digits and word characters are ASCII, as in a schema's patterns."""
    return f"/{regex_to_lark(checked_text(pattern), 'dw')}/"


def _bad_pattern(schema: Schema, failure: str) -> str | None:
    """Find the schema's pattern that does not compile, as llguidance does not say where it stands.

    Those that its message quotes are tried first.
    """
    places: dict[str, str] = {}
    for place, part in subschemas(schema):
        of_names = part.get("patternProperties")
        patterns = (part.get("pattern"), *(of_names if isinstance(of_names, dict) else ()))
        places |= {pattern: place or "its top level" for pattern in patterns if isinstance(pattern, str)}
    quoted = failure.partition(HEADER.strip())[0][:2000]
    for pattern in sorted(places, key=lambda pattern: pattern[:40] not in quoted)[:_PATTERNS_TRIED]:
        if error := Grammar(f"start: {regex_rule(pattern)}", "pattern").error():
            shown = pattern if len(pattern) <= 100 else reprlib.repr(pattern)
            return f"the pattern {shown} of {places[pattern]} does not compile ({_cause(error)})"
    return None


def _cause(error: str) -> str:
    """Pick the line of llguidance's message that says why. The rest quotes the grammar."""
    lines = error.strip().splitlines()
    line = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
    return line.rpartition("compile JSON schema: ")[2].rpartition("(in regex): ")[2][:200]
