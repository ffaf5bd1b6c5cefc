"""Reads Hugging Face tokenizers: a bare tokenizer.json, or transformers' with its template and special tokens."""

import codecs
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, processors

from kvport_common.errors import ANOTHER_TOKENIZER, KvportError, Remedy, require_library
from kvport_models.results import Vocabulary
from kvport_models.tokenizers import sentence_pieces
from kvport_models.tokenizers.serialized import serialized

# A bare tokenizer.json does not say which of its special tokens start and end a text.
START_NAMES = ("<s>", "[BOS]", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>")
END_NAMES = ("</s>", "[EOS]", "<eos>", "<|end_of_text|>", "<|endoftext|>")

_TOKENIZER_FILES = ("*.json", "*.jinja", "*/*.jinja", "merges.txt", "vocab.txt", "*.model", "*.tiktoken")

PROBES = ("", "Hello, world!", " two  spaces\n\tand 12345 more.\n", "Ünïcode: naïve café, 你好 🙂")


def from_json(text: str, origin: str) -> Vocabulary:
    """Read the text of a tokenizer.json. Its start and end tokens are told by their usual names."""
    tokenizer = _parse(text, origin)
    special = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    vocabulary = _stored(tokenizer, origin)
    vocabulary.start_ids = [special[name] for name in START_NAMES if name in special][:1]
    vocabulary.eos_ids = [special[name] for name in END_NAMES if name in special]
    return vocabulary


def from_pretrained(name: str, **place: str) -> Vocabulary:
    """Read the tokenizer of a transformers folder or hub repository."""
    require_library("transformers", f"The tokenizer of {name}")
    try:
        with _without_byte_order_marks(name) as source:
            tokenizer = _as_saved(source, place)
            vocabulary = from_transformers(tokenizer, name)
            vocabulary.chat_template = vocabulary.chat_template or _processors_template(source, place)
    except KvportError:
        raise
    except Exception as error:  # transformers lets through whatever its file parsers and the network raise.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise KvportError(
            f"No tokenizer could be loaded from {name}: {cause} Name another with --tokenizer.",
            ANOTHER_TOKENIZER,
        ) from error
    return vocabulary


def _as_saved(source: str, place: dict[str, str]) -> Any:
    """Load a tokenizer.json as it is. AutoTokenizer would rebuild it with the steps of the architecture's usual one."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not _file_of(source, "tokenizer.json", place):
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False, **place)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source, **place)
    if tokenizer.eos_token is None:  # The files may leave the special tokens to the defaults of a class.
        with suppress(ValueError, OSError):  # Such as a class that comes with the model's own code.
            usual = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **place).special_tokens_map
            known = tokenizer.get_vocab()
            names = {name: text for name, text in usual.items() if isinstance(text, str) and text in known}
            tokenizer.add_special_tokens(names | tokenizer.special_tokens_map)
    return tokenizer


def _processors_template(source: str, place: dict[str, str]) -> str | None:
    """Return the chat template that a vision-language folder keeps in the processor's file."""
    file = _file_of(source, "chat_template.json", place)
    return json.loads(Path(file).read_bytes())["chat_template"] if file else None


def _file_of(source: str, name: str, place: dict[str, str]) -> str | None:
    from transformers.utils import cached_file

    return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **place)


@contextmanager
def _without_byte_order_marks(source: str) -> Iterator[str]:
    """Yield the folder or, since transformers cannot read a byte-order mark, a copy of its small files without them."""
    files = [file for pattern in _TOKENIZER_FILES for file in Path(source).glob(pattern) if file.is_file()]
    if not any(map(_is_marked, files)):
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            copy = Path(folder, file.relative_to(source))
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        yield folder


def _is_marked(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def from_transformers(original: Any, origin: str) -> Vocabulary:
    """Put a transformers tokenizer into its stored form. One that needs Python code is refused."""
    tokenizer = _backend(original, origin)
    _check_same_ids(tokenizer, original, origin)
    vocabulary = _stored(tokenizer, origin)
    vocabulary.start_ids = [] if original.bos_token_id is None else [original.bos_token_id]
    vocabulary.eos_ids = [] if original.eos_token_id is None else [original.eos_token_id]
    template = original.chat_template
    vocabulary.chat_template = _one_template(template) if isinstance(template, dict) else template
    named = original.special_tokens_map
    vocabulary.special_tokens = {name: text for name, text in named.items() if isinstance(text, str)}
    return vocabulary


def _one_template(named: dict[str, str]) -> str | None:
    """Join named templates into one that takes `tool_use` when it is given tools, as transformers does."""
    if not {"default", "tool_use"} <= named.keys():
        return named.get("default")
    with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))  # As jinja2 does.
    return (
        "{% if tools is not none %}{{ '' }}"
        + with_tools
        + "{{ '' }}{% else %}{{ '' }}"
        + without
        + "{{ '' }}{% endif %}"
    )


def _parse(text: str, origin: str) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The tokenizers library raises the base class.
        raise KvportError(
            f"{origin} is not a valid tokenizer.json ({error}). Name another with --tokenizer.", ANOTHER_TOKENIZER
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    if tokenizer.decoder is None:
        _add_decoder(tokenizer)
    return tokenizer


def _add_decoder(tokenizer: Tokenizer) -> None:
    """Add the decoder that people who train a tokenizer often leave out. Spaces would show as Ġ or ▁."""
    steps = json.dumps(json.loads(tokenizer.to_str())["pre_tokenizer"])
    if '"ByteLevel"' in steps:
        tokenizer.decoder = decoders.ByteLevel()
    elif '"Metaspace"' in steps:
        tokenizer.decoder = decoders.Metaspace()


def _stored(tokenizer: Tokenizer, origin: str) -> Vocabulary:
    ids = tokenizer.get_vocab().values()
    if not ids:
        raise KvportError(
            f"The tokenizer from {origin} has no tokens. Name another with --tokenizer.", ANOTHER_TOKENIZER
        )
    return Vocabulary({"kind": "tokenizers", "json": serialized(tokenizer)}, max(ids) + 1, origin)


def _backend(original: Any, origin: str) -> Tokenizer:
    """Return a copy of the tokenizer in the `tokenizers` library, which is what the runtime has."""
    if hasattr(original, "backend_tokenizer"):
        return _parse(original.backend_tokenizer.to_str(), origin)
    if not hasattr(original, "sp_model"):
        raise _written_in_python(origin)
    tokenizer = sentence_pieces.convert(sentence_pieces.parse(Path(original.vocab_file).read_bytes(), origin), origin)
    tokenizer.add_tokens([token for _, token in sorted(original.added_tokens_decoder.items())])
    if original.encode("") == [original.bos_token_id]:
        start = (original.bos_token, original.bos_token_id)
        tokenizer.post_processor = processors.TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    return tokenizer


def _check_same_ids(tokenizer: Tokenizer, original: Any, origin: str) -> None:
    if any(tokenizer.encode(text).ids != original.encode(text) for text in PROBES):
        raise _written_in_python(origin)


def _written_in_python(origin: str) -> KvportError:
    return KvportError(
        f"The tokenizer from {origin} does part of its work in Python code, which a model file cannot hold. "
        "Give --tokenizer an equivalent tokenizer.json, or 'none' to work in token ids.",
        Remedy(tokenizer="none"),
    )
