"""A damaged or foreign tokenizer gets a message, at export and at load."""

import json
import pickle
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvport import KvportError, ModelFileError
from kvport.text.tokenizers import load_tokenizer, stored
from kvport_models.tokenizers import find, lookup, resolve

CASES = Path(__file__).parents[2] / "data" / "checkpoints"


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_is_not_run(tmp_path):
    meta = {"stoi": {"a": 0}, "itos": {0: "a"}, "extra": Touch(tmp_path / "ran")}
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta))
    assert resolve(tmp_path).size == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("meta.pkl", b"", "is empty"),
        ("meta.pkl", b"hello", "not a pickle"),
        ("meta.pkl", pickle.dumps([1]), "holds no dict"),
        ("meta.pkl", pickle.dumps({"vocab_size": 65}), "no 'stoi' and 'itos'"),
        ("meta.pkl", pickle.dumps({"stoi": {"a": 1 << 40}, "itos": {0: "a"}}), "ids from 0 to"),
        ("meta.pkl", pickle.dumps({"tokenizer": "tiktoken", "tiktoken_encoding": "gpt9"}), "no encoding 'gpt9'"),
        ("meta.pkl", b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "nested past the limit"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer.json", b"[" * 100_000, "not valid UTF-8 JSON"),
        ("tokenizer.json", b'{"model": 3}', "not a valid tokenizer.json"),
        ("vocab.json", b'{"a": 0}', "no tokenizer"),
        ("tokenizer_v3.json", b'{"char_to_id": {"a": 4}}', "decimal code points"),
        ("tokenizer.model", b"IQ== 0\n", "not a SentencePiece model"),
        ("notes.md", b"hello", "not named like a tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KvportError, match=message):
        resolve(tmp_path / name)


def test_nothing_there(tmp_path):
    assert find([tmp_path]) is None
    for source, message in [(tmp_path, "holds no tokenizer"), ("missing.json", "no tokenizer at"), (3, "int is not")]:
        with pytest.raises(KvportError, match=message):
            resolve(source)


def test_several_models_in_a_folder_are_not_guessed_between(tmp_path):
    for name in ("a.model", "b.model"):
        (tmp_path / name).write_bytes(b"x")
    with pytest.raises(KvportError, match=r"a\.model, b\.model"):
        find([tmp_path])


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    clean = CASES / "rdt-gqa" / "tokenizer.json"
    saved = tmp_path / "tökenizer copy.json"
    saved.write_text(clean.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert resolve(saved).spec == resolve(clean).spec


def test_size_limits(tmp_path):
    with (tmp_path / "tokenizer.json").open("wb") as stream:
        stream.truncate(lookup.MAX_FILE_BYTES + 1)
    with pytest.raises(KvportError, match="over 128 MB"):
        resolve(tmp_path)
    with pytest.raises(ModelFileError, match="pieces"):
        load_tokenizer({"kind": "characters", "pieces": ["a"] * (stored.MAX_PIECES + 1)})


@pytest.mark.parametrize(
    "name", ["nanogpt-char/meta.pkl", "cognet-char/tokenizer_v3.json", "rdt-gqa/tokenizer.json", "bpe"]
)
def test_corrupted_files_are_refused_or_work(name, sentencepiece_file, tmp_path):
    source = sentencepiece_file("bpe-bytes") if name == "bpe" else CASES / name
    clean, path, generator, refused = source.read_bytes(), tmp_path / source.name, random.Random(0), 0
    for _ in range(100):
        cut = generator.randrange(len(clean))
        path.write_bytes(clean[:cut] + generator.choice([b"", generator.randbytes(1) + clean[cut + 1 :]]))
        try:
            tokenizer = load_tokenizer(json.loads(json.dumps(resolve(path).spec)))
            assert isinstance(tokenizer.decode(tokenizer.encode("a b")), str)
        except KvportError:
            refused += 1
    assert refused > 30


values = st.recursive(st.none() | st.integers(-1, 3) | st.text("ab= ", max_size=4), st.lists, max_leaves=4)
fields = ["pieces", "aliases", "unknown_id", "prefix_ids", "silent_ids", "json", "pattern", "tokens"]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.sampled_from(["characters", "tokenizers", "tiktoken", "future"]),
    st.dictionaries(st.sampled_from(fields), values),
)
def test_any_spec_is_refused_or_works(kind, rest):
    try:
        tokenizer = load_tokenizer({"kind": kind, **rest})
    except ModelFileError as error:
        assert "export it again" in str(error)
    else:
        assert isinstance(tokenizer.decode(range(5)), str)


def test_a_text_that_tiktoken_gives_up_on_is_refused(encodings):
    tokenizer, text = load_tokenizer(resolve(encodings["r50k"]).spec), " " * 1_040_000 + "x"
    for encode in (tokenizer.encode, lambda text: tokenizer.encode_parts([text], frozenset())):
        with pytest.raises(KvportError, match="cannot encode this text"):
            encode(text)
