"""Text that comes token by token equals the original library's decode of the whole."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from kvport.text.tokenizers import load_tokenizer
from kvport_models.tokenizers import resolve

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@pytest.fixture(scope="module")
def judged(trained, encodings, sentencepiece_file):
    """Each of our tokenizers, with the function that decodes for its original."""
    pairs = {
        name: (original, lambda ids, original=original: original.decode(ids, skip_special_tokens=False))
        for name, original in trained.items()
    }
    pairs["bytes"] = ("bytes", lambda ids: bytes(ids).decode(errors="replace"))
    pairs["tiktoken"] = (encodings["r50k"], encodings["r50k"].decode)
    for name in ("unigram", "bpe-bytes"):
        path = sentencepiece_file(name)
        pairs[name] = (path, sentencepiece.SentencePieceProcessor(str(path)).decode)
    return {name: (load_tokenizer(resolve(source).spec), decode) for name, (source, decode) in pairs.items()}


def pieces(tokenizer, prompt, new):
    decoder = tokenizer.stream(prompt)
    return [*map(decoder.push, new), decoder.flush()]


@seeded
@given(prompt=st.text("the otr.é🙂 \n", max_size=8), rest=st.text("the otr.é🙂 \n", max_size=8))
def test_the_pieces_are_what_follows_the_prompt(judged, prompt, rest):
    for name, (tokenizer, decode) in judged.items():
        before, new = tokenizer.encode(prompt), tokenizer.encode(rest)
        assert decode(before) + "".join(pieces(tokenizer, before, new)) == decode(before + new), name


@pytest.mark.parametrize(
    "name", ["byte-level", "metaspace", "word-piece", "word-suffix", "word-level", "bytes", "tiktoken"]
)
def test_any_ids_decode_as_in_the_original(judged, name):
    tokenizer, decode = judged[name]
    generator, known = random.Random(0), [token for token in range(tokenizer.size) if tokenizer.token_bytes(token)]
    for _ in range(300):
        ids = generator.choices(known, k=6)
        assert tokenizer.decode(ids) == decode(ids)


def test_a_leading_space_survives_after_a_prompt(judged):
    tokenizer, _ = judged["unigram"]
    assert "".join(pieces(tokenizer, tokenizer.encode("the"), tokenizer.encode("copper kettle"))) == " copper kettle"
    assert "".join(pieces(tokenizer, [1], tokenizer.encode("copper kettle"))) == "copper kettle"


@pytest.mark.parametrize("name", ["byte-level", "bpe-bytes", "bytes", "tiktoken"])
def test_a_character_split_over_tokens_comes_whole(judged, name):
    tokenizer, _ = judged[name]
    ids = tokenizer.encode("🙂漢")
    assert len(ids) >= 7
    assert [piece for piece in pieces(tokenizer, [], ids) if piece] == ["🙂", "漢"]
    assert "".join(pieces(tokenizer, ids[:-1], ids[-1:])) == "漢"


def test_ids_past_the_end_add_nothing(judged):
    for tokenizer, decode in judged.values():
        ids = tokenizer.encode("the otter")
        assert tokenizer.decode([tokenizer.size, *ids[:1], 1 << 40, -1, *ids[1:]]) == decode(ids)
        assert tokenizer.label(tokenizer.size) == f"<{tokenizer.size}>"


def test_labels(judged):
    assert judged["bytes"][0].label(0xE6) == "\\xe6"
    tokenizer, _ = judged["unigram"]
    assert "".join(map(tokenizer.label, [1, *tokenizer.encode("the otter")])) == "<s> the otter"


def test_bare_ids_are_set_apart_from_the_prompt():
    assert pieces(load_tokenizer({"kind": "none"}), [4], [5, 6]) == [" 5", " 6", ""]


def test_threads_share_a_tokenizer(judged, texts):
    tokenizer, _ = judged["byte-level"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: tokenizer.decode(tokenizer.encode(text)), texts)) == texts
