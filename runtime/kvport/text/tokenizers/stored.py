"""Defines the stored form of each kind of tokenizer. These records are part of the file format."""

from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from kvport.format.manifest import MAX_VOCABULARY, Frozen
from kvport.text.tokenizers.base import Tokenizer
from kvport.text.tokenizers.characters import CharacterTokenizer
from kvport.text.tokenizers.huggingface import HuggingFaceTokenizer
from kvport.text.tokenizers.ids import IdTokenizer
from kvport.text.tokenizers.ranks import RankTokenizer
from kvport.text.tokenizers.utf8 import ByteTokenizer
from kvport_common.errors import ModelFileError

MAX_CHARACTERS = 128 << 20
MAX_PIECES = 1 << 21

TokenId = Annotated[int, Field(ge=0, lt=MAX_VOCABULARY)]


class StoredIds(Frozen):
    """Stores the absence of a tokenizer."""

    kind: Literal["none"]

    def build(self) -> Tokenizer:
        return IdTokenizer()


class StoredBytes(Frozen):
    """Stores the tokenizer of UTF-8 bytes, which has no data."""

    kind: Literal["bytes"]

    def build(self) -> Tokenizer:
        return ByteTokenizer()


class StoredCharacters(Frozen):
    """Stores a character-level tokenizer as the text of each id."""

    kind: Literal["characters"]
    pieces: list[str] = Field(min_length=1, max_length=MAX_PIECES)
    aliases: dict[str, TokenId] = Field(default_factory=dict)
    unknown_id: TokenId | None = None
    prefix_ids: list[TokenId] = Field(default_factory=list)
    silent_ids: list[TokenId] = Field(default_factory=list)
    space_marker: str | None = Field(default=None, min_length=1)

    def build(self) -> Tokenizer:
        return CharacterTokenizer(
            self.pieces, self.aliases, self.unknown_id, self.prefix_ids, self.silent_ids, self.space_marker
        )


class StoredHuggingFace(Frozen):
    """Stores the text of a tokenizer.json."""

    kind: Literal["tokenizers"]
    text: str = Field(alias="json", max_length=MAX_CHARACTERS)
    silent_ids: list[TokenId] = Field(default_factory=list)

    def build(self) -> Tokenizer:
        return HuggingFaceTokenizer(self.text, self.silent_ids)


class StoredRanks(Frozen):
    """Stores a tiktoken encoding: its pattern, and its tokens in order of rank."""

    kind: Literal["tiktoken"]
    pattern: str = Field(max_length=1 << 16)
    tokens: str = Field(max_length=MAX_CHARACTERS)
    special_tokens: dict[str, TokenId] = Field(default_factory=dict)

    def build(self) -> Tokenizer:
        return RankTokenizer(self.pattern, self.tokens, self.special_tokens)


Stored = StoredIds | StoredBytes | StoredCharacters | StoredHuggingFace | StoredRanks
STORED: TypeAdapter[Stored] = TypeAdapter(Annotated[Stored, Field(discriminator="kind")])


def load_tokenizer(spec: dict[str, Any]) -> Tokenizer:
    """Build the tokenizer that `spec`, the manifest's `tokenizer` entry, describes."""
    try:
        return STORED.validate_python(spec).build()
    except ValidationError as error:
        first = error.errors()[0]
        raise _unusable(": ".join([*map(str, first["loc"][1:]), first["msg"]])) from error
    except ValueError as error:
        raise _unusable(str(error)) from error


def _unusable(cause: str) -> ModelFileError:
    return ModelFileError(f"The model's tokenizer is unusable ({cause[:300]}). Upgrade kvport, or export it again.")
