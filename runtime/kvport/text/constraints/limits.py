"""Checks a grammar against limits before llguidance, which is native code, compiles it in this process.

Its compiler recurses along references and can copy a schema exponentially often. So a grammar of a small and plain
kind passes at once, and any other must first compile in a child process with little time, memory and stack.
Patterns cost time while the text is written too, which no trial would show, so their size is always counted.
"""

import hashlib
import json
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, TypeVar

from kvport.text.constraints.schemas import ANNOTATIONS, Schema, listed, subschemas

# llguidance's time grows with the square of each of these.
MAX_OPTIONAL_PROPERTIES = 1000
MAX_MEMBERS = 5000
"""The properties of one object, or the branches of one `oneOf`."""
MAX_PATTERN_PARTS = 4000
"""The groups and repetitions of one pattern. Several patterns count by the root of the sum of their squares."""

MAX_COMPILE_SECONDS = 2
MAX_COMPILE_MIB = 256
_TRIAL_STACK = 32 << 20
_TRIAL_WALL_SECONDS = 30

_PLAIN_PARTS = 4000
_PLAIN_PATTERN_CHARACTERS = 2000
_FORMAT_PARTS = 21  # What a schema with a `format` is worth.
_APPLICATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "const", "enum"})

_LARK_PIECE = re.compile(
    r"""(?P<comment>(?:\#|//)[^\n]*)
    |(?P<string>"(?:\\.|[^"\\\n])*+(?:"i?)?)
    |(?P<regex>/(?:\\.|[^/\\])*+/?[imslux]*)
    |(?P<embedded>%(?:json|regex|llguidance)\s*)
    |(?P<token><[^<>\s]*+>)
    |(?P<terminal>_?[A-Z][_A-Z0-9-]*+)(?P<defined>[ \t]*+(?:\.\d++[ \t]*+)?:)?
    |(?P<rule>_?[a-z][_a-z0-9-]*+)
    |(?P<operator>[(\[?*+&]|[{~][\d\s,.]*+)""",
    re.VERBOSE | re.DOTALL,
)
_PATTERN_PART = re.compile(r"\\[pPxu]\{\w{0,40}\}|\\.|(\(\??|[?*+{])", re.DOTALL)
_IGNORING_CASE = re.compile(r"\(\?[a-zA-Z]{0,8}i|/[imslux]{0,8}i[imslux]{0,8}\Z")
_stack_size_lock = threading.Lock()

T = TypeVar("T")

grammar_owner: ContextVar[Hashable] = ContextVar("grammar owner", default=None)
"""The client whose grammars are being checked. A check that another client's spared would show in the time."""
_passed: set[tuple[Hashable, bytes]] = set()  # An agent sends the same tools with every request.
_MAX_PASSED = 4096


class OverLimitError(Exception):
    """A grammar is over a limit. The text says which, and completes the sentence "The grammar ..."."""


def check_limits(lark: str) -> None:
    """Raise `OverLimitError` unless the grammar is safe to compile by `on_large_stack`."""
    if (key := (grammar_owner.get(), hashlib.sha256(lark.encode()).digest())) in _passed:
        return
    size = _Size(lark)
    if sum(count**2 for count in size.pattern_parts()) > MAX_PATTERN_PARTS**2:
        raise OverLimitError(f"has patterns with over {MAX_PATTERN_PARTS:,} groups and repetitions, which is the limit")
    if not size.is_plain() and not _compiles_in_a_child(lark):
        raise OverLimitError(
            f"is too large or too deeply nested to compile within {MAX_COMPILE_SECONDS} seconds "
            f"and {MAX_COMPILE_MIB} MiB"
        )
    if len(_passed) >= _MAX_PASSED:
        _passed.clear()
    _passed.add(key)


def on_large_stack(function: Callable[[], T]) -> T:
    """Call the function on a thread with far more stack than the trial had. Only the pages that it uses are real."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:
            usual = threading.stack_size(2 * _TRIAL_STACK)
            try:
                future = pool.submit(function)
            finally:
                threading.stack_size(usual)
        return future.result()


def _compiles_in_a_child(lark: str) -> bool:
    """Whether the compiler ends by itself. A mistake in the grammar is left for the real compilation to report."""
    import llguidance

    limits = map(str, (MAX_COMPILE_SECONDS, MAX_COMPILE_MIB << 20, _TRIAL_STACK))
    script, packages = Path(__file__).with_name("trial.py"), Path(llguidance.__file__).parents[1]
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", str(script), str(packages), *limits],
            input=lark.encode(errors="replace"),
            capture_output=True,
            timeout=_TRIAL_WALL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False
    if not done.stdout:
        raise RuntimeError(f"The trial of a grammar did not start: {done.stderr.decode(errors='replace')[-300:]}")
    return done.returncode == 0


class _Size:
    """What a grammar in Lark holds, counted in one pass over its text."""

    def __init__(self, lark: str) -> None:
        self._parts = self._pattern_characters = 0
        self._is_unusual = False
        self._patterns: set[str] = set()
        self._terminal_parts: dict[str, int] = {}
        self._references: dict[str, list[str]] = {}
        terminal, position = "", 0
        while found := _LARK_PIECE.search(lark, position):
            position = found.end()
            self._parts += _weight(found)
            if found["defined"]:
                terminal = found["terminal"]
            elif found["rule"]:
                terminal = ""
            elif found["embedded"]:
                position = self._add_embedded(lark, found)
            elif found["regex"]:
                self._add_pattern(found["regex"], terminal)
            if terminal and not found["defined"]:
                is_part = found["operator"] or found["terminal"] or found["string"] == '""'
                own = 1 if is_part else _count_parts(found["regex"] or "")
                self._terminal_parts[terminal] = self._terminal_parts.get(terminal, 0) + own
                self._references.setdefault(terminal, []).extend(filter(None, [found["terminal"]]))

    def is_plain(self) -> bool:
        """Return whether the grammar is so small and ordinary that it needs no trial."""
        characters = self._pattern_characters + sum(map(len, self._patterns))
        return self._parts <= _PLAIN_PARTS and characters <= _PLAIN_PATTERN_CHARACTERS and not self._is_unusual

    def pattern_parts(self) -> Iterator[int]:
        """Yield the size of each pattern. A terminal is one pattern, with those that it names written out in it."""
        counts: dict[str, int] = {}
        try:
            for name in TopologicalSorter(self._references).static_order():
                named = sum(counts[other] for other in self._references.get(name, ()))
                counts[name] = min(self._terminal_parts.get(name, 0) + named, MAX_PATTERN_PARTS + 1)
        except CycleError:
            raise OverLimitError("has a terminal that refers to itself, which only a rule may") from None
        yield from counts.values()
        yield from map(_count_parts, self._patterns)

    def _add_pattern(self, pattern: str, terminal: str) -> None:
        self._is_unusual |= bool(_IGNORING_CASE.search(pattern))
        if terminal:
            self._pattern_characters += len(pattern)
        else:
            self._patterns.add(pattern)

    def _add_embedded(self, lark: str, keyword: re.Match[str]) -> int:
        """Count the JSON that follows the keyword, and return where it ends."""
        try:
            value, end = json.JSONDecoder().raw_decode(lark, keyword.end())
        except (ValueError, RecursionError):
            raise OverLimitError(f"has no valid JSON after {keyword[0].strip()}") from None
        self._is_unusual |= keyword[0].startswith("%regex")
        for place, schema in subschemas(value):
            _check_members(place, schema)
            self._parts += _FORMAT_PARTS if "format" in schema else 1
            self._parts += sum(len(own) for own in schema.values() if isinstance(own, list | dict))
            self._is_unusual |= _is_unusual(schema)
            of_names = schema.get("patternProperties")
            patterns = (schema.get("pattern"), *(of_names if isinstance(of_names, dict) else ()))
            for pattern in patterns:
                self._add_pattern(pattern if isinstance(pattern, str) else "", "")
        return end


def _weight(piece: re.Match[str]) -> int:
    """Return how many plain parts a piece of a grammar is worth. A counted repetition has rules for each digit."""
    if piece["operator"]:
        return 1 + 10 * (len(piece[0]) - 1)
    return 1 + len(piece["string"] or "") // 8


def _count_parts(pattern: str) -> int:
    return sum(map(bool, _PATTERN_PART.findall(pattern)))


def _is_unusual(schema: Schema) -> bool:
    """Return whether llguidance has to intersect parts of this schema, or build rules from nested data."""
    keywords = schema.keys() - ANNOTATIONS - {"x-guidance"}
    if any(isinstance(value, dict | list) for value in (schema.get("const"), *listed(schema, "enum"))):
        return True
    if keywords in ({"type", "enum"}, {"type", "const"}):
        return False
    return bool(keywords & {"allOf", "oneOf", "patternProperties"} or (keywords & _APPLICATORS and len(keywords) > 1))


def _check_members(place: str, schema: dict[str, Any]) -> None:
    properties, required, branches = (
        value if isinstance(value := schema.get(keyword), dict | list) else ()
        for keyword in ("properties", "required", "oneOf")
    )
    for count, limit, what in (
        (len(properties) - len(required), MAX_OPTIONAL_PROPERTIES, "optional properties"),
        (max(len(properties), len(required)), MAX_MEMBERS, "properties"),
        (len(branches), MAX_MEMBERS, "branches of oneOf"),
    ):
        if count > limit:
            raise OverLimitError(f"has {count:,} {what} in {place or 'its top level'}, over the limit of {limit:,}")
