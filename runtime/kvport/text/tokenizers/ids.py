"""Stands in for the tokenizer of a model that has none."""

import re

from kvport.text.tokenizers.base import Tokenizer
from kvport_common.errors import KvportError


class IdTokenizer(Tokenizer):
    """Reads and writes the ids themselves as text, such as "5 17 2"."""

    size = None

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
        for word in words:
            if not re.fullmatch(r"[0-9]{1,18}", word):
                raise KvportError(
                    f"This model has no tokenizer, so a prompt is token ids such as '5 17 2', and {word[:40]!r} "
                    "is not one. To use text, export it again with --tokenizer."
                )
        return [int(word) for word in words]

    def token_bytes(self, token: int) -> bytes:
        return b" %d" % token

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        return b"%d" % token if previous is None else self.token_bytes(token)

    def label(self, token: int) -> str:
        return str(token)

    def tokenizer_json(self) -> str:
        raise KvportError("This model has no tokenizer, so it has no text. Export it again with --tokenizer.")
