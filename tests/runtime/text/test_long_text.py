"""A text encoded in pieces has the ids of the whole."""

import pytest
import tokenizers

from kvport.text import prompts
from kvport.text.tokenizers import load_tokenizer
from kvport.text.tokenizers.long_text import encode_in_pieces
from kvport_models.tokenizers import resolve


@pytest.mark.parametrize("kind", ["byte-level", "metaspace", "word-piece", "unigram", "bpe-bytes", "digit-groups"])
@pytest.mark.parametrize("spaces", [True, False])
def test_the_ids_are_those_of_the_whole_text(kind, spaces, texts, trained, encodings, sentencepiece_file):
    tokenizer = load_tokenizer(resolve((trained | encodings).get(kind) or sentencepiece_file(kind)).spec)
    text, read = "".join(texts) if spaces else "".join("".join(texts).split()), []

    def pieces():
        for start in range(0, len(text), 700):
            read.append(start)
            yield text[start : start + 700]

    ids = encode_in_pieces(pieces(), tokenizer)
    first = next(ids)
    assert len(read) <= 2 < len(text) / 700
    assert [first, *ids] == tokenizer.encode(text, add_special_tokens=False)


def test_a_long_prompt_gets_the_tokens_that_are_added_at_both_ends(texts, trained, monkeypatch):
    original = tokenizers.Tokenizer.from_str(trained["byte-level"].to_str())
    original.post_processor = tokenizers.processors.TemplateProcessing(
        single="<unk> $A </s>", special_tokens=[("<unk>", 0), ("</s>", 1)]
    )
    monkeypatch.setattr(prompts, "_ENCODED_WHOLE", 700)
    monkeypatch.setattr(prompts, "_PIECE", 700)
    text = "".join(texts)
    assert prompts.text_ids(text, load_tokenizer(resolve(original).spec)) == original.encode(text).ids
