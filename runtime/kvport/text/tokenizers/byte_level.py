"""Handles byte-level BPE as a tokenizer.json spells it: each byte as one printable character."""

from collections.abc import Mapping

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
CHARACTERS = {byte: chr(byte) for byte in _PRINTABLE} | {byte: chr(256 + n) for n, byte in enumerate(_SHIFTED)}
BYTES = {character: byte for byte, character in CHARACTERS.items()}


def spell(data: bytes) -> str:
    """Spell bytes in that alphabet."""
    return data.decode("latin-1").translate(CHARACTERS)


def unspell(token: str) -> bytes:
    """Return the bytes that a token spells. One from outside the alphabet stands for itself, as in the library."""
    return bytes(map(BYTES.__getitem__, token)) if BYTES.keys() >= set(token) else token.encode()


def byte_pair_json(ranks: Mapping[bytes, int], pattern: str | None, special: Mapping[str, int]) -> str:
    """Write the tokenizer.json that splits by `pattern`, then merges neighbours in the order of their ranks."""
    merges = [
        (spell(token[:cut]), spell(token[cut:]))
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    ids = {spell(token): rank for token, rank in ranks.items()} | dict(special)
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    if pattern is not None:
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return str(tokenizer.to_str())
