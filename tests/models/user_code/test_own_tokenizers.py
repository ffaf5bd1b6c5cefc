"""A tokenizer that the user wrote is stored so that it gives their ids, or is refused."""

import codecs
import json
import pickle
import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
from click.testing import CliRunner

import kvport
from kvport.text.tokenizers import load_tokenizer
from kvport_cli import main
from kvport_common.errors import KvportError
from kvport_exporter import export
from kvport_models import LoadOptions, Vocabulary, load, read_tokenizer
from kvport_models.results import Built
from kvport_models.tokenizers.choosing import choose_vocabulary

pytestmark = pytest.mark.usefixtures("own_imports")

UNSEEN = "the shore is near, the tides are here.  then 12 ships sail"
CODE = r"""
import collections, re
text = "the tide comes in, and the tide goes out.  12 ships sail near the shore here; then there are 112. " * 3
chars = sorted(set(text))

def joined(symbols, pair, new):
    out = []
    for symbol in symbols:
        if out and (out[-1], symbol) == pair:
            out[-1] = new
        else:
            out.append(symbol)
    return out

def learn(words, count, name):
    merges = {}
    for step in range(count):
        pair = collections.Counter(p for word in words for p in zip(word, word[1:])).most_common(1)[0][0]
        merges[pair] = name(pair, step)
        words = [joined(word, pair, merges[pair]) for word in words]
    return merges

def applied(merges, symbols):
    for pair, new in merges.items():
        symbols = joined(symbols, pair, new)
    return list(symbols)

class Bytes:
    def __init__(self):
        self.merges = learn([list(word.encode()) for word in self.split(text)], 30, lambda _, step: 256 + step)
    def split(self, text):
        return [text]
    def encode(self, text):
        return [n for word in self.split(text) for n in applied(self.merges, word.encode())]

class Split(Bytes):
    def split(self, text):
        return re.findall(r"[a-z]+ ?|\d|[^a-z\d]", text)

class Words:
    def __init__(self):
        self.merges = learn([[*word, "</w>"] for word in text.split()], 30, lambda pair, _: "".join(pair))
        self.ids = {token: n for n, token in enumerate(["</w>", *chars, *self.merges.values()])}
        self.pairs = list(self.merges)
    def encode(self, text):
        return [self.ids[token] for word in text.lower().split() for token in applied(self.merges, [*word, "</w>"])]

class Marked(Split):
    def encode(self, text, bos, eos):
        return [1] * bos + [n + 3 for n in super().encode(text)] + [2] * eos

class Untrained(Bytes):
    def __init__(self):
        self.merges = {}

instance = Bytes()
"""


def own(extra=""):
    Path("own.py").write_text(CODE + extra)
    return runpy.run_path("own.py")


def ids_of(vocabulary, text=UNSEEN):
    return load_tokenizer(vocabulary.spec).encode(text)


@pytest.mark.parametrize("name", ["Bytes", "Split", "Words"])
def test_a_class_gives_its_own_ids_and_text(name):
    expected = own()[name]().encode(UNSEEN)
    stored = load_tokenizer(read_tokenizer(f"own.py:{name}").spec)
    assert stored.encode(UNSEEN) == expected and len(expected) < len(UNSEEN)
    assert stored.decode(expected).split() == UNSEEN.split()


def test_an_instance_by_name_or_as_an_object():
    instance = own()["instance"]
    assert ids_of(read_tokenizer("own.py:instance")) == ids_of(read_tokenizer(instance)) == instance.encode(UNSEEN)


@pytest.mark.parametrize(
    "core", ["[stoi[c] for c in TIDY]", "[1, *(stoi[c] + 2 for c in TIDY)]", "instance.encode(TIDY)"]
)
@pytest.mark.parametrize("tidy", ["text.strip()", "' '.join(text.lower().split())"])
def test_white_space_that_encode_tidies(core, tidy):
    names = own(f"stoi = {{c: n for n, c in enumerate(chars)}}\ndef encode(text): return {core.replace('TIDY', tidy)}")
    stored, text = load_tokenizer(read_tokenizer("own.py:encode").spec), f" {UNSEEN}  "
    assert stored.encode(text) == names["encode"](text)
    assert stored.decode(stored.encode(text)).split() == UNSEEN.split()


def test_an_offset_and_a_start_token_are_kept():
    expected = own()["Marked"]().encode(UNSEEN, bos=True, eos=False)
    vocabulary = read_tokenizer("own.py:Marked")
    assert (ids_of(vocabulary), load_tokenizer(vocabulary.spec).decode(expected)) == (expected, UNSEEN)


@pytest.mark.parametrize(
    ("name", "reason"), [("Untrained", "no merges yet"), ("backwards", "same ids"), ("learn", "does not turn a text")]
)
def test_what_cannot_be_stored_is_refused(name, reason):
    own("def backwards(text): return instance.encode(text[::-1])")
    with pytest.raises(KvportError, match=reason):
        read_tokenizer(f"own.py:{name}")


def lines(merges):
    return "".join(f"{a} {b}\r\n" for a, b in merges)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("merges.txt", lambda merges: codecs.BOM_UTF8 + lines(merges).encode()),
        ("own.model", lambda merges: f"minbpe v1\n\n1\n<|end|> 286\n{lines(merges)}".encode()),
        ("merges.pkl", pickle.dumps),
        ("merges.json", lambda merges: json.dumps(list(merges)).encode()),
        ("own.json", lambda merges: json.dumps({"merges": {str(pair): n for pair, n in merges.items()}}).encode()),
    ],
)
def test_a_file_of_merges(name, written):
    instance = own()["instance"]
    Path(name).write_bytes(written(instance.merges))
    assert ids_of(read_tokenizer(name)) == instance.encode(UNSEEN)


def test_merges_that_leave_the_split_in_doubt_are_refused():
    Path("merges.txt").write_text(lines([b"th", b"12"]))  # GPT-4 cuts numbers after three digits, and GPT-2 does not.
    with pytest.raises(KvportError, match="both fit"):
        read_tokenizer("merges.txt")


def test_merges_beside_their_table_of_tokens():
    original = tokenizers.ByteLevelBPETokenizer()
    original.train_from_iterator(["12 12 12 12 ", "\n0000" * 4, own()["text"]], 300, show_progress=False)
    original.save_model(".")
    assert ids_of(read_tokenizer("merges.txt")) == original.encode(UNSEEN).ids
    Path("vocab.json").unlink()
    with pytest.raises(KvportError, match="beside a vocab"):
        read_tokenizer("merges.txt")


def script(code, width):
    net = f"torch.nn.Sequential(torch.nn.Embedding({width}, 4), torch.nn.Linear(4, {width}))"
    names = own(f"del instance\n{code}\nimport torch\n{net}(torch.tensor([encode(text[:40])[-9:]]))")
    return names, lambda: load("own.py", LoadOptions(allow_missing=("*",), context=8)).vocabulary


@pytest.mark.parametrize(
    ("code", "width"),
    [
        ("stoi = {c: n for n, c in enumerate(chars)}\nencode = lambda s: [stoi[c] + 2 for c in s]", 25),
        ("inner = Split()\ndef encode(text): return [n + 1 for n in inner.encode(text)]", 287),
        ("encode = lambda s: [0] + [byte + 3 for byte in s.encode()]", 259),
        (
            "import tiktoken\nranks = {bytes([n]): n for n in range(256)} | {b'th': 256, b'the': 257}\n"
            "inner = tiktoken.Encoding('t', pat_str=r'\\S+|\\s', special_tokens={'<s>': 258}, mergeable_ranks=ranks)\n"
            "encode = lambda s: [258, *inner.encode(s)]",
            259,
        ),
        (
            "import sentencepiece, io\nproto = io.BytesIO()\nsentencepiece.SentencePieceTrainer.train("
            "sentence_iterator=iter([text]), model_writer=proto, vocab_size=32, minloglevel=2, num_threads=1)\n"
            "inner = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())\n"
            "encode = lambda s: [n + 4 for n in inner.encode(s)]",
            36,
        ),
    ],
    ids=["characters", "own BPE", "bytes", "tiktoken", "SentencePiece"],
)
def test_a_scripts_encode_is_the_judge(code, width):
    names, vocabulary = script(code, width)
    assert ids_of(vocabulary()) == names["encode"](UNSEEN)


def test_padding_and_truncation_are_left_out():
    own("def fitted(text): return ([n + 1 for n in instance.encode(text)] + [0] * 16)[:16]")
    assert ids_of(read_tokenizer("own.py:fitted")) == [n + 1 for n in own()["instance"].encode(UNSEEN)]


def test_an_end_token_outside_the_vocabulary_gives_way_to_the_tokenizers():
    found = Vocabulary({"kind": "bytes"}, 256, "bytes", eos_ids=[3])
    chosen, notes = choose_vocabulary(Built(None, 8, lambda: found, eos_ids=lambda _: [50256]), 256, LoadOptions())
    assert chosen.eos_ids == [3] and "eos_token_id 50256" in notes[0]


def test_a_scripts_encode_that_cannot_be_stored_is_refused():
    _, vocabulary = script(
        "stoi = {c: n for n, c in enumerate(chars)}\nencode = lambda s: [stoi[c] ^ 1 for c in s]", 24
    )
    with pytest.raises(KvportError, match="same ids as your `encode`") as refusal:
        vocabulary()
    assert refusal.value.remedy.options == {"tokenizer": "none"}


def test_a_package_without_an_init_file_imports_its_own_tokenizer():
    script("encode = lambda s: [byte + 1 for byte in s.encode()]", 257)
    Path("src/tool").mkdir(parents=True)
    Path("own.py").rename("src/tool/sampling.py")
    Path("src/tool/__main__.py").write_text("from tool import sampling")
    loaded = load("src/tool/__main__.py", LoadOptions(allow_missing=("*",), context=8))
    assert ids_of(loaded.vocabulary, "a") == [98]


@pytest.mark.slow
def test_edit_adds_a_tokenizer():
    instance = own()["instance"]
    export(torch.nn.Sequential(torch.nn.Embedding(286, 4), torch.nn.Linear(4, 286)), "ids.onnx", context=8, threads=1)
    done = CliRunner().invoke(main, ["edit", "ids.onnx", "text.onnx", "--tokenizer", "own.py:Bytes"])
    assert done.exit_code == 0, done.output
    model = kvport.load("text.onnx")
    assert model.tokenizer.encode(UNSEEN) == instance.encode(UNSEEN) and not model.info.notes
    assert (
        "289 symbols" in CliRunner().invoke(main, ["edit", "ids.onnx", "x.onnx", "--tokenizer", "own.py:Marked"]).stderr
    )


@pytest.fixture
def folder():
    """A tokenizer of one's own, saved beside an architecture whose usual tokenizer splits digits."""
    from transformers import PreTrainedTokenizerFast

    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(["in 1912"] * 3, 300, special_tokens=["</s>"], show_progress=False)
    saved = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="</s>", chat_template="{{ messages }}")
    saved.save_pretrained("saved")
    Path("saved/config.json").write_text('{"model_type": "qwen2"}')
    return core


def test_a_folders_tokenizer_is_the_one_in_its_files_whatever_editor_saved_them(folder):
    clean = read_tokenizer("saved")
    assert ids_of(clean, "in 1912") == folder.encode("in 1912").ids and clean.eos_ids == [0]
    for file in Path("saved").iterdir():
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert read_tokenizer("saved") == clean
    Path("saved/chat_template.jinja").unlink()
    Path("saved/chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert read_tokenizer("saved") == clean
