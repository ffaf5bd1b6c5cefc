"""Chooses a model's tokenizer, and checks that the two belong together."""

import base64
from dataclasses import replace

from tokenizers import Tokenizer

from kvport_models import tokenizers
from kvport_models.errors import LoadError
from kvport_models.family import Built
from kvport_models.loaded import Vocabulary
from kvport_models.options import LoadOptions

GPT2_SIZES = (50257, 50304)
_PADDING_MULTIPLES = [1 << power for power in range(3, 11)]
_WAY_OUT = "Give the tokenizer that it was trained with by --tokenizer, or use --tokenizer none for token ids."


def choose(built: Built, width: int, options: LoadOptions) -> tuple[Vocabulary, list[str]]:
    """The vocabulary for a model with `width` logits, and the notes for the user."""
    named = options.tokenizer is not None
    found = tokenizers.resolve(options.tokenizer) if named else built.find_tokenizer()
    if found is None and built.needs_tokenizer:
        raise LoadError(f"No tokenizer was found for this model of {width:,} symbols. {_WAY_OUT}")
    notes = [] if found else ["No tokenizer was found, so token ids go in and out. --tokenizer adds one."]
    vocabulary = found or tokenizers.resolve("none")
    size = vocabulary.size and min(vocabulary.size, width)
    # A large vocabulary is often a trainer's default, whatever tokenizer the user went on to choose.
    notes += _compare(vocabulary, width, exact=built.needs_tokenizer and not (named and width >= 1000))
    start = built.start_ids(vocabulary) if options.bos_token_id is None else [options.bos_token_id]
    eos = list(options.eos_token_id) or built.eos_ids(vocabulary)
    for flag, ids in {"--bos-token-id": [options.bos_token_id or 0], "--eos-token-id": options.eos_token_id}.items():
        if any(not 0 <= number < (size or width) for number in ids):
            raise LoadError(f"{flag} must lie between 0 and {(size or width) - 1:,}, the model's last token id.")
    start, eos = ([n for n in ids if isinstance(n, int) and 0 <= n < (size or width)] for ids in (start, eos))
    vocabulary = replace(vocabulary, chat_template=options.chat_template or vocabulary.chat_template)
    return replace(vocabulary, size=size, start_ids=start, eos_ids=list(dict.fromkeys(eos))), notes


def newline_ids(vocabulary: Vocabulary) -> list[int]:
    """The ids of a line break, or nothing if the vocabulary has none."""
    spec = vocabulary.spec
    match spec["kind"]:
        case "characters" if "\n" in spec["pieces"]:
            return [spec["pieces"].index("\n")]
        case "bytes":
            return [ord("\n")]
        case "tokenizers":
            return Tokenizer.from_str(spec["json"]).encode("\n", add_special_tokens=False).ids
        case "tiktoken":
            return [rank for rank, token in enumerate(spec["tokens"].split(" ")) if base64.b64decode(token) == b"\n"]
    return []


def _compare(vocabulary: Vocabulary, width: int, exact: bool) -> list[str]:
    size = vocabulary.size
    if size is None or size == width or any(width == -(-size // step) * step for step in _PADDING_MULTIPLES):
        return []
    sizes = f"The tokenizer ({vocabulary.origin}) has {size:,} symbols and the model has {width:,}."
    # Some tokenizers end with a few added tokens that the model was never given.
    if size > width + width // 1000 or (size < width and exact):
        raise LoadError(f"{sizes} {_WAY_OUT}")
    return [f"{sizes} Ids from {min(size, width):,} on are never used."]
