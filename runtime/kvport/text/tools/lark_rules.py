"""Builds a grammar in llguidance's Lark from fixed text, in which special tokens stand as their ids."""

import json
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import NamedTuple

from kvport.settings import MAX_GRAMMAR_CHARACTERS
from kvport.text.chat.markers import Markers
from kvport_common.errors import KvportError

ANY_TEXT = "/(?s:.*)/"
SOME_TEXT = "/(?s:.+)/"
MAX_CHARACTERS = 4 * MAX_GRAMMAR_CHARACTERS
MAX_RULES = 20_000

_SOME_SPACE = r"/[ \n]{0,4}/"


class Rule(NamedTuple):
    """An expression in Lark, as opposed to a `str`, which is fixed text."""

    lark: str


Piece = str | Rule


def quoted(text: str) -> str:
    """Return the Lark literal of a text."""
    return json.dumps(text, ensure_ascii=True)


def without(mark: str) -> str:
    """Return the terminal for any text in which `mark` does not occur."""
    return f"({ANY_TEXT} & ~({ANY_TEXT} {quoted(mark)} {ANY_TEXT}))"


class LarkRules:
    """Collects the rules of one grammar, within limits on their number and size.

    llguidance's lexer takes the longest match and never goes back, so free text must end in a lazy terminal.
    """

    def __init__(self, markers: Markers, end_ids: Collection[int]) -> None:
        self._markers, self._end_ids = markers, end_ids
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = self._length = 0

    def text(self, start: Rule) -> str:
        """Return the whole grammar, with this start rule."""
        return "\n".join([f"start: {start.lark}", *self._lines])

    def reserve(self) -> Rule:
        """Return the name of a rule that `define` gives its body later, so that the body may refer to it."""
        self._count += 1
        return Rule(f"part{self._count}")

    def define(self, name: Rule, body: str, attribute: str = "") -> Rule:
        """Give a reserved name its body."""
        self.charge(len(body))
        self._lines.append(f"{name.lark}{attribute}: {body}")
        return name

    def charge(self, characters: int) -> None:
        """Count work towards the limits, and refuse the grammar once it is over them."""
        self._length += characters
        if self._length > MAX_CHARACTERS or self._count > MAX_RULES:
            raise KvportError(
                f"The grammar for these tools is over the limit of {MAX_RULES:,} rules or {MAX_CHARACTERS:,} "
                "characters. Offer fewer tools, or simplify their schemas."
            )

    def named(self, body: str, attribute: str = "") -> Rule:
        """Return the name of a rule with this body. Some bodies, such as a schema, must stand alone."""
        if (body, attribute) in self._names:
            self.charge(len(body))
        else:
            self._names[body, attribute] = self.define(self.reserve(), body, attribute).lark
        return Rule(self._names[body, attribute])

    def lazy(self, terminal: str) -> Rule:
        """Return a terminal that ends as soon as it matches, also where free text could go on."""
        return self.named(terminal, "[lazy]")

    def terminal(self, body: str) -> Rule:
        """Define a terminal, and return its name."""
        self._count += 1
        return self.define(Rule(f"PART{self._count}"), body)

    def sequence(self, *pieces: Piece, lazy_start: bool = False) -> Rule:
        """Join pieces. A text ends before any end token, which the constraint itself allows once all is written.

        With `lazy_start`, the first text may follow whitespace, and wins over free text that begins in the same way.
        """
        parts: list[str] = []
        for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            if not is_text:
                parts += [piece.lark for piece in run if isinstance(piece, Rule)]
                continue
            split = self._split("".join(piece for piece in run if isinstance(piece, str)))
            for part in split:
                if lazy_start and not parts and isinstance(part, str):
                    spaced = f"{_SOME_SPACE} {quoted(part)}"
                    parts.append((self.lazy(spaced) if len(split) == 1 else self.terminal(spaced)).lark)
                else:
                    parts.append(_spelling(part))
        return Rule(" ".join(filter(None, parts)))

    def one_of(self, options: Iterable[Rule]) -> Rule:
        """Return the rule for any one of the options."""
        return self.named(" | ".join(dict.fromkeys(option.lark or '""' for option in options)))

    def optional(self, *pieces: Piece) -> Rule:
        """Return the rule for the pieces or nothing."""
        return Rule(f"({lark})?" if (lark := self.sequence(*pieces).lark) else "")

    def repeated(self, *pieces: Piece, counts: str = "*") -> Rule:
        """Return the rule for the pieces, as many times as the quantifier `counts` says."""
        return Rule(f"({lark}){counts}" if (lark := self.sequence(*pieces).lark) else "")

    def until(self, mark: str) -> Rule:
        """Return the rule for any text up to and with the first `mark`, as special tokens or spelled out."""
        spelled = self.lazy(f"{ANY_TEXT} {quoted(mark)}")
        return self.one_of([spelled, self.ended(ANY_TEXT, mark)]) if self.has_tokens(mark) else spelled

    def ended(self, terminal: str, mark: str) -> Rule:
        """Return the rule for the terminal and then `mark`, which the terminal cannot hold."""
        first, *rest = self._split(mark) or [""]
        if isinstance(first, int):
            return Rule(" ".join([self.terminal(terminal).lark, *map(_spelling, (first, *rest))]))
        return Rule(" ".join([self.terminal(f"{terminal} {quoted(first)}").lark, *map(_spelling, rest)]))

    def any_special_token(self, but: str = "") -> Rule:
        """Return the rule for one special token, other than an end token or one in `but`."""
        ids = sorted(self._markers.ids.difference(self._end_ids, self._split(but)))
        runs = [[token for _, token in run] for _, run in groupby(enumerate(ids), key=lambda pair: pair[1] - pair[0])]
        return Rule(f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if runs else "")

    def has_tokens(self, text: str) -> bool:
        """Return whether the text spells a special token."""
        return any(isinstance(part, int) for part in self._markers.split(text))

    def ends_turn(self, text: str) -> bool:
        """Return whether the text spells an end token."""
        return any(part in self._end_ids for part in self._markers.split(text))

    def _split(self, text: str) -> list[str | int]:
        parts: list[str | int] = []
        for part in self._markers.split(text):
            if part in self._end_ids:
                break
            parts += [part] if part != "" else []
        return parts


def _spelling(part: str | int) -> str:
    return quoted(part) if isinstance(part, str) else f"<[{part}]>"
