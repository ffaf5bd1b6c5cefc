"""Compares what a chat template writes for sample messages, by atoms: whole tags, words and single characters."""

import re
from itertools import takewhile

_TAG = r"<[^<>\s]+>|\[/?[A-Z_][A-Z_ ]+\]"
_ATOM = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Split text into tags, such as `<|end|>` and `[CALLS]`, words and single characters."""
    return _ATOM.findall(text)


def first_atom(text: str) -> str:
    """Return the text's first atom that is not whitespace."""
    return "".join(atoms(text.strip())[:1])


def last_atom(text: str) -> str:
    """Return the text's last atom that is not whitespace."""
    return "".join(atoms(text.strip())[-1:])


def starts_with_tag(text: str) -> bool:
    """Return whether the first atom is a tag."""
    return len(atom := first_atom(text)) > 1 and atom[0] in "<["


def common_start(one: str, other: str) -> str:
    """Return the whole atoms that both texts begin with."""
    return "".join(_common(atoms(one), atoms(other)))


def after_common_start(text: str, other: str) -> str:
    """Return what is left of `text` after the start that it shares with `other`, whatever their whitespace."""
    end, others = 0, iter(atoms(other))
    for found in _ATOM.finditer(text):
        if not found[0].isspace():
            if found[0] != next((atom for atom in others if not atom.isspace()), None):
                break
            end = found.end()
    return text[end:]


def common_end(one: str, other: str) -> str:
    """Return the whole atoms that both texts end with."""
    return "".join(reversed(_common(atoms(one)[::-1], atoms(other)[::-1])))


def _common(one: list[str], other: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def squashed(text: str) -> str:
    """Return the text without its whitespace, with which models are free."""
    return "".join(text.split())
