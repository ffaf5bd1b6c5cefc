"""What transformers renders for a message comes back as that message, in every notation and under every constraint."""

import json
from contextlib import suppress
from functools import cache

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from chats import END, NOTATIONS, STYLES, TOKENIZER, chat_session
from kvport import KvportError, Settings
from kvport.text.answer import AnswerReader
from kvport.text.chat.messages import ChatPrompt, Message, ToolOffer
from kvport.text.constraints.grammar import grammar_of
from kvport.text.constraints.matcher import GrammarConstraint
from kvport.text.prompts import encode_prompt
from kvport.text.tools.plan import format_notices

TEMPLATES = NOTATIONS | {style: STYLES[style] for style in ("qwen 3", "qwen coder", "llama 3", "mistral", "mistral 3")}
ONE_AT_A_TIME = ("llama 3", "messages with headers")
HEADERS = "messages with headers"
STOP = {"type": "object", "properties": {"hour": {"type": "integer"}, "name": {"type": "string"}}, "required": ["name"]}
SCHEMAS = {
    "tide": {
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "note": {"anyOf": [{"type": "string", "maxLength": 40}, {"type": "null"}]},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
            "sure": {"type": "boolean"},
            "year": {"$ref": "#/$defs/year"},
        },
        "required": ["code", "days", "year"],
        "additionalProperties": False,
        "$defs": {"year": {"enum": ["2024", "2025"]}, "stop": STOP},
    },
    "tide_now": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
TIDE = {
    "code": "07",
    "days": 3,
    "note": '"é" }\n <b>',
    "stops": [{"hour": 1, "name": "a"}],
    "sure": True,
    "year": "2024",
}
CALLS = [("tide", TIDE), ("tide_now", {})]
ASK = {"role": "user", "content": "When?"}
AUTO = ToolOffer(TOOLS, SCHEMAS)
OFFERS = {
    "auto": AUTO,
    "required": AUTO._replace(required=True),
    "strict": AUTO._replace(strict=frozenset(SCHEMAS)),
    "another is strict": AUTO._replace(strict=frozenset(["tide_now"])),
}


def rendered(style, messages, **variables):
    return render_jinja_template([messages], TOOLS, chat_template=TEMPLATES[style], **variables)[0][0]


def said(style, calls=(), content="", thinking=""):
    ids = [f"functions.{name}:{n}" if "ids" in style else f"abcdefgh{n}" for n, (name, _) in enumerate(calls)]
    listed = [{"id": ids[n], "function": {"name": name, "arguments": own}} for n, (name, own) in enumerate(calls)]
    return {"role": "assistant", "content": content, "tool_calls": listed, "reasoning_content": thinking} | (
        {"thinking": thinking} if style == HEADERS else {}
    )


def written(style, *parts, **fields):
    whole = rendered(style, [ASK, said(style, *parts, **fields)])
    return whole.removeprefix(rendered(style, [ASK], add_generation_prompt=True))


def encoded(style, offer, messages=(ASK,), *, reasoning=True, **given):
    chat = ChatPrompt([Message(**message) for message in messages], offer, split_thinking=reasoning)
    return encode_prompt(chat, Settings(**given), TOKENIZER, chat_session(None, TEMPLATES[style]).manifest)


class Chat:
    """Stands for a model that is held to a prompt's constraint, and for the reading of its answer."""

    def __init__(self, prompt):
        self.prompt, self.ends = prompt, [END, *prompt.settings.stop_token_ids]
        grammar = grammar_of(prompt.settings) if prompt.settings.constrained else None
        self.constraint = grammar and GrammarConstraint(TOKENIZER, grammar, self.ends, TOKENIZER.size)

    def answer(self, text, noise=None):
        """Write the text as far as the constraint allows. With `noise`, go on at random where it does not."""
        script, ids = [*TOKENIZER.encode(text), END], []
        constraint = self.constraint and self.constraint.fork()
        while not (constraint and constraint.finished):
            logits = np.zeros(TOKENIZER.size) if noise is None else noise.gumbel(size=TOKENIZER.size)
            logits[128:256] -= 10
            logits[[*b"\"'}])</>\n", *range(256, TOKENIZER.size)]] += 3
            wanted = script[len(ids)] if len(ids) < len(script) else END
            logits[wanted] += 100
            if constraint:
                constraint.mask(logits)
            token = int(logits.argmax())
            assert token == wanted or noise is not None, f"It is not allowed after {TOKENIZER.decode(ids)!r}."
            if token in self.ends or len(ids) > 600:
                break
            ids.append(token)
            if constraint:
                constraint.accept(token)
        return self.read(TOKENIZER.decode(ids)) if len(ids) <= 600 else None

    def read(self, text):
        whole, streamed = (self._read(pieces) for pieces in ([text], text))
        assert whole == streamed
        return whole

    def _read(self, pieces):
        reader = AnswerReader(self.prompt.form)
        thoughts, texts, calls = zip(
            *[*(reader.push(one, False) for one in pieces), reader.push("", True)], strict=True
        )
        return "".join(thoughts), "".join(texts), [(call.name, call.arguments) for call in calls[-1]]


@cache
def chat(style, offer):
    return Chat(encoded(style, OFFERS[offer]))


@pytest.mark.parametrize("offer", OFFERS)
@pytest.mark.parametrize("style", TEMPLATES)
def test_one_call_two_and_thinking_with_a_call(style, offer):
    own = dict(TIDE)
    if offer != "auto" and style == "qwen coder":
        del own["stops"]  # It prints a list as Python does, and a constrained one is JSON.
    if offer != "auto" and style in ("python without escapes", "python's repr, unmarked"):
        own["note"] = "it's é"
    calls = [("tide", own), CALLS[1]]
    for some in (calls[:1], calls[1:], *([] if style in ONE_AT_A_TIME else [calls, calls[::-1]])):
        assert json.dumps(chat(style, offer).answer(written(style, some))) == json.dumps(("", "", some))
    if style in NOTATIONS or style == "qwen 3":
        thinking = 'Not <call>{"name": "tide_now"}</call>, nor [tide_now()].'
        assert chat(style, offer).answer(written(style, calls[:1], thinking=thinking)) == (thinking, "", calls[:1])
    if offer != "required":
        for text in ("At <b>noon</b>, to=tide(s).", '{"name": "Ann"}', "[tidal]"):
            assert chat(style, offer).answer(written(style, content=text)) == ("", text, [])


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_strict_call_fits_its_schema_however_the_model_goes_on(style):
    text, noise, count = written(style, [("tide", {"code": "many", "days": 70, "x": 1})]), np.random.default_rng(0), 0
    for offer in ("strict", "required") * 4:
        if answer := chat(style, offer).answer(text, noise):
            count += 1
            assert answer[2] and not answer[1]
            for name, arguments in answer[2]:
                jsonschema.validate(arguments, SCHEMAS[name])
    assert count


@pytest.mark.parametrize("style", ["qwen 3", "own notation", "numbered", "a message for each call"])
def test_text_may_come_before_a_strict_call(style):
    assert chat(style, "strict").answer(written(style, CALLS[1:], "I look.")) == ("", "I look.", CALLS[1:])


@pytest.mark.parametrize("offer", ["auto", "strict"])
def test_a_headers_fields_in_another_order_and_a_remark_before_the_call(offer):
    between = "<|over|><|turn|>assistant"
    text = f"<|lane|>notes<|body|>Hm.{between}<|lane|>work<|body|>I look.{between}<|lane|>work for=tools.tide_now "
    assert chat(HEADERS, offer).answer(text + "<|q|>json<|body|>{}<|python|>") == ("Hm.", "I look.", CALLS[1:])


@pytest.mark.parametrize("style", ["qwen 3", HEADERS])
@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"json_schema": STOP}, '{"name": "a"}'),
        ({"choices": ["Yes", "No"]}, "No"),
        ({"regex": r"\d+"}, "12"),
        ({"grammar": '%ignore " "\nstart: "a" start? # Any number.'}, "a a"),
    ],
    ids=["schema", "choices", "regex", "grammar"],
)
def test_thinking_before_a_constrained_answer(style, constraint, text):
    model = Chat(encoded(style, None, **constraint))
    assert model.answer(written(style, content=text, thinking="Free {text.")) == ("Free {text.", text, [])
    assert model.answer(text) == ("", text, [])
    with pytest.raises(AssertionError, match="not allowed"):
        model.answer(written(style, content="Other", thinking="Hm."))


@pytest.mark.parametrize("style", ["llama 3", "qwen 3", "mistral"])
def test_a_call_or_else_an_answer_that_fits_a_schema(style):
    model = Chat(encoded(style, AUTO, json_schema=STOP))
    assert model.answer('{"hour": 1, "name": "a"}') == ("", '{"hour": 1, "name": "a"}', [])
    assert model.answer(written(style, CALLS[:1])) == ("", "", CALLS[:1])


@pytest.mark.parametrize("offer", ["auto", "strict"])
@pytest.mark.parametrize("note", ['"red fox"', "3", "True", " A <b>. ", "", "[1]", None])
def test_a_string_without_quotes_arrives_as_it_was_written(offer, note):
    calls = [("tide", {"code": "00", "days": 1, "note": note, "year": "2025"})]
    assert chat("qwen coder", offer).answer(written("qwen coder", calls))[2] == calls


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, "A </p> tag.\n", None),
        ({"minLength": 1}, "<b>a</b>", ""),
        ({"minLength": 20, "maxLength": 5000}, "é<b>\n" * 9, "Short."),
        ({"minLength": 2, "maxLength": 2}, "ab", "abc"),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"pattern": "b+", "maxLength": 9}, "abc", "ac"),
    ],
)
@pytest.mark.parametrize("style", ["qwen coder", "own notation", "python without escapes"])
def test_limits_hold_on_a_string_that_is_not_json(style, schema, good, bad):
    schemas = {"tide": {"properties": {"a": {"type": "string"} | schema}}}
    model = Chat(encoded(style, ToolOffer(TOOLS, schemas, required=True)))
    assert model.answer(written(style, calls := [("tide", {"a": good})]))[2] == calls
    if bad is not None:
        with pytest.raises(AssertionError, match="not allowed"):
            model.answer(written(style, [("tide", {"a": bad})]))


def test_a_value_gets_the_type_of_its_schema_and_a_set_no_repeat():
    schemas = {"f": {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}, "c": {"uniqueItems": True}}}}
    model = Chat(encoded("qwen 3", ToolOffer(TOOLS, schemas)))
    calls = model.answer(written("qwen 3", [("f", {"a": "2", "b": 7, "c": [1, True, 1.0]})]))[2]
    assert json.dumps(calls) == json.dumps([("f", {"a": 2, "b": "7", "c": [1, True]})])


@pytest.mark.parametrize("style", [style for style in TEMPLATES if style != "tools not listed"])
def test_earlier_calls_and_thinking_are_shown_as_the_model_wrote_them(style):
    whole = said(style, CALLS, thinking="Hm.")
    results = [{"role": "tool", "tool_call_id": call["id"], "content": call["id"]} for call in whole["tool_calls"]]
    shown = [whole, *results]
    if style in ONE_AT_A_TIME:
        shown = [said(style, CALLS[:1], thinking="Hm."), results[0], said(style, CALLS[1:]), results[1]]
    calls = [
        {"id": f"abcdefgh{n}", "function": {"name": name, "arguments": json.dumps(own)}}
        for n, (name, own) in enumerate(CALLS)
    ]
    sent = [whole | {"tool_calls": calls}, *(one | {"tool_call_id": f"abcdefgh{n}"} for n, one in enumerate(results))]
    prompt = TOKENIZER.decode(encoded(style, AUTO, [ASK, *sent]).ids)
    assert prompt == rendered(style, [ASK, *shown], add_generation_prompt=True)


def test_tools_are_listed_for_a_template_that_only_writes_calls():
    prompt = TOKENIZER.decode(encoded("tools not listed", AUTO).ids)
    assert '"name": "tide_now"' in prompt and '<call>\n{"name": "tool_name", "arguments"' in prompt


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "{{ tool | tojson }}",
            "{% for p in tool.function.parameters.properties.values() %}{{ p.type + '' }}{% endfor %}"
            "{{ tool | tojson }}",
        ),
        ("{% if m.tool_calls %}", "{% if m.tool_calls and not m.content %}"),
        ("{% set f =", "{{ raise_exception('Short id') if call.id | length < 9 }}{% set f ="),
    ],
    ids=["needs a type", "text or calls", "long ids"],
)
def test_a_choosy_template_still_shows_the_tools_and_the_calls(old, new, monkeypatch):
    monkeypatch.setitem(TEMPLATES, "choosy", STYLES["qwen and hermes"].replace(old, new))
    call = {"id": "1", "function": {"name": "tide", "arguments": '{"code": "77"}'}}
    earlier = [{"role": "assistant", "content": "I look.", "tool_calls": [call]}, {"role": "tool", "content": "Noon."}]
    prompt = TOKENIZER.decode(encoded("choosy", AUTO, [ASK, *earlier]).ids)
    assert all(text in prompt for text in ("tide_now", "I look.", '{"code": "77"}}\n</call>', "Noon."))


def test_a_strict_call_is_held_after_whitespace_too():
    with pytest.raises(AssertionError, match="not allowed"):
        chat("python's repr, unmarked", "strict").answer("\n[tide(days=70)]")


def test_thinking_that_stays_in_the_content_is_free_before_a_strict_call():
    model = Chat(encoded("numbered", OFFERS["strict"], reasoning=False))
    answer = model.answer(written("numbered", CALLS[1:], thinking="<call>?"))
    assert answer == ("", "<ponder><call>?</ponder>", CALLS[1:])


def test_only_a_template_with_no_format_gets_a_notice():
    for source in (*TEMPLATES.values(), STYLES["no tools"]):
        notices = format_notices(chat_session(None, source).manifest, False)
        assert any("plain" in notice for notice in notices) == (source == STYLES["no tools"])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(sorted(TEMPLATES)), st.data())
def test_any_damaged_answer_reads_the_same_whole_and_streamed(style, data):
    text = written(style, CALLS[:1], "So.", thinking="Hm.") + written(style, CALLS[1:])
    places = st.integers(0, len(text))
    slices = st.tuples(places, st.integers(0, len(text))).map(lambda pair: text[pair[0] : pair[0] + pair[1]])
    damaged = "".join(data.draw(st.lists(slices | st.text("\\\"'{[( \n0e-u<", max_size=4), max_size=5)))
    json.dumps(chat(style, "auto").read(damaged), allow_nan=False, ensure_ascii=False).encode()


_LEAVES = st.sampled_from([*SCHEMAS["tide"]["properties"].values(), True, False, {"$ref": "#"}, 1, None, "a", []])
_KEYWORDS = st.sampled_from(
    "type items properties required enum const anyOf oneOf allOf $ref minItems maxItems minLength maxLength pattern "
    "format propertyNames additionalProperties discriminator uniqueItems string array object code".split()
)
_JUNK = st.recursive(
    _LEAVES | _KEYWORDS, lambda inner: st.dictionaries(_KEYWORDS, inner, max_size=3) | st.lists(inner, max_size=2)
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["qwen coder", "own notation", "python without escapes"]), _JUNK)
def test_any_schema_of_a_tool_is_used_or_refused(style, junk):
    offer = ToolOffer(TOOLS, {"tide": {"properties": {"code": junk}, "$defs": SCHEMAS["tide"]["$defs"]}})
    assert Chat(encoded(style, offer)).answer(written(style, CALLS[:1]))[2][0][0] == "tide"
    with suppress(KvportError):
        Chat(encoded(style, offer._replace(required=True)))


def test_definitions_reach_a_template_that_writes_schemas_in_its_own_way(monkeypatch):
    listing = (
        "{{ tool.function.name }}{% for key, p in tool.function.parameters.properties.items() %}"
        " {{ key }}:{{ p.enum }}{{ p.properties | default({}) | tojson }}{% endfor %}"
    )
    monkeypatch.setitem(TEMPLATES, "own", STYLES["qwen and hermes"].replace("{{ tool | tojson }}", listing))
    node = {"properties": {"year": {"$ref": "#/$defs/year"}, "next": {"$ref": "#/$defs/node"}}}
    schema = {
        "properties": {"a": {"$ref": "#/$defs/year"}, "b": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
        "$defs": {"year": {"enum": ["2024"]}, "node": node},
    }
    offer = ToolOffer([{"type": "function", "function": {"name": "f", "parameters": schema}}], {"f": schema})
    prompt = TOKENIZER.decode(encoded("own", offer).ids)
    assert """f a:['2024']{} b:{"year": {"enum": ["2024"]}, "next": {"$ref": "#/$defs/node"}}""" in prompt


def test_a_bare_strict_call_cannot_slip_through_in_pythons_quotes():
    with pytest.raises(AssertionError, match="not allowed"):
        chat("llama 3", "strict").answer("{'name': 'tide', 'parameters': {'days': 70}}")
