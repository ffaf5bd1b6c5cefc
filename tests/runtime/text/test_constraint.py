"""Even random logits give text that fits its constraint, with every kind of tokenizer."""

import datetime
import decimal
import enum
import json
import pathlib
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from kvport import KvportError, Settings
from kvport.text.constraints.grammar import grammar_of
from kvport.text.constraints.matcher import GrammarConstraint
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
    processor = GrammarConstraint(tokenizer, grammar_of(Settings(json_schema=schema)), vocabulary.eos_ids, size)
    generator, ids = np.random.default_rng(seed), []
    while not processor.finished:
        processor.mask(logits := generator.normal(size=size))
        ids.append(int(logits.argmax()))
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
        ({"type": "array", "uniqueItems": True, "minItems": 2}, "uniqueItems"),
        ({"$ref": "#/$defs/a", "minItems": 2, "$defs": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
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
        GrammarConstraint(load_tokenizer({"kind": "none"}), grammar_of(Settings(json_schema=SCHEMA)), [], 10)


Colour = enum.StrEnum("Colour", "red green")
Cat, Dog = (pydantic.create_model(name, kind=(Literal[name], name), legs=(int, 4)) for name in ("cat", "dog"))
FIELDS = {
    "uuid4": pydantic.UUID4,
    "path": pathlib.Path,
    "bytes": bytes,
    "secret": pydantic.SecretStr,
    "decimal": decimal.Decimal,
    "date": datetime.date,
    "enum keys": dict[Colour, int],
    "literal keys": dict[Literal["a", "b"], Cat],
    "short keys": dict[Annotated[str, pydantic.Field(max_length=2)], bool],
    "uuid keys": dict[pydantic.UUID4, bool],
    "tagged union": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    "set": set[Colour],
    "sets in a list": list[frozenset[bool]] | None,
    "tuple": tuple[int, Colour],
    "not a number": Annotated[float, pydantic.Field(default=float("nan"), deprecated=True)],
}


def closing_soon(tokens):
    logits = spaced(tokens)
    logits[128:] -= 20
    logits[list(b'",}')] += 2
    return logits


@pytest.mark.parametrize("field", FIELDS)
def test_what_pydantic_writes_for_a_field_is_followed(toy, field):
    model = pydantic.create_model("Answer", value=FIELDS[field], __config__={"extra": "forbid"})
    schema = model.model_json_schema()
    results = toy(closing_soon).generate_batch(["x"] * 6, seed=0, json_schema=schema, max_new_tokens=400)
    whole = [result.text for result in results if result.finish_reason == "stop"]
    assert whole
    for text in whole:
        jsonschema.validate(json.loads(text), schema)
        assert field == "decimal" or model.model_validate_json(text)  # Its schema allows any string.


def test_the_most_optional_properties_are_followed(toy):
    schema = {"type": "object", "properties": {f"k{n}": {"type": "null"} for n in range(1000)}}
    assert toy(spaced).generate("x", json_schema=schema, max_new_tokens=8, seed=0).text.startswith("{")


def spaced(tokens):
    return np.random.default_rng(len(tokens)).standard_normal(256).astype(np.float32)


CHOICES = ["a", "a b", 'é"\\/\n', "🙂", ""]
PATTERN = r"^\d{1,3}(/[\w-]+)? ?é?$"
SUMS = 'start: sum\nsum: DIGIT ("+" DIGIT)* | "(" sum ")"\nDIGIT: /[0-9]/'


@pytest.mark.slow
@pytest.mark.parametrize("eos_ids", [[], [0]], ids=["no end token", "end token"])
@pytest.mark.parametrize(
    ("settings", "holds"),
    [
        ({"choices": CHOICES}, CHOICES.__contains__),
        ({"regex": PATTERN}, lambda text: re.fullmatch(PATTERN, text)),
        ({"grammar": SUMS}, lambda text: re.fullmatch(r"\(*\d(\+\d)*\)*", text) and text.count("(") == text.count(")")),
    ],
    ids=["choices", "regex", "grammar"],
)
def test_each_constraint_holds_on_200_samples(toy, settings, holds, eos_ids):
    bias = dict.fromkeys([0, *b'a \xc3\xf0"+b\\/'], 3)
    results = toy(spaced, eos_ids=eos_ids).generate_batch(["x"] * 200, seed=0, logit_bias=bias, **settings)
    assert [result.text for result in results if not holds(result.text) or result.finish_reason != "stop"] == []
    assert len({result.text for result in results}) >= 4


def test_a_constraint_that_is_given_replaces_the_default_one(toy):
    assert toy(defaults={"json_schema": {"type": "null"}}).generate("x", choices=["b"]).text == "b"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regex": "a(?=b)"}, "^The regex cannot be used: look-around"),
        ({"regex": "a" * 40_000}, "at most"),
        ({"choices": []}, "at least 1"),
        ({"choices": "ab"}, "choices cannot be"),
        ({"choices": ["a" * 1000] * 2000}, "over the limit"),
        ({"grammar": 'start: "a"\nb: c\nstart2: ('}, "line 3"),
        ({"grammar": "start: b"}, 'line 1, column 8: unknown name: "b"'),
        ({"grammar": "start: " + "(" * 9999}, "too deeply nested"),
        ({"grammar": " " * (2 << 20)}, "at most"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"json_schema": {"properties": {f"p{n}": {} for n in range(20_000)}}}, "20,000 optional properties"),
        ({"json_schema": {"items": {"oneOf": [{"const": n} for n in range(20_000)]}}}, "20,000 branches"),
        (
            {"json_schema": {"properties": {"user": {"properties": {"pin": {"pattern": "^(?!0)[0-9]+"}}}}}},
            r"the pattern \^\(\?!0\)\[0-9\]\+ of user.pin does not compile \(look-around",
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_or_oversized_constraint_gets_a_short_refusal(toy, settings, message):
    with pytest.raises(KvportError, match=message) as refusal:
        toy().generate("x", **settings)
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.5},
        {"exclusiveMinimum": 1, "exclusiveMaximum": 1.001},
        {"minimum": -0.25, "exclusiveMaximum": 0},
    ],
)
def test_an_exclusive_bound_holds_in_a_narrow_range(bounds):
    schema = {"type": "number"} | bounds
    for seed in range(30):
        jsonschema.validate(json.loads(generate(resolve("bytes"), schema, seed)), schema)
