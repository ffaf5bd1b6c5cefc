"""An assistant's answer, split into its thinking, its text and its tool calls while it arrives."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kvport.text.reasoning import ThinkingMarks
from kvport.text.stops import StopFilter
from kvport.text.tools.call_format import CallFormat
from kvport.text.tools.syntax import ToolCall, Tools

_BARE_START = re.compile(r"\s*(?:<[^<>\s]{0,40}>?)?\s*(.?)", re.DOTALL)


class AnswerForm(NamedTuple):
    """What to look for in an answer. By default nothing: it is all text."""

    thinking: ThinkingMarks | None = None
    thinking_open: bool = False
    calls: CallFormat | None = None
    tools: Tools = {}  # noqa: RUF012
    several: bool = True


class AnswerPiece(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class AnswerReader:
    """Text that may be the start of a mark is held back. From the start of a call, all is held until the end."""

    def __init__(self, form: AnswerForm = AnswerForm(), stop: Iterable[str] = ()) -> None:  # noqa: B008
        self._stops = StopFilter(stop)
        self._form = form
        self._held = self._space = ""
        self._call_text: list[str] = []
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._skip_space = form.thinking_open
        self._state = self._thinking if form.thinking_open else self._opening if form.thinking else self._answering

    @property
    def stopped(self) -> bool:
        """Whether the content has reached a stop string."""
        return self._stops.stopped

    def push(self, text: str, last: bool) -> AnswerPiece:
        """What is now known. The pieces of an answer are the same in sum however its text is cut."""
        self._held += text
        while self._state_after_space():
            pass
        calls = self._finish() if last else []
        content = self._stops.push("".join(self._texts)) + (self._stops.flush() if last else "")
        piece = AnswerPiece("".join(self._thoughts), content, calls)
        self._thoughts, self._texts = [], []
        return piece

    def _state_after_space(self) -> bool:
        """Whether the state changed, so that the next may go on with what is held."""
        if self._skip_space:
            self._held = self._held.lstrip()
            self._skip_space = not self._held
        state = self._state
        state()
        return self._state != state

    def _opening(self) -> None:
        assert self._form.thinking
        opening, start = self._form.thinking.opening, self._held.lstrip()
        if start.startswith(opening):
            self._held, self._skip_space, self._state = start.removeprefix(opening), True, self._thinking
        elif not opening.startswith(start):
            self._state = self._answering

    def _thinking(self) -> None:
        assert self._form.thinking
        if self._release_before(closing := self._form.thinking.closing, self._thoughts):
            self._held, self._skip_space, self._state = self._held.removeprefix(closing), True, self._answering

    def _answering(self) -> None:
        calls = self._form.calls
        if calls is None:
            self._state = self._only_text
        elif calls.trigger is not None:
            if self._release_before(calls.trigger, self._texts):
                self._state = self._calling
        elif (found := _BARE_START.match(self._held)) and found[1]:
            self._state = self._calling if found[1] == (calls.head.strip() + "{")[0] else self._only_text

    def _only_text(self) -> None:
        self._texts.append(self._held)
        self._held = ""

    def _calling(self) -> None:
        self._call_text.append(self._held)
        self._held = ""

    def _release_before(self, mark: str, into: list[str]) -> bool:
        """Release what surely comes before `mark` and the whitespace in front of it. True once `mark` is there."""
        text = self._held
        if (end := text.find(mark)) >= 0:
            into.append(safe := text[:end].rstrip())
            self._held, self._space = text[end:], text[len(safe) : end]
            return True
        starts = range(max(len(text) - len(mark) + 1, 0), len(text) + 1)
        into.append(safe := text[: next(start for start in starts if mark.startswith(text[start:]))].rstrip())
        self._held = text[len(safe) :]
        return False

    def _finish(self) -> list[ToolCall]:
        if not self._call_text:
            (self._thoughts if self._state == self._thinking else self._texts).append(self._held)
            return []
        assert self._form.calls
        calls, rest = self._form.calls.read("".join(self._call_text), self._form.tools)
        if rest.strip():
            self._texts.append((self._space if self._form.calls.trigger else "") + rest)
        return calls if self._form.several else calls[:1]
