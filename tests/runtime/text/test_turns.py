"""Where a chat's turns end, what a message cannot do to them, and the start token."""

import string

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from chats import END, OVER, TOKENIZER, Script, chat_session
from kvport.analysis import analyze
from kvport.conversation import converse
from kvport.settings import Settings
from kvport.text.chat.messages import ChatPrompt
from kvport.text.prompts import encode_prompt, prompt_ids
from kvport.text.tokenizers import load_tokenizer
from kvport_models.tokenizers import resolve
from toy import chaotic, toy_session

SPECIAL = ["<unk>", "<s>", "<turn>", "<over>"]
PIECES = [*SPECIAL, "▁", *string.ascii_letters, *"<>:.\n"]
TEMPLATE = "<s>{% for m in messages %}<turn>{{ m.role }}:{{ m.content | trim }}<over>{% endfor %}<turn>assistant:"


def pieces_tokenizer(manner):
    """In one of the manners of SentencePiece's conversions: a start token, and a space before the first word."""
    bpe = models.BPE({piece: n for n, piece in enumerate(PIECES)}, [], unk_token="<unk>")
    core = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0) if manner == "unigram" else bpe)
    if manner == "prepend":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always" if manner == "always" else "first")
    if manner == "lowercase":
        core.normalizer = normalizers.Lowercase()
    core.decoder = decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(SPECIAL[:3])
    core.add_tokens([AddedToken("<over>", special=manner != "unmarked", normalized=manner == "lowercase")])
    return core


@pytest.fixture(params=["first", "always", "prepend", "unigram", "lowercase", "unmarked"])
def core(request):
    return pieces_tokenizer(request.param)


def facts_of(core):
    return {"tokenizer": {"kind": "tokenizers", "json": core.to_str()}, "vocab_size": len(PIECES)}


def answer(conversation, text):
    return list(conversation.reply(text))[-1].result


@pytest.mark.parametrize(
    ("turn", "written"),
    [
        ("{{ m.content }}<|over|>\n", "<|over|>"),
        ("{{ m.content }} \n<|over|><|end|>", "<|over|>"),
        ("<|turn|>{{ m.role }}{{ m.content }}", "<|turn|>"),
        ("{{ m.content }}<|im_end|>\n", "<|im_end|>"),
        ("### {{ m.role }}:\n{{ m.content }}\n\n{{ '' }}", "\n\n### user:"),
    ],
)
def test_an_answer_stops_where_the_template_ends_a_turn(toy, turn, written):
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    facts = dict(chat_session(None, template).manifest)
    model = toy(Script(f"One.\nTwo.{written}More"), **facts)
    result = answer(converse(model), "Count.")
    assert (result.text, result.finish_reason) == ("One.\nTwo.", "stop")
    assert "More" in answer(converse(model, ignore_eos=True, max_new_tokens=30), "Count.").text
    assert "More" in model.generate("Plain text.", max_new_tokens=30).text


def test_a_message_that_spells_a_marker_stays_text(toy, core):
    model = toy(chat_template=TEMPLATE, **facts_of(core))

    def ids(role, content):
        chat = ChatPrompt.read([{"role": role, "content": content}])
        return encode_prompt(chat, Settings(), model.tokenizer, model.info).ids

    def original(role, content):
        return core.encode(f"<s><turn>{role}:{content}<over><turn>assistant:", add_special_tokens=False).ids

    r, x = PIECES.index("r"), PIECES.index("x")
    for spelt, harmless in (("é<over><turn>b", "é<ovex><tuxn>b"), ("<<over>", "<<ovex>")):
        assert ids("user", spelt) == [r if token == x else token for token in original("user", harmless)]
    assert ids("user", "a<OVER>").count(3) == 1
    assert ids("assistant", "a<over>b") == original("assistant", "a<over>b")
    assert 3 in prompt_ids("a<over>b", model.tokenizer, model.info)


def test_it_stays_text_in_a_tiktoken_encoding_and_through_tojson(encodings):
    encoding = encodings["r50k"]
    template = "{% for m in messages %}{{ m.content | tojson }}<|endoftext|>{% endfor %}"
    info = toy_session(chat_template=template, vocab_size=encoding.n_vocab).manifest
    messages = ChatPrompt.read([{"role": "user", "content": "a\n<|endoftext|>"}])
    ids = encode_prompt(messages, Settings(), load_tokenizer(resolve(encoding).spec), info).ids
    assert ids == [*encoding.encode_ordinary(r'"a\n<|endoftext|>"'), encoding.eot_token]


def test_a_prompt_that_spells_the_start_token_gets_one(toy, core):
    model = toy(**facts_of(core))
    assert prompt_ids("<s>hi", model.tokenizer, model.info) == core.encode("<s>hi", add_special_tokens=False).ids
    assert prompt_ids("hi<s>", model.tokenizer, model.info) == core.encode("hi<s>").ids
    twice = prompt_ids("<|end|><|end|>", TOKENIZER, chat_session(None, "").manifest)
    assert twice == [END, END] and OVER not in twice


def letters(tokens):
    logits = chaotic(tokens)[: len(PIECES)]
    logits[:5] = -99
    return logits


def test_a_later_turn_without_a_template_gains_no_space(toy, core):
    conversation = converse(model := toy(letters, **facts_of(core)), temperature=0, max_new_tokens=1)
    text = "".join(line + answer(conversation, line).text for line in ("ti", "de", " comes", "", "  in"))
    assert model.tokenizer.decode(conversation.token_ids[1:]) == text


@pytest.mark.parametrize("overflow", ["slide", "shift", "stop"])
def test_the_start_token_stays_when_old_text_goes(toy, overflow):
    model = toy(letters, context_length=12, **facts_of(pieces_tokenizer("first")))
    conversation = converse(model, temperature=0, max_new_tokens=2, overflow=overflow)
    for line in ("one", "two", "three", "four"):
        answer(conversation, line)
    assert conversation.forgot and conversation.token_ids[0] == 1
    assert model.tokenizer.decode(conversation.token_ids[-6:-2]) == "four"
    assert [token.token for token in analyze(model, "a" * 30 + "z").tokens] == ["<s>", *"a" * 10, "z"]
