"""Implements a character-level tokenizer."""

import tokenizers
from tokenizers import decoders, models, normalizers, processors

from kvport.text.tokenizers.base import Tokenizer
from kvport_common.errors import KvportError

SUFFIX = "\ue000"  # A private-use character. With the id after it, it makes a repeated piece's name unique.


class CharacterTokenizer(Tokenizer):
    """Encodes one character at a time. The pieces that it decodes to may be longer."""

    def __init__(
        self,
        pieces: list[str],
        aliases: dict[str, int],
        unknown_id: int | None,
        prefix_ids: list[int],
        silent_ids: list[int],
        space_marker: str | None,
    ) -> None:
        if max([unknown_id or 0, *aliases.values(), *prefix_ids, *silent_ids]) >= len(pieces):
            raise ValueError("it uses an id that has no piece")
        self.size = len(pieces)
        self.special_ids = frozenset(silent_ids)
        self._pieces, self._aliases, self._space_marker = pieces, aliases, space_marker
        self._unknown_id, self._prefix_ids = unknown_id, prefix_ids
        self._ids = {piece: token for token, piece in enumerate(pieces)} | aliases
        self._bytes = {
            token: (piece.replace(space_marker, " ") if space_marker else piece).encode()
            for token, piece in enumerate(pieces)
            if token not in self.special_ids
        }

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = [*self._prefix_ids] if add_special_tokens else []
        for character in text:
            token = self._ids.get(character, self._unknown_id)
            if token is None:
                raise self._unknown(character)
            ids.append(token)
        return ids

    def _unknown(self, character: str) -> KvportError:
        known = "".join(sorted(piece for piece in self._ids if len(piece) == 1))
        more = "..." if len(known) > 150 else ""
        return KvportError(
            f"The character {character!r} (U+{ord(character):04X}) is not in this model's vocabulary. "
            f"Leave it out, or use one of the {len(known)} that are: {known[:150]!r}{more}"
        )

    def token_bytes(self, token: int) -> bytes:
        return self._bytes.get(token, b"")

    def _name(self, token: int) -> str | None:
        return self._pieces[token] if token in self.special_ids else None

    def tokenizer_json(self) -> str:
        """Write it as byte-pair encoding with no merges, which is one token for each character."""
        names = self._unique_names()
        unknown = None if self._unknown_id is None else names[self._unknown_id]
        tokenizer = tokenizers.Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [], unk_token=unknown))
        if renamed := {alias: names[token] for alias, token in self._aliases.items() if len(names[token]) == 1}:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(*pair) for pair in renamed.items()])
        tokenizer.decoder = self._decoder(names)
        # onnxruntime-genai respells text as bytes before it looks in the vocabulary, but not for added tokens.
        tokenizer.add_tokens([name for name in names if len(name) == 1])
        tokenizer.add_special_tokens([names[token] for token in sorted(self.special_ids)])
        if prefix := [(names[token], token) for token in self._prefix_ids]:
            template = [*(name for name, _ in prefix), "$A"]
            tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=prefix)
        return str(tokenizer.to_str())

    def _unique_names(self) -> list[str]:
        owners = {piece: token for token, piece in enumerate(self._pieces)}
        owners |= {alias: token for alias, token in self._aliases.items() if self._pieces[token] == alias}
        return [
            piece if piece and owners[piece] == token else f"{piece}{SUFFIX}{token}"
            for token, piece in enumerate(self._pieces)
        ]

    def _decoder(self, names: list[str]) -> decoders.Decoder:
        steps = [decoders.Replace(tokenizers.Regex(SUFFIX + r"\d+"), "")] if names != self._pieces else []
        if self._space_marker:
            steps.append(decoders.Replace(self._space_marker, " "))
        return decoders.Sequence([*steps, decoders.Fuse()])
