"""Defines the interface of all tokenizers. Decoding goes through bytes, as a character may span several tokens."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from types import MappingProxyType

from kvport_common.errors import KvportError

LONGEST_CHARACTER = 4  # In UTF-8 bytes, and so in tokens.


def checked_text(text: str) -> str:
    """Return the text, and refuse anything but a string of valid Unicode."""
    if not isinstance(text, str):
        raise KvportError(f"Only text can be encoded, and this is a {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise KvportError(f"The text is not valid Unicode at character {error.start + 1}. Use UTF-8.") from error
    return text


@contextmanager
def library_errors() -> Iterator[None]:
    """Report a tokenizer library's failure on a text, such as a regex that gives up on a million spaces."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # A panic in Rust is no `Exception`.
        raise KvportError(f"The model's tokenizer cannot encode this text ({error}). Reword it.") from error


class Tokenizer(ABC):
    """Turns text into token ids and back. It never changes once built, so threads may share it."""

    size: int | None
    """How many ids it has; None when ids go in and out as they are."""
    special_ids: frozenset[int] = frozenset()
    """Ids that mark something, such as the end of a text, and are not text themselves."""
    whole_tokens: Mapping[str, int] = MappingProxyType({})
    """The spellings that `encode` reads as one token wherever they stand."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encode a text. `add_special_tokens` adds what the original adds to every text, such as a start token."""
        return self._encode(checked_text(text), add_special_tokens)

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that goes on from other text: with no start token, and no space put in front."""
        return self.encode(text, add_special_tokens=False)

    def encode_parts(self, parts: Sequence[str | int], markers: frozenset[int]) -> list[int]:
        """Encode a text whose `markers` are given as ids. Wherever a part spells one, it is plain text."""
        return [token for part in parts for token in ([part] if isinstance(part, int) else self._plain(part))]

    def _plain(self, text: str) -> list[int]:
        return self.encode(text, add_special_tokens=False)

    @property
    def prefix_ids(self) -> list[int]:
        """What `encode` puts before every text: a start token, or nothing."""
        return self.encode("")

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of the ids."""
        decoder = self.stream()
        return "".join(map(decoder.push, ids)) + decoder.flush()

    def stream(self, prompt_ids: Sequence[int] = ()) -> "StreamDecoder":
        """Make a decoder whose pieces join to the text that new ids add after the prompt."""
        decoder = StreamDecoder(self)
        with_text = (token for token in reversed(prompt_ids) if self.token_bytes(int(token)))
        for token in reversed(list(islice(with_text, LONGEST_CHARACTER))):
            decoder.push(token)
        return decoder

    def label(self, token: int) -> str:
        """Return one token's own text. A part of a character shows as \\xNN, and an id with no text as <id>."""
        return self.token_bytes(int(token)).decode(errors="backslashreplace") or self._name(int(token)) or f"<{token}>"

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """Return what the token adds in the middle of a text: nothing if it is silent, or past the last id."""

    @abstractmethod
    def tokenizer_json(self) -> str:
        """Write an equivalent tokenizer.json, for other runtimes."""

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        """Return what the token adds after another, or at the start of a text, where some kinds drop a space."""
        return self.token_bytes(token)

    def _name(self, token: int) -> str | None:
        """Return the name of a token that has no text."""
        return None


class StreamDecoder:
    """Decodes one sequence token by token. It holds back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._previous: int | None = None
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """Take the next token, and return the characters that it completes."""
        token = int(token)
        if not self._tokenizer.token_bytes(token):
            return ""
        data = self._tokenizer.bytes_after(self._previous, token)
        self._previous = token
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Return the end of the text: U+FFFD if it stops inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
