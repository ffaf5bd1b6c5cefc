"""Makes vocabularies that read a prompt one character at a time."""

from collections.abc import Mapping
from typing import Any

from kvport_common.errors import KvportError
from kvport_models.results import Vocabulary

MAX_PIECES = 1 << 21
SURROGATES = range(0xD800, 0xE000)


def from_tables(ids: Mapping[str, int], pieces: Mapping[int, str], origin: str, **fields: Any) -> Vocabulary:
    """Make a vocabulary in which `ids` encodes and `pieces` decodes.

    Only the ids that `pieces` does not imply are stored.
    """
    numbers = [*pieces, *ids.values()]
    if not pieces or not all(type(number) is int and 0 <= number < MAX_PIECES for number in numbers):
        raise KvportError(f"{origin} must list its symbols with whole-number ids from 0 to {MAX_PIECES - 1:,}.")
    listed = [_storable(pieces.get(number, "")) for number in range(max(numbers) + 1)]
    implied = {piece: number for number, piece in enumerate(listed)}
    aliases = {
        symbol: number
        for symbol, number in ids.items()
        if len(symbol) == 1 and ord(symbol) not in SURROGATES and implied.get(symbol) != number
    }
    spec = {"kind": "characters", "pieces": listed, **({"aliases": aliases} if aliases else {}), **fields}
    return Vocabulary(spec, len(listed), origin)


def code_points(size: int) -> Vocabulary:
    """Make a vocabulary in which a character's id is its code point, or 0 where that is `size` or more."""
    pieces = {number: chr(number) for number in range(min(size, 0x110000)) if number not in SURROGATES}
    return from_tables({}, pieces, f"code points below {size}", unknown_id=0)


def from_list(symbols: object, origin: str) -> Vocabulary:
    """Read CogNet's older tokenizer_v3.json: an id is an index, and an unlisted character is a space."""
    if not isinstance(symbols, list) or not all(isinstance(symbol, str) for symbol in symbols):
        raise KvportError(f"'chars' in {origin} must be a list of characters.")
    ids = {symbol: number for number, symbol in enumerate(symbols)}
    return from_tables(ids, dict(enumerate(symbols)), origin, unknown_id=ids.get(" "))


def from_code_point_table(table: Any, origin: str) -> Vocabulary:
    """Read CogNet-1B's tokenizer_v3.json: keys are decimal code points, and the first four ids are special."""
    pad, unknown, start, end = range(4)
    try:
        ids = {chr(int(code)): number for code, number in table.items()}
        pieces = {number: symbol for symbol, number in ids.items()}
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise KvportError(f"'char_to_id' in {origin} must map decimal code points to ids ({error}).") from error
    pieces |= {pad: "[PAD]", unknown: "\x01", start: "[BOS]", end: "[EOS]"}
    vocabulary = from_tables(ids, pieces, origin, unknown_id=unknown, prefix_ids=[start], silent_ids=[pad, start, end])
    vocabulary.start_ids, vocabulary.eos_ids = [start], [end]
    return vocabulary


def _storable(piece: str) -> str:
    """Replace the lone surrogates that `surrogateescape` leaves, which JSON in UTF-8 cannot hold."""
    return "".join("\ufffd" if ord(character) in SURROGATES else character for character in piece)
