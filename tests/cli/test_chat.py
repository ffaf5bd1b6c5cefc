"""`kvport chat`, and the conversations beneath it."""

import pytest

import kvport
from chats import Script, chat_session
from kvport.conversation import converse
from toy import chaotic, plain_greedy

TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}<a>"
SHORT = ("--temperature", 0, "--max-new-tokens", 4)


def after(text, context=10**9):
    return bytes(plain_greedy(chaotic, text.encode(), 4, context)).decode()


def answer(conversation, text):
    return list(conversation.reply(text))[-1].result


def test_roles_history_reset_and_exit(cli, toy):
    toy(chat_template=TEMPLATE)
    first = after("<s>S<u>one<a>")
    second = after(f"<s>S<u>one<a>{first}<u>two<a>")
    text = cli.text(
        "chat", "m", "--system", "S", *SHORT, stdin="\ufeffone\r\n\r\ntwo\r\n/reset\r\none\r\nexit\r\nmore\r\n"
    )
    assert text.splitlines() == [first, second, first]


@pytest.mark.parametrize("command", [("chat",), ("run", "--interactive")])
def test_without_a_template_the_text_goes_on(cli, toy, command):
    toy()
    first = after("one")
    second = after(f"one{first} two")
    third = after(f"one{first} two{second}")
    assert cli.text(*command, "m", "--prompt", "one", *SHORT, stdin=" two\n\n").splitlines() == [first, second, third]
    assert "needs a chat template" in cli.error(*command, "m", "--system", "S")


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_a_turn_reads_only_its_new_tokens(toy, template):
    model = toy(chat_template=template)
    conversation = converse(model, temperature=0, max_new_tokens=4, speculate=False)
    answer(conversation, "a long first message " * 5)
    model.passes.clear()
    answer(conversation, "two")
    assert model.passes[0] == [1 + len("<u>two<a>" if template else "two")]


def test_the_oldest_turns_go_and_the_system_message_stays(toy):
    conversation = converse(toy(chat_template=TEMPLATE, context_length=40), "S", temperature=0, max_new_tokens=4)
    answer(conversation, "one")
    second = answer(conversation, "two").text
    assert not conversation.forgot
    assert answer(conversation, "six").text == after(f"<s>S<u>two<a>{second}<u>six<a>")
    assert conversation.forgot


def test_plain_text_goes_on_past_the_context(toy):
    conversation, text = converse(toy(context_length=8), temperature=0, max_new_tokens=4), ""
    for line in ("one", "two", "three"):
        text += line + (reply := after(text + line, context=8))
        assert answer(conversation, line).text == reply


def test_a_refused_turn_is_not_remembered(toy):
    model = toy(chat_template=TEMPLATE, context_length=40)
    conversation = converse(model, temperature=0, max_new_tokens=4, overflow="stop")
    first = answer(conversation, "one").text
    with pytest.raises(kvport.KvportError, match="holds 40"):
        answer(conversation, "x" * 50)
    assert answer(conversation, "two").text == after(f"<u>one<a>{first}<u>two<a>")


def test_an_interrupt_ends_only_the_reply(cli, toy):
    def interrupted(tokens):
        if bytes(tokens) == b"<u>one<a>" + after("<u>one<a>")[:2].encode():
            raise KeyboardInterrupt
        return chaotic(tokens)

    toy(interrupted, chat_template=TEMPLATE)
    part = after("<u>one<a>")[:2]
    assert cli.text("chat", "m", *SHORT, stdin="one\ntwo\n").splitlines() == [part, after(f"<u>one<a>{part}<u>two<a>")]


def test_a_model_without_a_cache(cli, exported):
    path = exported("cognet-char")
    model = kvport.load(path)
    first = model.generate("The baker", temperature=0, max_new_tokens=4).text
    second = model.generate(f"The baker{first} co", temperature=0, max_new_tokens=4).text
    assert cli.text("chat", path, *SHORT, stdin="The baker\n co\n").splitlines() == [first, second]


@pytest.mark.hub
def test_turn_two_equals_a_fresh_run_on_the_whole_conversation(exported):
    from transformers import AutoTokenizer

    name, settings = "HuggingFaceTB/SmolLM2-135M-Instruct", {"temperature": 0, "max_new_tokens": 16}
    model = kvport.load(exported(name))
    conversation = converse(model, **settings)
    first, second = answer(conversation, "What is the capital of France?"), answer(conversation, "And of Italy?")
    turns = [("user", "What is the capital of France?"), ("assistant", first.text), ("user", "And of Italy?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    ids = AutoTokenizer.from_pretrained(name).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    fresh = model.generate(ids, **settings)
    assert (second.token_ids, second.prompt_tokens) == (fresh.token_ids, len(ids))
    assert second.reused_tokens >= first.prompt_tokens > fresh.reused_tokens


@pytest.mark.parametrize("command", [("chat",), ("run", "--chat")])
def test_switches_reach_the_template_and_the_answer_ends_with_its_turn(cli, toy, command):
    script = Script("Noon.")
    toy(script, **dict(chat_session(None, "qwen 3").manifest))
    assert cli.text(*command, "m", "--prompt", "When?", "--template-var", "ponder=false") == "Noon.\n"
    assert script.prompt.endswith("</ponder>\n\n")


@pytest.mark.parametrize(
    ("flags", "message"), [("--top-p 2", "top_p cannot be"), ("--prompt a --prompt b", "one prompt")]
)
def test_a_bad_flag_is_refused_before_the_model_is_loaded(cli, flags, message):
    assert message in cli.error("chat", "missing.onnx", *flags.split())
