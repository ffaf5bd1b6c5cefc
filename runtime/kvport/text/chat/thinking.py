"""Learns how a chat template marks a model's thinking, by having it write a sample thought."""

import re
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from kvport.text.chat.atoms import atoms, common_start, first_atom, last_atom, starts_with_tag
from kvport.text.chat.template import ANSWER, ASKED, QUESTION, ChatTemplate

THOUGHT = "Thzought"
_NAME = "Nzme"
_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_SWITCHES: tuple[dict[str, bool], ...] = ({}, {"enable_thinking": True, "thinking": True})
_NAMED_TAG = re.compile(r"(<)/?([\w:]*(?:think|thought|reason)\w*)(>)|(\[)/(think\w*)(\])", re.IGNORECASE)


class ThinkingMarks(NamedTuple):
    """The texts that open and close a thought, such as `<think>` and `</think>`."""

    opening: str
    closing: str
    field: str = _FIELDS[0]
    """Where the template looks for an earlier message's thinking."""
    is_message: bool = False
    """Whether thinking is a message of its own, so that `closing` also begins the next one."""

    def is_open(self, prompt: str) -> bool:
        """Return whether the prompt itself has begun the thinking."""
        return prompt.rstrip().endswith(self.opening)

    def is_closed(self, prompt: str) -> bool:
        """Return whether the prompt has ended the thinking, as templates do when it is switched off."""
        return not self.is_message and prompt.rstrip().endswith(self.closing)

    def without_empty(self, text: str) -> str:
        """Return the text without the marks of an empty thought at its start."""
        for mark in (self.opening, self.closing):
            text = text.lstrip().removeprefix(mark)
        return text.lstrip()


@lru_cache(maxsize=8)
def thinking_marks(template: ChatTemplate) -> ThinkingMarks | None:
    """Find the marks around thinking. Many templates keep it only before calls, or only with a switch on."""
    for switches, field in product(_SWITCHES, _FIELDS):
        if field in template.source and (marks := _written_marks(template, field, switches)):
            return marks
    return _named_marks(template)


def _written_marks(template: ChatTemplate, field: str, switches: dict[str, bool]) -> ThinkingMarks | None:
    """Read the marks off an answer and a call that have a thought in `field`."""

    def sample(*messages: dict[str, Any]) -> str:
        return template.sample([ASKED, *messages], not messages, **switches).partition(QUESTION)[2]

    def calling(arguments: Any) -> dict[str, Any]:
        call = {"id": "Idzabcdef", "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call], field: THOUGHT}

    answer = {"role": "assistant", "content": ANSWER}
    texts = (sample(answer | {field: THOUGHT}), sample(calling({})) or sample(calling("{}")))
    around = [found for text in texts if (found := re.match(f"(.*){THOUGHT}(.*?)(?:{ANSWER}|{_NAME})", text, re.S))]
    if not around:
        return None
    before, asking = around[0][1].strip(), sample().strip()
    after = common_start(around[0][2].strip(), around[-1][2].strip()).strip()
    turn_opening = "".join(atoms(asking)[-2:])
    is_message = bool(turn_opening) and turn_opening in after and before.startswith(asking) and before != asking
    if is_message:
        closing = after[: after.index(turn_opening) + len(turn_opening)]
    else:
        closing = first_atom(after) if len(around) == 1 and starts_with_tag(after) else after
    opening = _opening(before, closing, asking, sample(answer).partition(ANSWER)[0].strip())
    if len(atoms(closing)) > 1:  # The tag that opens thinking may open what follows it too.
        closing = closing.removesuffix(first_atom(opening)).rstrip()
    return ThinkingMarks(opening, closing, field, is_message) if opening and closing else None


def _opening(before: str, closing: str, asking: str, before_answer: str) -> str:
    """Find the end of `before` that opens a thought. The prompt, or an answer with no thought, may have it too."""
    if before.endswith(paired := closing.replace("/", "", 1)):
        return paired
    shared = min(len(common_start(before, other)) for other in (asking, before_answer))
    if own := before[shared:].strip():
        return own
    if asking.startswith(before) and (own := asking[len(before) :].strip()) and closing not in own:
        return own
    label = "".join(atoms(closing)[1:3])  # As in <|open|>think<|sep|> ... <|close|>think<|sep|>.
    label = label if before.endswith(label) else ""
    return last_atom(before.removesuffix(label)) + label


def _named_marks(template: ChatTemplate) -> ThinkingMarks | None:
    """Find a tag such as `<think>` in the source of a template that only drops earlier thoughts, or opens the next."""
    if not (found := _NAMED_TAG.search(template.source)):
        return None
    start, name, end = filter(None, found.groups())
    return ThinkingMarks(f"{start}{name}{end}", f"{start}/{name}{end}")
