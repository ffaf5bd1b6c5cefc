"""Answers split into thinking, text and calls, however their text is cut."""

import json
from typing import Literal

import pydantic
import pytest

from chats import STYLES
from kvport.text.answer import AnswerForm, AnswerReader
from kvport.text.chat.template import ChatTemplate
from kvport.text.chat.thinking import thinking_marks
from kvport.text.tools.learning import conventions_of
from kvport_models.tokenizers.huggingface import _one_template

TOOLS = {"f": {"properties": {"a": {"type": "string"}, "b": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}}
CALL = '<call>{"arguments":{"a":"</call>"},"name":"f"}</call>'


@pytest.mark.parametrize(
    ("style", "text", "expected"),
    [
        ("qwen 3", f"<ponder> a <call> </ponder> b\n{CALL} c", ("a <call>", "b\n c", [{"a": "</call>"}])),
        ("qwen 3", "<ponder>cut </pon", ("cut </pon", "", [])),
        ("qwen 3", " <pond> x <cal ", ("", " <pond> x <cal ", [])),
        ("qwen 3", 'a <call>{"name": "f", "arguments": {"a": NaN}}', None),
        ("qwen 3", '<call>{"name": "f", "arguments": "{\\"a\\": 1}"}', ("", "", [{"a": "1"}])),
        ("qwen 3", '<call>{"name": "f", "arguments": {"a": 1e999}}', None),
        ("qwen 3", '<call>{"name": "f", "arguments": {"a": "\\ud800"}}', None),
        ("qwen 3", f"A <call> tag: {CALL}", ("", "A <call> tag: ", [{"a": "</call>"}])),
        ("qwen coder", "<call>\n<f=f>\n<p=a>\nx\n<p=b>\ny\n</p>\n</f>\n</call>", None),
        ("qwen 3", "<call>" + '{"a":' * 2000, None),
        ("llama 3", '<|python|>{"name": "f", "parameters": {}}; {"name": "f"}', ("", "", [{}, {}])),
        ("llama 3", ' {"name": "Ann", "parameters": {}}', None),
        ("llama 3", 'Say {"name": "f", "parameters": {}}', None),
        ("mistral", '[CALLS][{"name": "f", "arguments": {}}]', ("", "", [{}])),
        ("mistral 3", "[CALLS]f[ARGS]{}[CALLS]f[ARGS]{}", ("", "", [{}, {}])),
        (
            "qwen coder",
            "<call><f=f><p=a>\n 1\n</p><p=b>2</p><p=c d>True</p></f></call>",
            ("", "", [{"a": " 1", "b": "2", "c d": True}]),
        ),
        ("qwen coder", "<call>\n<f=f>\n<p=a>\n1\n</p>\n<p", None),
        ("qwen coder", "<call><f=f><p=c>02134</p><p=d>0.5</p></f></call>", ("", "", [{"c": "02134", "d": 0.5}])),
    ],
    ids=lambda value: str(value)[:30],
)
def test_whole_and_character_by_character(style, text, expected):
    template = ChatTemplate(STYLES[style])
    form = AnswerForm(thinking_marks(template), False, conventions_of(template).format, TOOLS)
    for pieces in ([text], text):
        reader = AnswerReader(form)
        thoughts, texts, calls = zip(
            *[*(reader.push(one, False) for one in pieces), reader.push("", True)], strict=True
        )
        found = "".join(thoughts), "".join(texts), [call.arguments for call in calls[-1]]
        assert found == (expected or ("", text, []))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (f"<ponder>I look. {CALL}", {}, ("I look.", "", 1)),
        (f"<ponder>I look. {CALL}", {"cut_short": True}, (f"I look. {CALL}", "", 0)),
        (f"<ponder>Not {CALL}, no", {}, (f"Not {CALL}, no", "", 0)),
        (f"<ponder>Not {CALL}.</ponder>So.", {}, (f"Not {CALL}.", "So.", 0)),
        (f"<ponder>Not {CALL}.</ponder> {CALL}", {"inline": True}, ("", f"<ponder>Not {CALL}.</ponder>", 1)),
        ("<ponder>\nQ: a?\n</ponder>\n\nNo.\nQ: b?", {"stop": ["\n"]}, ("Q: a?", "No.", 0)),
        ("<ponder> Q: </ponder> No. Q: b?", {"stop": ["Q:"], "inline": True}, ("", "<ponder> Q: </ponder> No. ", 0)),
        (f"Q: {CALL}", {"stop": [":"]}, ("", "Q", 0)),
        (CALL, {"stop": [":"]}, ("", "", 1)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_thinking_is_no_call_and_no_stop_string_ends_it(text, options, expected):
    template = ChatTemplate(STYLES["qwen 3"])
    form = AnswerForm(thinking_marks(template), False, conventions_of(template).format, TOOLS)
    for pieces in ([text], text):
        reader = AnswerReader(form._replace(thinking_in_content="inline" in options), options.get("stop", ()))
        read = [*(reader.push(one, False) for one in pieces), reader.push("", True, cut_short="cut_short" in options)]
        thoughts, texts, calls = zip(*read, strict=True)
        assert ("".join(thoughts), "".join(texts), len(calls[-1])) == expected


def test_text_is_not_held_back_for_longer_than_it_may_be_a_mark():
    reader = AnswerReader(AnswerForm(calls=conventions_of(ChatTemplate(STYLES["qwen 3"])).format))
    assert [reader.push(piece, False).content for piece in ("a <", "ca", "t> b")] == ["a", "", " <cat> b"]


def test_marks_of_a_template_that_only_drops_earlier_thoughts():
    source = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    assert thinking_marks(ChatTemplate(source))[:2] == ("<think>", "</think>")
    assert thinking_marks(ChatTemplate(STYLES["mistral"])) is None


def test_a_tokenizer_with_a_second_template_for_tools():
    named = {"default": "\n" + STYLES["no tools"] + "\n", "tool_use": STYLES["qwen and hermes"]}
    joined, messages = ChatTemplate(_one_template(named)), [{"role": "user", "content": "a"}]
    for name, variables in (("default", {}), ("tool_use", {"tools": [{"a": 1}]})):
        assert joined.render(messages, True, variables) == ChatTemplate(named[name]).render(messages, True, variables)
    assert conventions_of(joined).needs_tools


Tags = pydantic.create_model("Tags", kind=(Literal["tags"], ...), values=(set[int], ...))
Point = pydantic.create_model("Point", kind=(Literal["point"], ...), values=(tuple[int, int], ...))


@pytest.mark.parametrize(
    ("kind", "written", "expected"),
    [
        (Tags | Point, {"kind": "point", "values": [1, 1]}, None),
        (list[Point | Tags] | None, [{"kind": "tags", "values": [1, 1]}], [{"kind": "tags", "values": [1]}]),
        (set[str] | list[int], [1, 1], None),
        (set[str] | list[int], ["a", "a"], ["a"]),
    ],
)
def test_only_a_unions_branch_that_is_a_set_loses_repeats(kind, written, expected):
    reader = AnswerReader(AnswerForm(set_schema=pydantic.TypeAdapter(kind).json_schema()))
    assert json.loads(reader.push(json.dumps(written), True).content) == (expected or written)
