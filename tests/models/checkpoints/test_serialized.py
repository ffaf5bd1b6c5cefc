"""The stored form of tokenizers."""

import json

import pytest
from tokenizers import Tokenizer, models

from kvport_models.tokenizers.serialized import serialized


@pytest.mark.parametrize(
    ("first", "second", "as_text"),
    [("a", "é", True), ("a", "\n", True), ("a", " ", False), (" ", " ", False), ("#version", "s", False)],
)
def test_merges_read_back_as_they_were(first, second, as_text):
    pieces = dict.fromkeys([first, second, first + second])
    original = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [(first, second)]))
    stored = serialized(original)
    assert Tokenizer.from_str(stored).to_str() == original.to_str()
    assert isinstance(json.loads(stored)["model"]["merges"][0], str) == as_text


def test_other_kinds_are_stored_as_they_are():
    original = Tokenizer(models.Unigram([("<unk>", 0.0), ("a", -1.2345678901234567)], 0))
    assert serialized(original) == original.to_str()
