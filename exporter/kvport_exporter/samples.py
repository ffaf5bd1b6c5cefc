"""Token sequences to calibrate and measure on: the model's own writing, or the user's text."""

from pathlib import Path

import numpy as np

from kvport.cli.text_input import read_text
from kvport.model import Model
from kvport.session import Session
from kvport.tokenizers import load_tokenizer
from kvport_exporter.errors import ExportError

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_NO_EXTRAS = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "stop": (), "ignore_eos": True, "speculate": False}


def own_text(session: Session, count: int, length: int, seed: int) -> list[list[int]]:
    """Each sample starts from a random token, which spreads them over more subjects than a start token does."""
    manifest = session.manifest
    length = min(length, manifest.context_length)
    starts = np.random.default_rng(seed).integers(manifest.vocab_size, size=(count, 1)).tolist()
    results = Model(session).generate_batch(starts, max_new_tokens=length - 1, seed=seed, **_NEUTRAL, **_NO_EXTRAS)
    return [[*start, *result.token_ids] for start, result in zip(starts, results, strict=True)]


def text_windows(session: Session, path: Path, tokens: int, length: int) -> list[list[int]]:
    """The file's first `tokens` tokens, cut into windows."""
    manifest = session.manifest
    ids = load_tokenizer(manifest.tokenizer).encode(read_text(path)[: 64 * tokens])[:tokens]
    if len(ids) < 2:
        raise ExportError(f"{path} holds fewer than two tokens. Give a longer text.")
    length = min(length, manifest.context_length)
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length)]
