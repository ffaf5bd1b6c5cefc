"""Small tokenizers of every kind, trained here by the libraries that judge them."""

import io
import random
from collections import Counter

import pytest
import sentencepiece
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PHRASES = 'the otter carries a copper kettle near pier; baker\'s naïve café 12 345 你好 мир <b> [x] {"k": 1}, and.'
WORDS = PHRASES.split()
LINES = [" ".join(random.Random(seed).choices(WORDS, k=12)) for seed in range(200)]

# Groups digits in threes with a possessive quantifier, as cl100k_base does.
DIGIT_GROUPS = r"[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"

LLAMA_STYLE = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
SENTENCEPIECE_OPTIONS = {
    "unigram": {},
    "unigram-bytes": {"byte_fallback": True},
    "unigram-symbols": {"user_defined_symbols": ["\n", "<sep>"]},
    "bpe": {"model_type": "bpe"},
    "bpe-bytes": {"model_type": "bpe", **LLAMA_STYLE},
    "bpe-symbols": {"model_type": "bpe", "user_defined_symbols": ["\n", "<sep>"], "add_dummy_prefix": False},
    "char": {"model_type": "char"},
}


@pytest.fixture(scope="session")
def texts():
    """Seeded mixtures of known words, odd spacing, unseen characters and text that spells special tokens."""
    unseen, special = ["🙂", "漢字", "ﬁ", "Z", "1234567"], ["<s>", "</s>", "<0x41>", "<sep>", "<unk>"]
    parts = [*WORDS, *"   \n\t", "  ", "\n\n", *unseen, *special]
    generator = random.Random(0)
    return ["", " ", *("".join(generator.choices(parts, k=generator.randint(1, 12))) for _ in range(400))]


@pytest.fixture(scope="session")
def sentencepiece_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")

    def train(name):
        path = folder / f"{name}.model"
        if not path.exists():
            options, model = SENTENCEPIECE_OPTIONS[name], io.BytesIO()
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(LINES),
                model_writer=model,
                vocab_size=100 + 256 * options.get("byte_fallback", False),
                hard_vocab_limit=False,
                minloglevel=2,
                num_threads=1,
                **options,
            )
            path.write_bytes(model.getvalue())
        return path

    return train


@pytest.fixture(params=SENTENCEPIECE_OPTIONS)
def each_sentencepiece_file(request, sentencepiece_file):
    return sentencepiece_file(request.param)


def _trained(model, pre_tokenizer, decoder, trainer):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    tokenizer.train_from_iterator(LINES, trainer)
    return tokenizer


@pytest.fixture(scope="session")
def trained():
    """One tokenizer for each way in which the `tokenizers` library joins tokens."""
    common = {"special_tokens": ["<unk>", "</s>"], "show_progress": False}
    alphabet, words = pre_tokenizers.ByteLevel.alphabet(), pre_tokenizers.Whitespace()
    return {
        "byte-level": _trained(
            models.BPE(),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
            trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, **common),
        ),
        "metaspace": _trained(
            models.BPE(unk_token="<unk>"),
            pre_tokenizers.Metaspace(),
            decoders.Metaspace(),
            trainers.BpeTrainer(vocab_size=80, **common),
        ),
        "word-piece": _trained(
            models.WordPiece(unk_token="<unk>"),
            words,
            decoders.WordPiece(),
            trainers.WordPieceTrainer(vocab_size=90, **common),
        ),
        "word-suffix": _trained(
            models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"),
            words,
            decoders.BPEDecoder(),
            trainers.BpeTrainer(vocab_size=90, end_of_word_suffix="</w>", **common),
        ),
        "word-level": _trained(models.WordLevel(unk_token="<unk>"), words, None, trainers.WordLevelTrainer(**common)),
    }


@pytest.fixture(scope="session")
def encodings():
    """tiktoken encodings whose tokens are the bytes and each word's beginnings, with a gap before the end token."""
    spaced = [(" " * n + word).encode() for word in [*WORDS, "1234", "\n\n"] for n in (0, 1)]
    beginnings = Counter(word[:end] for word in spaced for end in range(2, len(word) + 1))
    tokens = [bytes([byte]) for byte in range(256)] + sorted(beginnings, key=len)
    ranks, special = {token: rank for rank, token in enumerate(tokens)}, {"<|endoftext|>": len(tokens) + 3}
    patterns = {"r50k": r50k_pat_str, "digit-groups": DIGIT_GROUPS}
    return {
        name: tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        for name, pattern in patterns.items()
    }
