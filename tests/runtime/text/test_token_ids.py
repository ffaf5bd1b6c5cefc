"""A stored tokenizer gives the ids and the text that its original gives."""

import json
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers

from kvport import KvportError
from kvport.text.tokenizers import load_tokenizer
from kvport_models.tokenizers import code_points, find, resolve

CASES = Path(__file__).parents[2] / "data" / "checkpoints"


def stored(source):
    """The tokenizer after a trip through JSON, as in a model file."""
    return load_tokenizer(json.loads(json.dumps(resolve(source).spec)))


def from_meta(tmp_path, **meta):
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta))
    return stored(tmp_path)


def assert_same_as_transformers(name, texts, kind="AutoTokenizer"):
    import transformers

    original, ours = getattr(transformers, kind).from_pretrained(name), stored(name)
    for text in texts:
        ids = original.encode(text)
        assert ours.encode(text) == ids
        assert ours.encode(text, add_special_tokens=False) == original.encode(text, add_special_tokens=False)
        assert ours.decode(ids) == original.decode(ids, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize(
    "case", ["nanogpt-char", "reallm-default", "reallm-window-swiglu-spm", "cognet-char", "cognet-bpe", "rdt-gqa"]
)
def test_reference_cases(case):
    facts, expected = json.loads((CASES / case / "case.json").read_text()), np.load(CASES / case / "expected.npz")
    tokenizer = stored(find([CASES / "nowhere", CASES / case]))
    assert tokenizer.encode(facts["prompt"]) == expected["greedy_prompt"].tolist()
    assert tokenizer.decode(expected["greedy_ids"]) == facts["greedy_text"]


@pytest.mark.parametrize("name", ["byte-level", "metaspace", "word-piece", "word-suffix", "word-level"])
def test_a_tokenizer_that_the_user_trained(name, trained, texts, tmp_path):
    original = trained[name]
    original.save(str(tmp_path / "mine.json"))
    ours = stored(tmp_path / "mine.json")
    for text in texts:
        ids = original.encode(text).ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == original.decode(ids, skip_special_tokens=False)
    assert resolve(original).eos_ids == [original.token_to_id("</s>")]


def test_training_settings_are_dropped_and_a_missing_decoder_is_supplied(trained):
    careless = tokenizers.Tokenizer.from_str(trained["byte-level"].to_str())
    careless.decoder, careless.model.dropout = None, 0.9
    careless.enable_truncation(2)
    careless.enable_padding(length=50)
    text = "the otter carries a kettle"
    ids = stored(careless).encode(text)
    assert ids == trained["byte-level"].encode(text).ids
    assert stored(careless).decode(ids) == text


def test_sentencepiece(each_sentencepiece_file, texts):
    original = sentencepiece.SentencePieceProcessor(str(each_sentencepiece_file))
    vocabulary = resolve(each_sentencepiece_file)
    ours = stored(vocabulary)
    for text in texts:
        ids = original.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode([1, *ids, 2]) == original.decode([1, *ids, 2])
    assert (vocabulary.start_ids, vocabulary.eos_ids) == ([original.bos_id()], [original.eos_id()])
    assert vocabulary.size == ours.size == original.vocab_size()


@pytest.mark.parametrize("name", ["r50k", "digit-groups"])
def test_tiktoken(name, encodings, texts):
    original, ours = encodings[name], stored(encodings[name])
    portable = tokenizers.Tokenizer.from_str(ours.tokenizer_json())
    for text in [*texts, "a<|endoftext|>b"]:
        ids = original.encode(text, allowed_special="all")
        assert ours.encode(text) == ids == portable.encode(text).ids
        assert ours.decode(ids) == text == portable.decode(ids, skip_special_tokens=False)
    assert resolve(original).eos_ids == [original.eot_token]


def test_a_transformers_folder(texts):
    assert_same_as_transformers(str(CASES / "rtn-int8" / "base"), texts)


def test_a_transformers_folder_that_adds_a_start_token(sentencepiece_file, texts, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_file("bpe-bytes").read_bytes())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": "{{ bos_token }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_same_as_transformers(str(tmp_path), texts)
    vocabulary = resolve(tmp_path)
    assert stored(vocabulary).encode("the")[0] == 1
    assert (vocabulary.chat_template, vocabulary.special_tokens["bos_token"]) == ("{{ bos_token }}", "<s>")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"])
def test_hub_tokenizers(name, texts):
    assert_same_as_transformers(name, texts, "PreTrainedTokenizerFast")  # AutoTokenizer drops steps of SmolLM2's.


@pytest.mark.hub
def test_a_published_sentencepiece_model(texts):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("google-t5/t5-small", "spiece.model")
    original, ours = sentencepiece.SentencePieceProcessor(path), stored(path)
    assert [ours.encode(text) for text in texts] == original.encode(texts)


@pytest.mark.hub
def test_gpt2_by_name_and_from_a_meta_file_is_tiktokens(texts):
    import tiktoken
    from huggingface_hub import hf_hub_download
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    files = [hf_hub_download("openai-community/gpt2", name) for name in ("merges.txt", "vocab.json")]
    ranks, special = data_gym_to_mergeable_bpe_ranks(*files), {"<|endoftext|>": 50256}
    original = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)
    texts = [*texts, "a<|endoftext|>b"]
    for source in ("gpt2", CASES / "reallm-tiktoken-meta", original):
        ours = stored(source)
        assert [ours.encode(text) for text in texts] == [original.encode(t, allowed_special="all") for t in texts]


def test_pieces_are_read_by_character_and_written_whole(tmp_path):
    pieces = ["a", "b", "ab", "\n", "a"]
    stoi = OrderedDict((piece, number) for number, piece in enumerate(pieces))
    tokenizer = from_meta(tmp_path, stoi=stoi, itos=dict(enumerate(pieces)))
    assert tokenizer.encode("ab\n") == [4, 1, 3]
    assert tokenizer.decode([2, 0, 3]) == "aba\n"


def test_numeric_meta(tmp_path):
    itos = {number: str(12 - number) for number in range(13)}
    tokenizer = from_meta(tmp_path, tokenizer="numeric_range", stoi={v: k for k, v in itos.items()}, itos=itos)
    assert tokenizer.encode("12") == [11, 10]
    assert tokenizer.decode([0, 12]) == "120"


def test_a_space_falls_back_to_its_marker(tmp_path):
    tokenizer = from_meta(tmp_path, tokenizer="sentencepiece", stoi={"▁": 0, "a": 1, "▁a": 2}, itos=["▁", "a", "▁a"])
    assert tokenizer.encode("a a") == [1, 0, 1]
    assert tokenizer.decode([1, 2]) == "a a"


def test_cognet_dialects_and_fallback(tmp_path):
    (tmp_path / "tokenizer_v3.json").write_text(json.dumps({"chars": ["a", " ", "b"], "vocab_size": 3}))
    assert stored(tmp_path).encode("b?a") == [2, 1, 0]
    newer = stored(CASES / "cognet-char")
    assert newer.encode("\n") == [2, 1]
    assert newer.decode([0, 2, 1]) == "\x01"
    assert stored(code_points(256)).encode("aé漢") == [97, 233, 0]


def test_bytes_and_bare_ids():
    assert stored("bytes").encode("aé") == [97, 195, 169]
    ids = stored("none")
    assert ids.encode("5, 17 2\n") == ids.encode("[5,17,2]") == [5, 17, 2]
    assert ids.decode([5, 17, 2]) == "5 17 2"
    with pytest.raises(KvportError, match="'hello' is not one"):
        ids.encode("5 hello")


def test_a_character_outside_the_vocabulary_is_named():
    with pytest.raises(KvportError, match=r"'É' \(U\+00C9\)"):
        stored(CASES / "nanogpt-char").encode("3 Élan")


def test_a_lone_surrogate_is_refused():
    with pytest.raises(KvportError, match="not valid Unicode at character 2"):
        stored("bytes").encode("a\udcff")


@pytest.mark.parametrize("source", ["nanogpt-char", "reallm-window-swiglu-spm", "cognet-char", "bytes", "repeats"])
def test_the_equivalent_tokenizer_json(source):
    if source == "repeats":
        ours = load_tokenizer({"kind": "characters", "pieces": [*"3 belsa.\n", "", "e", "be"], "aliases": {"B": 2}})
    else:
        ours = stored(source if source == "bytes" else CASES / source)
    theirs = tokenizers.Tokenizer.from_str(ours.tokenizer_json())
    text = "3 belsa.\n  bel" + ("B" if source in ("repeats", "bytes") else "")
    assert theirs.encode(text).ids == ours.encode(text)
    assert theirs.get_vocab_size() == ours.size
    assert theirs.decode(list(range(ours.size))) == ours.decode(range(ours.size))


def test_transformers_tokenizers_written_in_python(sentencepiece_file, texts):
    from transformers import BertGenerationTokenizer, ByT5Tokenizer

    original = BertGenerationTokenizer(str(sentencepiece_file("unigram")))
    ours, plain = stored(original), [text for text in texts if "<" not in text]
    assert [ours.encode(text) for text in plain] == [original.encode(text) for text in plain]
    with pytest.raises(KvportError, match="Python code"):
        resolve(ByT5Tokenizer())
