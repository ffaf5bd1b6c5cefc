"""Even random logits give JSON that fits the schema, with every kind of tokenizer."""

import json

import jsonschema
import numpy as np
import pytest

from kvport import KvportError
from kvport.text.schema import SchemaProcessor
from kvport.text.tokenizers import load_tokenizer
from kvport_models.tokenizers import code_points, resolve

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["café", "a b"]}, "maxItems": 2},
        "age": {"$ref": "#/$defs/age"},
    },
    "required": ["name", "tags", "age"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 0, "maximum": 120}},
}


def generate(vocabulary, schema, seed, padding=0):
    tokenizer, size = load_tokenizer(vocabulary.spec), vocabulary.size + padding
    processor = SchemaProcessor(tokenizer, schema, vocabulary.eos_ids, size)
    generator, ids = np.random.default_rng(seed), []
    while not processor.finished:
        ids.append(int(processor.mask(generator.normal(size=size)).argmax()))
        processor.accept(ids[-1])
    assert max(ids) < vocabulary.size
    return tokenizer.decode(token for token in ids if token not in vocabulary.eos_ids)


@pytest.fixture(params=["bytes", "characters", "byte-level", "sentencepiece", "tiktoken"])
def vocabulary(request, trained, encodings, sentencepiece_file):
    sources = {
        "bytes": "bytes",
        "characters": code_points(256),
        "byte-level": trained["byte-level"],
        "sentencepiece": sentencepiece_file("bpe-bytes"),
        "tiktoken": encodings["r50k"],
    }
    return resolve(sources[request.param])


def test_output_validates(vocabulary):
    documents = [generate(vocabulary, SCHEMA, seed, padding=40) for seed in range(20)]
    for document in documents:
        jsonschema.validate(json.loads(document), SCHEMA)
    assert len(set(documents)) == 20


def test_a_bare_number_ends_with_or_without_an_end_token(vocabulary):
    numbers = [json.loads(generate(vocabulary, {"type": "integer"}, seed)) for seed in range(10)]
    assert all(isinstance(number, int) for number in numbers)
    assert max(map(abs, numbers)) > 9


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"enum": [object()]}, "plain JSON data"),
        ({"const": "a" * (1 << 20)}, "over the limit"),
    ],
)
def test_unusable_schemas(schema, message):
    with pytest.raises(KvportError, match=message):
        generate(resolve("bytes"), schema, 0)


def test_a_vocabulary_that_cannot_write_the_schema():
    with pytest.raises(KvportError, match="lacks a character"):
        generate(code_points(100), SCHEMA, 0)
    with pytest.raises(KvportError, match="has no tokenizer"):
        SchemaProcessor(load_tokenizer({"kind": "none"}), SCHEMA, [], 10)
