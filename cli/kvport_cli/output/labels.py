"""A token's text in a form where every character can be seen."""

from collections.abc import Callable

_MARKS = {" ": "␣", "\n": "↵", "\t": "⇥"}


def visible(text: str, drawable: Callable[[str], bool] = str.isprintable) -> str:
    """Whitespace becomes a mark, and what cannot be drawn becomes its Python escape."""
    return "".join(_MARKS.get(character) or _drawn(character, drawable) for character in text)


def _drawn(character: str, drawable: Callable[[str], bool]) -> str:
    return character if drawable(character) else ascii(character)[1:-1]
