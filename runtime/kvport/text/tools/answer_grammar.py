"""Builds the grammar of a whole answer: thinking, which is free, and then text, constrained text or calls."""

import re
from collections.abc import Mapping

from kvport.text.answer import AnswerForm
from kvport.text.chat.atoms import squashed
from kvport.text.constraints.grammar import enforceable, json_rule, regex_rule
from kvport.text.constraints.schemas import Schema, listed, properties_of
from kvport.text.tools.argument_grammar import ArgumentGrammar
from kvport.text.tools.lark_rules import ANY_TEXT, SOME_TEXT, LarkRules, Piece, Rule, quoted
from kvport.text.tools.syntax import CallId, CallNumber, FixedText, HeaderEnd, JsonArguments, JsonCall, ToolName

HeldTools = Mapping[str, Schema | None]
"""Each tool's name and the schema that its calls are held to, or None where any arguments will do."""

_SPACE = Rule(r"/[ \n]{1,4}/?")
_GAP = r"[ \n]{0,12}"
_OPEN_KEYWORDS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "propertyNames"})


def answer_grammar(rules: LarkRules, form: AnswerForm, tools: HeldTools, *, text: Rule | None, may_talk: bool) -> str:
    """Return a grammar of calls to the tools, or else of `text`. With `may_talk`, of any text and then any calls."""
    options = []
    if text is not None:
        options.append(rules.sequence(_header(rules, form), text))
    if form.calls and tools:
        calls = _Calls(rules, form, tools, beside_text=may_talk)
        options += [calls.from_start(), *([_text_and_calls(rules, form, calls)] if may_talk else [])]
    answer = rules.one_of(options)
    if not form.thinking:
        return rules.text(answer)
    thought = rules.sequence(rules.until(form.thinking.closing), _SPACE, answer)
    if form.thinking_open:
        return rules.text(thought)
    opening = rules.sequence(form.thinking.opening, lazy_start=True)
    space = _SPACE if rules.has_tokens(form.thinking.opening) else ""
    return rules.text(rules.one_of([answer, rules.sequence(space, opening, thought)]))


def _header(rules: LarkRules, form: AnswerForm) -> Rule:
    return rules.optional(rules.sequence(form.framing.header, lazy_start=True))


def _text_and_calls(rules: LarkRules, form: AnswerForm, calls: "_Calls") -> Rule:
    """Return the rule for free text, which ends where a call opens."""
    assert form.calls
    first = SOME_TEXT
    if form.calls.is_bare and isinstance(part := form.calls.parts[0], JsonCall):
        # An object that names its tool last, or in Python's quotes, would be read as a call that no schema held.
        keys = "|".join(map(re.escape, part.arguments_keys))
        first += " & ~" + regex_rule(rf'(?s:\s*\[?\s*\{{\s*("({keys})"|\x27|{re.escape(part.name_key)}\s*:).*)')
    options = [rules.optional(rules.terminal(first))]
    if form.calls.trigger:
        options.append(rules.sequence(rules.until(form.calls.trigger), calls.after_trigger()))
    for ending in form.framing.endings:
        if not rules.ends_turn(ending):
            options.append(rules.sequence(rules.ended(ANY_TEXT, ending), rules.optional(calls.from_start())))
    headers = [_header(rules, form)]
    if header := form.calls.header:
        headers.append(rules.sequence(header.channel, header.body))
    return rules.sequence(rules.one_of(headers), rules.one_of(options))


class _Calls:
    """The rules for the calls of one turn."""

    def __init__(self, rules: LarkRules, answer: AnswerForm, tools: HeldTools, *, beside_text: bool) -> None:
        assert answer.calls
        form, several = answer.calls, answer.several
        self._rules, self._form, self._beside_text = rules, form, beside_text
        self._calls = {name: self._pieces(name, schema) for name, schema in tools.items()}
        self._call = rules.one_of(rules.sequence(*call) for call in self._calls.values())
        more = rules.repeated(form.between, self._call) if several and form.between is not None else Rule("")
        # A model that has written the newline before its end token must not be left with only another call to write.
        tails = [form.tail + space + end for space in ("", " ", "\n", "\n\n") for end in ("", answer.end_text or "")]
        self._rest = rules.sequence(more, rules.one_of(map(rules.sequence, tails)))

    def from_start(self) -> Rule:
        """Return the rule for calls that begin a message."""
        rules, form = self._rules, self._form
        if form.header:
            opening = rules.one_of(
                rules.sequence(before, form.head, lazy_start=True) for before in ("", " ", f"{form.header.channel} ")
            )
            return rules.sequence(opening, self._call, self._rest)
        if not form.is_bare:
            mark = form.trigger or ""
            return rules.sequence(rules.sequence(mark, lazy_start=True), self.after_trigger())
        # With no mark, it is a tool's name that tells a call from text.
        first = rules.one_of(self._bare(name, call) for name, call in self._calls.items())
        has_tag = self._beside_text and isinstance(form.parts[0], JsonCall)
        return rules.sequence(rules.optional(rules.any_special_token()) if has_tag else "", first, self._rest)

    def after_trigger(self) -> Rule:
        """Return the rule for calls whose opening mark has been written."""
        form = self._form
        opening = form.after_text + form.head if form.is_bare else form.head
        return self._rules.sequence(opening.partition(form.trigger or "")[2], self._call, self._rest)

    def _bare(self, name: str, call: list[Piece]) -> Rule:
        rules, head = self._rules, self._form.head
        if not (self._beside_text and isinstance(part := self._form.parts[0], JsonCall)):
            return rules.sequence(head, *call, lazy_start=self._beside_text or self._form.is_in_header)
        opening = "".join(f"{re.escape(character)}{_GAP}" for character in squashed(head)) + _json_opening(part, name)
        return rules.sequence(rules.lazy(regex_rule(_GAP + opening)), *call[1:])

    def _pieces(self, name: str, schema: Schema | None) -> list[Piece]:
        rules, pieces = self._rules, list[Piece]()
        held = None if schema is None else enforceable(_closed(schema))
        for part in self._form.parts:
            match part:
                case FixedText(text):
                    pieces.append(text)
                case ToolName():
                    pieces.append(name)
                case CallId(label):
                    pieces.append(rules.optional(label, Rule(r"/[a-zA-Z0-9_\-]{1,40}/")))
                case CallNumber():
                    pieces.append(Rule("/[0-9]{1,4}/"))
                case HeaderEnd(channel, rest, body):
                    other = rules.optional(rules.any_special_token(but=body))
                    moved = rules.sequence(rules.optional(" "), other, rules.optional(rest.strip()))
                    pieces += [rules.one_of([rules.sequence(channel + rest), moved]), body]
                case JsonArguments():
                    pieces.append(self._json(held))
                case JsonCall():
                    pieces += self._json_call(part, name, held)
                case _:
                    pieces.append(ArgumentGrammar(rules, part, held).rule(name))
        return pieces

    def _json(self, schema: Schema | None) -> Rule:
        return self._rules.named(json_rule(schema or {"type": "object"}))

    def _json_call(self, part: JsonCall, name: str, schema: Schema | None) -> list[Piece]:
        """Spell a call's object with the terminals that a schema's has, so that the answer may also be such JSON."""
        rules, gap = self._rules, Rule(r"/[ \n]{1,12}/?")
        comma, colon, other = Rule(f"/, ?/ {gap.lark}"), Rule("/: ?/"), Rule("")
        if part.other_keys:
            keys = rules.one_of(Rule(quoted(quoted(key))) for key in part.other_keys)
            other = rules.sequence(keys, colon, Rule(r'/"[a-zA-Z0-9_\-]{1,40}"/'))
        before, after = (rules.optional(*pair) if other.lark else other for pair in ((other, comma), (comma, other)))
        opening = rules.sequence("{", gap, before, quoted(part.name_key), colon, quoted(name))
        return [opening, comma, quoted(part.arguments_key), colon, self._json(schema), after, gap, "}"]


def _json_opening(part: JsonCall, name: str) -> str:
    """Return a regex for a call's object up to the end of the tool's name, which other short members may precede."""
    other = rf'"\w{{1,20}}": ?"[\w\-]{{1,40}}",{_GAP}'
    return rf'\{{{_GAP}({other})*"{re.escape(part.name_key)}" ?: ?"{re.escape(name)}"'


def _closed(schema: Schema) -> Schema:
    """Return an object's schema that allows no property beyond those it lists, unless it says that there may be."""
    is_listed = all(isinstance(key, str) and key in properties_of(schema) for key in listed(schema, "required"))
    if _OPEN_KEYWORDS & schema.keys() or not is_listed:
        return {"type": "object", **schema}
    return {"type": "object", "additionalProperties": False, **schema}
