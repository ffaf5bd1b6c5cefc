"""A language model that is a Python function, behind the real cache interface, and the plain loop that judges it."""

import zlib
from types import SimpleNamespace

import numpy as np

from kvport.cache.base import Cache, Snapshot
from kvport.decode.factory import EngineFactory
from kvport.format.manifest import Findings, Manifest

VOCABULARY = 256
BYTES_PER_TOKEN = 100


def chaotic(tokens):
    """Logits that any change to any token changes, and that favour letters."""
    logits = np.random.default_rng(zlib.crc32(bytes(tokens))).standard_normal(VOCABULARY).astype(np.float32) * 2
    logits[ord("a") : ord("z") + 1] += 12
    return logits


def copying(strength):
    """A chaotic model that also favours what followed the last earlier occurrence of its last two tokens."""

    def scorer(tokens):
        logits = chaotic(tokens)
        earlier = bytes(tokens).rfind(bytes(tokens[-2:]), 0, len(tokens) - 1)
        if earlier >= 0:
            logits[tokens[earlier + 2]] += strength
        return logits

    return scorer


def reciting(text):
    """A model that writes `text` after a prompt of one token, and then zeros."""
    data = text.encode()

    def scorer(tokens):
        logits = np.zeros(VOCABULARY, np.float32)
        logits[data[len(tokens) - 1] if len(tokens) <= len(data) else 0] = 100
        return logits

    return scorer


def plain_greedy(scorer, prompt, count, context=10**9):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(scorer(tokens[-context:]).argmax()))
    return tokens[len(prompt) :]


def toy_session(scorer=chaotic, **facts):
    """Stands in for a `Session`. `passes` gets the new tokens per slot of every call of every cache on it."""
    standard = {
        "source": "toy",
        "family": "toy",
        "parameters": 0,
        "context_length": 2048,
        "vocab_size": VOCABULARY,
        "cache": "kv",
        "findings": Findings(causal=True, length_independent=True, row_independent=True),
        "tokenizer": {"kind": "bytes"},
    }
    manifest = Manifest(**standard | facts)
    return SimpleNamespace(
        manifest=manifest,
        device="cpu",
        batch_invariant=manifest.batch_invariant,
        notices=[],
        explain=lambda error: error,
        out_of_memory=MemoryError,
        scorer=scorer,
        passes=[],
    )


class ToyCache(Cache):
    def __init__(self, session):
        super().__init__(session)
        self.slots = set()

    def add(self):
        self.slots.add(slot := super().add())
        return slot

    def remove(self, slot):
        self.slots.remove(slot)

    def save(self, slot):
        return Snapshot(list(slot.tokens), [np.zeros(len(slot.tokens) * (BYTES_PER_TOKEN - 8), np.uint8)])

    def _extend(self, slots, tokens, keep):
        self.session.passes.append([len(new) for new in tokens])
        logits = []
        for slot, new in zip(slots, tokens, strict=True):
            slot.tokens.extend(new)
            ends = range(len(slot.tokens) - (keep or len(new)) + 1, len(slot.tokens) + 1)
            logits.append(np.stack([self.session.scorer(slot.tokens[:end]) for end in ends]))
        return logits


class ToyEngines(EngineFactory):
    def new_cache(self, session=None):
        return ToyCache(session or self.session)
