"""How a chat template marks a model's thinking."""

import re
from functools import lru_cache
from typing import NamedTuple

from kvport.text.chat_template import ANSWER, ASKED, QUESTION, ChatTemplate

_THOUGHT = "Thzought"
_FIELDS = ("reasoning_content", "reasoning", "thinking")
_NAMED_TAG = re.compile(r"(<)/?([\w:]*(?:think|thought|reason)\w*)(>)|(\[)/(think\w*)(\])", re.IGNORECASE)


class ThinkingMarks(NamedTuple):
    opening: str
    closing: str

    def is_open(self, prompt: str) -> bool:
        """Some templates begin the thinking themselves."""
        return prompt.rstrip().endswith(self.opening)


@lru_cache(maxsize=8)
def thinking_marks(template: ChatTemplate) -> ThinkingMarks | None:
    return _written_marks(template) or _named_marks(template)


def _written_marks(template: ChatTemplate) -> ThinkingMarks | None:
    """What the template puts around a sample thought."""
    answer = {"role": "assistant", "content": ANSWER, **dict.fromkeys(_FIELDS, _THOUGHT)}
    found = re.search(f"{QUESTION}(.*){_THOUGHT}(.*){ANSWER}", template.sample([ASKED, answer]), re.DOTALL)
    if not found or not found[2].strip():
        return None
    before, closing = found[1].rstrip(), found[2].strip()
    if before.endswith(paired := closing.replace("/", "", 1)):
        return ThinkingMarks(paired, closing)
    asking = template.sample([ASKED], True).partition(QUESTION)[2].rstrip()
    opening = before.removeprefix(asking).strip() if before.startswith(asking) else ""
    opening = opening or before[max(before.rfind("<"), before.rfind("["), before.rfind("\n") + 1) :]
    return ThinkingMarks(opening, closing) if opening else None


def _named_marks(template: ChatTemplate) -> ThinkingMarks | None:
    """Many templates only drop earlier thoughts, or open the next. Then their source has the tag."""
    if not (found := _NAMED_TAG.search(template.source)):
        return None
    start, name, end = filter(None, found.groups())
    return ThinkingMarks(f"{start}{name}{end}", f"{start}/{name}{end}")
