"""Finds a chat's markers, the special tokens that frame its turns, and keeps a user's text from forging them.

    user: "a<end>b"  ->  hidden: "a91..0791..b"  ->  rendered: "<user>a91..0791..b<end>"  ->  [USER, "a<end>b", END]

The digits stand in for the spelling while the template runs. They survive `tojson`, `trim` and changes of case.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from kvport.format.manifest import Manifest
from kvport.settings import MAX_STOP_LENGTH, Settings
from kvport.text.chat.template import ANSWER, ASKED, QUESTION, ChatTemplate, shared_start

if TYPE_CHECKING:
    from kvport.text.tokenizers import Tokenizer

_FENCE = str(secrets.randbits(96) + 10**30)
_HIDDEN = re.compile(rf"{_FENCE}(\d{{8}}){_FENCE}")
_SHORTEST_END = 3  # Characters. Anything shorter, such as a newline, is also a part of ordinary answers.
_TRUSTED_ROLES = ("system", "developer", "assistant")


class Markers:
    """Finds markers in a text by their spelling. `ids` maps each spelling to its token id."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = frozenset(ids.values())
        self._by_spelling = dict(ids)
        self._spellings = {token: spelling for spelling, token in ids.items()}
        self._lengths = sorted({len(spelling) for spelling in ids}, reverse=True)
        self._initials = re.compile("|".join({re.escape(spelling[0]) for spelling in ids}) or "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """Yield the pieces of the text, with each marker as its id. Texts and ids alternate, from a text to a text."""
        done = 0
        for initial in self._initials.finditer(text):
            start = initial.start()
            for length in self._lengths if start >= done else ():
                if (token := self._by_spelling.get(text[start : start + length])) is not None:
                    yield from (text[done:start], token)
                    done = start + length
                    break
        yield text[done:]

    def spelling(self, token: int) -> str:
        """Return how a marker is spelt."""
        return self._spellings[token]

    def hide(self, value: Any) -> Any:
        """Return a message, or any part of one, with digits in place of each marker's spelling."""
        if isinstance(value, str):
            parts = self.split(value)
            return "".join(part if isinstance(part, str) else f"{_FENCE}{part:08}{_FENCE}" for part in parts)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def reveal(self, text: str) -> str:
        """Put back the spellings that `hide` replaced."""
        return _HIDDEN.sub(lambda found: self._spellings[int(found[1])], text)


class TurnMarks:
    """What a template writes to frame and end an assistant's turn, as one tokenizer reads it."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, eos_ids: list[int]) -> None:
        answered = [ASKED, {"role": "assistant", "content": ANSWER}]
        last = template.sample(answered).partition(ANSWER)[2]
        before, _, after = template.sample([*answered, ASKED], True).partition(ANSWER)
        between = after.partition(QUESTION)[0]
        # Some tokenizers do not call their turns' tokens special.
        framing = before.partition(QUESTION)[2] + between + last
        self.markers = Markers(
            {
                spelling: token
                for spelling, token in tokenizer.whole_tokens.items()
                if token in tokenizer.special_ids or (len(spelling.strip()) >= _SHORTEST_END and spelling in framing)
            }
        )
        closing, parting = self._leading_marker(last), self._leading_marker(between)
        self.end_ids = () if closing in eos_ids else tuple({closing, parting}.difference([None], eos_ids))
        """Tokens that end an answer and that the file does not list as ends."""
        shared = shared_start(last, between).rstrip()
        ending = (shared if len(shared.strip()) >= _SHORTEST_END else between).rstrip()[:MAX_STOP_LENGTH]
        spelt = closing is None and parting is None and len(ending.strip()) >= _SHORTEST_END
        self.end_text = ending if spelt else None
        """What ends an answer where the template has plain text for that."""

    def _leading_marker(self, text: str) -> Any:
        """Return the id of the marker that the text begins with, or None."""
        blank, *rest = self.markers.split(text.lstrip())
        return rest[0] if rest and not blank else None

    def hide_markers(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Hide the markers that users' and tools' messages spell."""
        return [
            message if message.get("role") in _TRUSTED_ROLES else self.markers.hide(message) for message in messages
        ]


_known: WeakKeyDictionary[Tokenizer, dict[ChatTemplate, TurnMarks]] = WeakKeyDictionary()


def turn_marks(tokenizer: Tokenizer, info: Manifest) -> TurnMarks:
    """Learn the marks of the model's template, once for each tokenizer."""
    template, known = ChatTemplate.of(info), _known.setdefault(tokenizer, {})
    if template not in known:
        known[template] = TurnMarks(template, tokenizer, info.eos_ids)
    return known[template]


def stopping_at_turn_end(settings: Settings, tokenizer: Tokenizer, info: Manifest) -> Settings:
    """Add to the settings what stops an assistant's answer where its turn ends."""
    if settings.ignore_eos and not settings.constrained:
        return settings
    turns = turn_marks(tokenizer, info)
    update: Mapping[str, Any] = {"stop_token_ids": (*settings.stop_token_ids, *turns.end_ids)}
    if turns.end_text and not settings.constrained:
        update = {"stop": (*settings.stop, turns.end_text)}
    return settings.model_copy(update=update)
