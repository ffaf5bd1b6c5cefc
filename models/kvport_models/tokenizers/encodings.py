"""Reads tiktoken's encodings. Their ranks go into the file, so that running needs no download."""

import base64
from pathlib import Path

import tiktoken

from kvport_common.errors import ANOTHER_TOKENIZER, KvportError
from kvport_models.results import Vocabulary
from kvport_models.tokenizers import huggingface

# The same ranks as tiktoken's, from the host and the cache that exporting already uses.
ON_THE_HUB = {"gpt2": "openai-community/gpt2", "r50k_base": "openai-community/gpt2"}


def from_name(name: str) -> Vocabulary:
    """Download and read the encoding of this name."""
    known = tiktoken.list_encoding_names()
    if name not in known:
        raise KvportError(f"tiktoken has no encoding {name!r}. It has {', '.join(known)}.", ANOTHER_TOKENIZER)
    try:
        return _from_hub(name) if name in ON_THE_HUB else from_encoding(tiktoken.get_encoding(name))
    except (OSError, ValueError) as error:
        raise KvportError(
            f"The {name} encoding could not be downloaded ({type(error).__name__}). "
            "Connect to the network once, or give --tokenizer its tokenizer.json.",
            ANOTHER_TOKENIZER,
        ) from error


def _from_hub(name: str) -> Vocabulary:
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(ON_THE_HUB[name], "tokenizer.json"))
    return huggingface.from_json(path.read_text(encoding="utf-8"), name)


def from_encoding(encoding: tiktoken.Encoding) -> Vocabulary:
    """Put a tiktoken encoding into its stored form."""
    ranks = {encoding.encode_single_token(token): token for token in encoding.token_byte_values()}
    special = {text: encoding.encode_single_token(text) for text in sorted(encoding.special_tokens_set)}
    spec = {
        "kind": "tiktoken",
        "pattern": encoding._pat_str,  # Its README gives this attribute as the way to extend an encoding.
        "tokens": " ".join(base64.b64encode(ranks.get(rank, b"")).decode() for rank in range(max(ranks) + 1)),
        "special_tokens": special,
    }
    start = [special[name] for name in huggingface.START_NAMES if name in special][:1]
    end = [special[name] for name in huggingface.END_NAMES if name in special]
    return Vocabulary(spec, encoding.n_vocab, f"tiktoken {encoding.name}", start_ids=start, eos_ids=end)
