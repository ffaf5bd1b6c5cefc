"""Seeds, and the random generators that they start."""

import hashlib
import secrets
import zlib

import numpy as np

_BITS = 53  # What survives a trip through any JSON parser.


def fresh_seed() -> int:
    return secrets.randbits(_BITS)


def nth_seed(seed: int, n: int) -> int:
    """The seed of sample `n` in a series. Sample 0 has `seed` itself."""
    if n == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed}/{n}".encode()).digest()) % (1 << _BITS)


def generator_for(seed: int, prompt: list[int]) -> np.random.Generator:
    """The prompt is mixed in, so that different prompts under one seed draw independently."""
    return np.random.default_rng([zlib.crc32(np.array(prompt, "<u4").tobytes()), seed])
