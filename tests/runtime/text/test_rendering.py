"""Every message's text reaches the model, in order, or the chat is refused. transformers' rendering is the judge."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from chats import STYLES, TOKENIZER, chat_session
from kvport import KvportError, Settings
from kvport.conversation import converse
from kvport.settings import MAX_STOP_STRINGS
from kvport.text.chat.messages import ChatPrompt
from kvport.text.prompts import encode_prompt


def template(text="{{ m.content }}", among="messages", check=""):
    return "{% for m in " + among + " %}" + check + "<|turn|>{{ m.role }}\n" + text + "<|over|>{% endfor %}"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*ids, content=""):
    calls = [{"id": one, "type": "function", "function": {"name": "f", "arguments": {"x": one}}} for one in ids]
    return said("assistant", content, tool_calls=calls)


def result(call_id):
    return said("tool", f"Result {call_id}.", tool_call_id=call_id)


def shown(source, messages):
    info = chat_session(None, source).manifest
    return TOKENIZER.decode(encode_prompt(ChatPrompt.read(messages), Settings(), TOKENIZER, info).ids)


def original(source, messages):
    return render_jinja_template([messages], chat_template=source, add_generation_prompt=True)[0][0]


CHAT = [said("system", "Be brief."), said("user", "user"), said("assistant", "Yes?"), said("user", "When is it?")]
PARTS = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"


@pytest.mark.parametrize(
    "text",
    [
        "{{ m.content | trim | upper }}",
        "{{ m.content | tojson(true) | e }}",
        "{{ m.content | replace('/quiet', '') }}",
        "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content | replace('\\n', ' ') }}",
    ],
)
def test_a_template_may_trim_and_escape_and_drop_earlier_thinking(text):
    messages = [said("user", ' "é"\n<b> /quiet '), said("assistant", "<think>Hm.</think>Yes?"), said("user", "")]
    assert shown(template(text), messages) == original(template(text), messages)


@pytest.mark.parametrize(
    "text",
    [PARTS, "{{ m.content[0].text }}", "{% if m.role == 'system' %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"],
)
def test_a_template_that_reads_lists_of_parts_gets_them(text):
    assert shown(template(text), CHAT) == original(template(), CHAT)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (template(among="messages[-1:]"), "leaves out the system message that begins 'Be brief.'"),
        (template(among="messages if m.role != 'assistant'"), "leaves out the assistant message"),
        (template("{{ m.content if loop.index != 2 }}"), "leaves out the user message that begins 'user'"),
        (template("{{ m.content.split(' is')[0] }}"), "cuts the user message"),
        (template("{{ m.content if m.content[:2] != 'Wh' }}"), "cuts the user message that begins 'When"),
        (template(among="messages | reverse"), "changes the order"),
    ],
)
def test_a_template_that_loses_text_is_refused(source, cause):
    messages = [*CHAT[:3], said("user", "Say."), CHAT[2], CHAT[3]] if "loop.index" not in source else CHAT[1:2] * 3
    with pytest.raises(KvportError, match=cause):
        shown(source, messages)


@pytest.mark.parametrize("otherwise", ["{% continue %}", "{{ raise_exception('No.') }}"])
@pytest.mark.parametrize(
    ("unwanted", "opening"),
    [
        ("not loop.first", [said("system", "One.\n\nTwo."), said("user", "A")]),
        ("true", [said("user", "One.\n\nTwo.\n\nA")]),
    ],
)
def test_instructions_reach_a_template_that_takes_one_system_message_or_none(unwanted, opening, otherwise):
    source = template(check="{% if m.role == 'system' and " + unwanted + " %}" + otherwise + "{% endif %}")
    messages = [said("system", "One."), said("developer", "Two."), said("user", "A"), said("assistant", "B")]
    expected = [*opening, messages[-1], said("user", "Three.\n\nC")]
    assert shown(source, [*messages, said("system", "Three."), said("user", "C")]) == original(source, expected)


def in_order(text, *pieces):
    places = [text.index(piece) for piece in pieces]
    return places == sorted(places)


@pytest.mark.parametrize("style", STYLES)
def test_results_follow_the_order_of_their_calls(style):
    first, second = ([calling("b", "a", "c"), *map(result, order)] for order in ("cab", "bac"))
    prompt = shown(STYLES[style], [CHAT[1], *first])
    assert prompt == shown(STYLES[style], [CHAT[1], *second])
    assert in_order(prompt, "Result b.", "Result a.", "Result c.")


ALTERNATING = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('Alternate.') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
)


@pytest.mark.parametrize("check", ["", ALTERNATING])
def test_text_beside_calls_reaches_a_template_that_writes_one_or_the_other(check):
    source = check + STYLES["qwen and hermes"].replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    assert in_order(
        shown(source, [CHAT[1], calling("a", content="I look."), result("a"), *CHAT[2:]]), "I look.", "<call>", "Result"
    )


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([calling("a", "b"), result("b")], "call 'a' has no result"),
        ([calling("a", "b"), result("b"), CHAT[1], result("a")], "call 'a' has no result"),
        ([said("tool", "Noon.")], "tool_call_id"),
        ([{"from": "human", "value": "Hi"}], "messages.0.role"),
        ([{"role": "user", "text": "Hi"}], 'needs its text in "content"'),
        ([{"role": "assistant", "text": "Hi"}], 'needs its text in "content"'),
        ([said("user", [{"type": "text", "text": "See."}, {"type": "image_url"}])], r"content\.1: .* takes text only"),
        ([said("user", "See.", images=["a.png"])], "takes text only"),
        ([], "at least 1"),
    ],
)
def test_messages_that_would_be_misread_are_refused(messages, cause):
    with pytest.raises(KvportError, match=cause):
        shown(STYLES["qwen and hermes"], messages)


@pytest.mark.parametrize("new_tokens", [0, 3])
@pytest.mark.parametrize(("overflow", "dropped"), [("slide", 10), ("shift", 20)])
def test_a_prompt_that_is_cut_says_so(toy, overflow, dropped, new_tokens):
    events = list(toy(context_length=20).events(["a" * 30], overflow=overflow, max_new_tokens=new_tokens))
    assert f"{dropped} of its 30 tokens were dropped" in events[0].notice
    assert (events[-1].result.notices, events[-1].result.dropped_tokens) == ((events[0].notice,), dropped)


def test_a_stream_of_text_warns_of_a_cut_prompt_and_not_of_a_long_answer(toy, recwarn):
    model = toy(context_length=20)
    list(model.stream("a" * 10, max_new_tokens=15, ignore_eos=True))
    assert not recwarn
    with pytest.warns(UserWarning, match="10 of its 30 tokens were dropped"):
        list(model.stream("a" * 30, max_new_tokens=3))


def test_the_end_of_a_turn_is_kept_beside_the_most_stop_strings():
    info = chat_session(None, "{% for m in messages %}{{ m.content }}\n### End\n{% endfor %}").manifest
    settings = Settings(stop=[f"stop {number}" for number in range(MAX_STOP_STRINGS)])
    assert encode_prompt(ChatPrompt.read(CHAT), settings, TOKENIZER, info).form.end_text == "\n### End"


def test_a_conversation_says_when_it_forgets(toy):
    chat = converse(toy(context_length=60, chat_template="{{ messages | join('', 'content') }}"), max_new_tokens=5)
    first, second = (list(chat.reply("a" * 30)) for _ in range(2))
    assert not first[-1].result.notices
    assert "forgotten" in second[0].notice and second[-1].result.notices == (second[0].notice,)
