"""Splits an answer into its thinking, its text and its tool calls while it arrives, and ends it at a stop string."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from kvport.text.constraints.unique_items import has_sets, text_without_repeats

if TYPE_CHECKING:
    from kvport.settings import Settings
    from kvport.text.chat.thinking import ThinkingMarks
    from kvport.text.constraints.schemas import Schema
    from kvport.text.tools.call_format import CallFormat
    from kvport.text.tools.scanner import Tools
    from kvport.text.tools.syntax import ToolCall

_LONGEST_HEADER = 200


class Framing(NamedTuple):
    """What a template writes around the text of an answer. Most write nothing."""

    header: str = ""
    """What opens the text, such as the name of a channel."""
    endings: tuple[str, ...] = ()
    """Marks that end the text, after which another message of the answer may begin."""
    closing: str = ""
    """All that follows the text, up to the end of the turn."""


class AnswerForm(NamedTuple):
    """What to look for in an answer. By default nothing: it is all text."""

    thinking: ThinkingMarks | None = None
    thinking_open: bool = False
    """Whether the prompt has opened the thinking, so that the answer begins inside it."""
    calls: CallFormat | None = None
    tools: Tools = MappingProxyType({})
    several: bool = True
    """Whether more than one call counts."""
    framing: Framing = Framing()
    thinking_in_content: bool = False
    """Whether the thinking and its marks stay in the content."""
    is_constrained: bool = False
    end_text: str | None = None
    """What ends the turn where no token does. Unlike a stop string, it ends thinking and calls too."""
    set_schema: Schema | None = None
    """The content's schema, if it has `uniqueItems`. The content then comes at the end, without repeats."""

    @classmethod
    def of(cls, settings: Settings) -> AnswerForm:
        """Return the form of an answer that is all text."""
        return cls(set_schema=schema if (schema := settings.json_schema) and has_sets(schema) else None)


class AnswerPiece(NamedTuple):
    """What one piece of an answer's text has added to each of its three parts."""

    reasoning: str
    content: str
    calls: list[ToolCall]


class AnswerReader:
    """A state machine over an answer's text. Each state is a method that consumes what it can of `_held`.

    Text that may be the start of a mark is held back. From the start of a call, all is held until the end.
    """

    def __init__(self, form: AnswerForm = AnswerForm(), stop: Iterable[str] = ()) -> None:  # noqa: B008
        self._form = form
        self._stops = StopFilter(text for text in stop if text != form.end_text)
        self._turn_end = StopFilter(filter(None, [form.end_text]))
        self._trigger = form.calls.trigger if form.calls else None
        self._text_marks = [*form.framing.endings, *filter(None, [self._trigger])]
        self._held = ""
        self._space: list[str] = []
        """Whitespace that is dropped if a mark follows."""
        self._after_mark = form.thinking_open
        self._call_text: list[str] = []
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._is_last = False
        is_plain = not (form.thinking or form.calls or form.framing.header or self._text_marks)
        self._is_verbatim = is_plain and not (form.end_text or form.set_schema)
        self._state = self._thinking if form.thinking_open else self._plain if is_plain else self._message_start

    @property
    def stopped(self) -> bool:
        """Whether the answer has reached a stop string."""
        return self._stops.stopped or self._turn_end.stopped

    def push(self, text: str, last: bool, *, cut_short: bool = False) -> AnswerPiece:
        """Take the next piece of text, and return what is now known. However the text is cut, the sum is the same.

        `last` says that no more follows, and `cut_short` that the token limit ended the answer, and not the model.
        """
        if self._is_verbatim and not last:  # The usual case, on every token.
            return AnswerPiece("", self._stops.push(text), [])
        self._held += self._turn_end.push(text) + (self._turn_end.flush() if last else "")
        self._is_last = last
        while not self._stops.stopped and self._state():
            pass
        calls = self._finish(cut_short) if last and not self._stops.stopped else []
        reasoning, self._thoughts = "".join(self._thoughts), []
        if (schema := self._form.set_schema) and not last:
            return AnswerPiece(reasoning, "", calls)
        content, self._texts = "".join(self._texts), []
        return AnswerPiece(reasoning, text_without_repeats(content, schema) if schema else content, calls)

    # Each state returns whether there is more to do with what is held.

    def _message_start(self) -> bool:
        """Decide whether thinking, a call or text begins, and drop the marks before it."""
        form, start = self._form, self._held.lstrip()
        self._space.append(self._held[: len(self._held) - len(start)])
        self._held = start
        if not start:
            return False
        opens_call = form.calls.opens(start, form.tools) if form.calls and form.calls.is_bare else False
        marks = [*form.framing.endings, form.framing.header, *(form.thinking[:2] if form.thinking else ())]
        could_grow = any(len(mark) > len(start) and mark.startswith(start) for mark in marks)
        if not self._is_last and (opens_call is None or could_grow):
            return False
        mark = max((mark for mark in marks if start.startswith(mark)), key=len, default="")
        if opens_call:
            self._state = self._calling
        elif form.thinking and mark == form.thinking.opening:
            self._pass_thinking_mark(mark, self._thinking)
        elif form.thinking and mark == form.thinking.closing and mark not in form.framing.endings:
            self._pass_thinking_mark(mark, self._message_start)
        elif mark := mark or self._other_header(start):
            self._held, self._space, self._after_mark = start[len(mark) :], [], True
            self._state = self._message_start if mark in form.framing.endings else self._answering
        else:
            self._state = self._answering
        return True

    def _other_header(self, start: str) -> str:
        """Return a header that the template never writes, such as that of a remark before a call."""
        header = self._form.calls.header if self._form.calls else None
        if header is None or not start.startswith(header.channel):
            return ""
        fields, body, _ = start[:_LONGEST_HEADER].partition(header.body)
        return fields + body if body else ""

    def _thinking(self) -> bool:
        assert self._form.thinking
        closing = self._form.thinking.closing
        may_call = self._trigger and not self._form.is_constrained and not self._form.thinking.is_message
        mark = self._release_before([closing, self._trigger] if may_call and self._trigger else [closing], self._think)
        if mark == closing:
            self._pass_thinking_mark(closing, self._message_start)
        elif mark:
            self._state = self._thinking_or_calling
        return mark is not None

    def _thinking_or_calling(self) -> bool:
        """Hold what looks like a call in the thinking. It is one only if the answer ends with it."""
        assert self._form.thinking
        closing = self._form.thinking.closing
        if (end := self._held.find(closing)) < 0:
            end = max(len(self._held) - len(closing), 0)
            self._call_text.append(self._held[:end])
            self._held = self._held[end:]
            return False
        self._held, rest = "".join([*self._call_text, self._held[:end]]), self._held[end:]
        self._release(len(self._held), self._think)
        self._held, self._call_text, self._state = rest, [], self._thinking
        return True

    def _answering(self) -> bool:
        if not self._text_marks and not (self._after_mark and self._held.isspace()) and self._held:
            self._release(len(self._held), self._say)
            self._say(self._take_space())
            self._state = self._plain
        elif mark := self._release_before(self._text_marks, self._say):
            self._state = self._message_start if mark in self._form.framing.endings else self._calling
            self._after_mark |= mark in self._form.framing.endings
            return True
        return False

    def _plain(self) -> bool:
        self._say(self._held)
        self._held = ""
        return False

    def _calling(self) -> bool:
        self._call_text.append(self._held)
        self._held = ""
        return False

    def _release_before(self, marks: list[str], send: Callable[[str], None]) -> str | None:
        """Send on what surely comes before any of the marks. Return the first and longest, once it is there."""
        text = self._held
        starts = range(max(len(text) - max(map(len, marks), default=0), 0), 0 if self._is_last else len(text))
        unfinished = (n for n in starts if any(mark != text[n:] and mark.startswith(text[n:]) for mark in marks))
        safe = next(unfinished, len(text))
        found = [(place, -len(mark), mark) for mark in marks if 0 <= (place := text.find(mark)) < safe]
        end, _, mark = min(found, default=(safe, 0, None))
        self._release(end, send)
        return mark

    def _release(self, end: int, send: Callable[[str], None]) -> None:
        """Send on the first `end` characters, but for whitespace that follows a mark or may come before one."""
        text, self._held = self._held[:end], self._held[end:]
        if words := text.strip():
            self._space.append(text[: len(text) - len(text.lstrip())])
            send(self._take_space() + words)
        self._space.append(text[len(text.rstrip()) :])

    def _take_space(self) -> str:
        space = "" if self._after_mark and not self._form.thinking_in_content else "".join(self._space)
        self._space, self._after_mark = [], False
        return space

    def _pass_thinking_mark(self, mark: str, state: Callable[[], bool]) -> None:
        space = self._take_space()
        if self._form.thinking_in_content:
            self._think(space + mark)
        self._held, self._after_mark, self._state = self._held[len(mark) :], True, state

    def _think(self, text: str) -> None:
        (self._texts if self._form.thinking_in_content else self._thoughts).append(text)

    def _say(self, text: str) -> None:
        self._texts.append(self._stops.push(text))

    def _finish(self, cut_short: bool) -> list[ToolCall]:
        """Empty what is held at the end of the answer, and return the calls in it."""
        in_thinking = self._state in (self._thinking, self._thinking_or_calling)
        text = "".join([*self._call_text, self._held])
        self._held, self._call_text = "", []
        pieces: list[ToolCall | str] = [text]
        if self._form.calls and (self._state == self._calling or (in_thinking and text and not cut_short)):
            pieces = self._form.calls.read(text, self._form.tools)
        calls = [piece for piece in pieces if not isinstance(piece, str)]
        texts = [piece for piece in pieces if isinstance(piece, str) and piece.strip()]
        if (
            in_thinking and calls and texts not in ([], pieces[:1])
        ):  # Text after a call shows that it was only considered.
            calls, texts = [], [text]
        if texts or not calls:
            (self._think if in_thinking else self._say)(self._take_space() + "".join(texts))
        self._texts.append(self._stops.flush())
        return calls if self._form.several else calls[:1]


class StopFilter:
    """Lets text through up to the first stop string, holding back whatever may be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stops)
        self._initials = {stop[0] for stop in self._stops}
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        """Take the next piece, and return the text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        if self.stopped:
            return ""
        text = self._held + piece
        # The stop string that ends first wins, so the result does not depend on how the text was cut into pieces.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = self._first_open_match(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return what was held back, now that no more text follows."""
        held, self._held = self._held, ""
        return held

    def _first_open_match(self, text: str) -> int:
        """Find the first place from which the text could still grow into a stop string."""
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
