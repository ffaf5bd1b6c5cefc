"""Encodes a text piece by piece, so that it is never held whole."""

from collections.abc import Iterable, Iterator

from kvport.text.tokenizers import Tokenizer

_MARGIN = 256  # Characters on each side of a cut, which is as far as a token's choice is taken to reach.
_TRIES = 32
_LONGEST_UNCUT = 1 << 20


def encode_in_pieces(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[int]:
    """Yield what `tokenizer.encode` gives for the joined pieces, without the tokens that it adds to every text.

    Text is cut only where a token ends whatever follows. It is encoded behind the end of the text before it, so that
    no tokenizer takes it for a new text.
    """
    lead = pending = ""
    for piece in pieces:
        pending += piece
        if cut := _clean_cut(pending, tokenizer):
            yield from _after(lead, pending[:cut], tokenizer)
            lead, pending = pending[cut - _MARGIN : cut], pending[cut:]
        elif len(pending) > _LONGEST_UNCUT:
            yield from _after(lead, pending, tokenizer)
            lead = pending = ""
    yield from _after(lead, pending, tokenizer)


def _after(lead: str, text: str, tokenizer: Tokenizer) -> list[int]:
    """Encode the text behind `lead`, and drop the lead's own tokens."""
    known = len(tokenizer.encode(lead, add_special_tokens=False))
    return tokenizer.encode(lead + text, add_special_tokens=False)[known:]


def _clean_cut(text: str, tokenizer: Tokenizer) -> int | None:
    """Find a place near the end where cutting the text changes no token before it."""
    last = len(text) - _MARGIN
    places = range(last, max(_MARGIN, last - 4 * _MARGIN), -1)
    word_ends = [place for place in places if text[place].isspace() and not text[place - 1].isspace()]
    for cut in (*word_ends[:_TRIES], *places[:_TRIES]):
        before = tokenizer.encode(text[cut - _MARGIN : cut], add_special_tokens=False)
        if tokenizer.encode(text[cut - _MARGIN : cut + _MARGIN], add_special_tokens=False)[: len(before)] == before:
            return cut
    return None
