"""Chooses a model's tokenizer, and checks that the two belong together."""

import base64
from dataclasses import replace

from tokenizers import Tokenizer

from kvport_common.errors import ANOTHER_TOKENIZER, KvportError, Remedy
from kvport_models import tokenizers
from kvport_models.options import LoadOptions
from kvport_models.results import Built, Vocabulary

GPT2_SIZES = (50257, 50304)
_PADDING_MULTIPLES = [1 << power for power in range(3, 11)]
_WAY_OUT = "Give the tokenizer that it was trained with by --tokenizer, or use --tokenizer none for token ids."
NO_TOKENIZER = "No tokenizer was found, so token ids go in and out. --tokenizer adds one."


def choose_vocabulary(built: Built, width: int, options: LoadOptions) -> tuple[Vocabulary, list[str]]:
    """Return the tokenizer of a model with `width` logits, with its start and end tokens, and the notes."""
    named = options.tokenizer is not None
    found = tokenizers.resolve(options.tokenizer) if named else built.find_tokenizer()
    if found is None and built.needs_tokenizer:
        raise KvportError(f"No tokenizer was found for this model of {width:,} symbols. {_WAY_OUT}", ANOTHER_TOKENIZER)
    notes = [] if found else [NO_TOKENIZER]
    vocabulary = found or tokenizers.resolve("none")
    size = vocabulary.size and min(vocabulary.size, width)
    # A large vocabulary is often a trainer's default, whatever tokenizer the user went on to choose.
    notes += compare_sizes(vocabulary, width, exact=built.needs_tokenizer and not (named and width >= 1000))
    start = built.start_ids(vocabulary) if options.bos_token_id is None else [options.bos_token_id]
    eos = list(options.eos_token_id) or built.eos_ids(vocabulary)
    for option, ids in {"bos_token_id": [options.bos_token_id or 0], "eos_token_id": options.eos_token_id}.items():
        if any(not 0 <= number < (size or width) for number in ids):
            raise KvportError(
                f"--{option.replace('_', '-')} must lie between 0 and {(size or width) - 1:,}, "
                "the model's last token id.",
                Remedy(**{option: "N"}),
            )
    start = [number for number in start if isinstance(number, int) and 0 <= number < (size or width)]
    eos, dropped = _usable_end_tokens(eos, vocabulary, size or width)
    notes += dropped
    vocabulary = replace(vocabulary, chat_template=options.chat_template or vocabulary.chat_template)
    return replace(vocabulary, size=size, start_ids=start, eos_ids=list(dict.fromkeys(eos))), notes


def _usable_end_tokens(stated: list[int], vocabulary: Vocabulary, size: int) -> tuple[list[int], list[str]]:
    """Return the stated end tokens that the model can write, or else the tokenizer's, and a note on the rest."""
    usable = [number for number in stated if number in range(size)]
    if usable == stated:
        return usable, []
    others = ", ".join(repr(number) for number in stated if number not in usable)
    usable = usable or [number for number in vocabulary.eos_ids if number in range(size)]
    ending = f"Texts end at {', '.join(map(str, usable))}" if usable else "No token ends a text"
    return usable, [
        f"The stated eos_token_id {others} is not among the model's {size:,} ids. {ending}; see --eos-token-id."
    ]


def newline_ids(vocabulary: Vocabulary) -> list[int]:
    """Return the ids of a line break, or nothing if the vocabulary has none."""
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


def compare_sizes(vocabulary: Vocabulary, width: int, exact: bool) -> list[str]:
    """Refuse a tokenizer whose size cannot be that of a model with `width` logits, or note a small difference."""
    size = vocabulary.size
    if size is None or size == width or any(width == -(-size // step) * step for step in _PADDING_MULTIPLES):
        return []
    sizes = f"The tokenizer ({vocabulary.origin}) has {size:,} symbols and the model has {width:,}."
    # Some tokenizers end with a few added tokens that the model was never given.
    if size > width + width // 1000 or (size < width and exact):
        raise KvportError(f"{sizes} {_WAY_OUT}", ANOTHER_TOKENIZER)
    return [f"{sizes} Ids from {min(size, width):,} on are never used."]
