"""Seeded damage to a model file. As a script, it tries `count` kinds of damage under a cap on memory and time.

python damaged_files.py MODEL SCRATCH_FILE FIRST_SEED COUNT
"""

import hashlib
import json
import random
import resource
import signal
import sys
import traceback
from pathlib import Path

import kvport
from kvport.format.model_file import TRAILER, TRAILER_BYTES, UNHASHED_BYTES, read_model_file

MEMORY_BYTES, CPU_SECONDS = 2 << 30, 10
NUMBERS = [-1, 0, 1, 2, 7, 300, 1 << 20, 1 << 24, 1 << 31, 1 << 40, 1 << 63, 10**30, 0.5, 1e308]
ODD = [None, True, "", "x", "../x_data", "\0", "9" * 5000, [], [[]], [-1], [1 << 40], [0] * 5000, {}, {"kind": "x"}]


def damaged_bytes(data, chance):
    """Flip, cut or repeat bytes, most often near the end, where the layout is written down."""
    start = len(data) - 1 - int(len(data) * chance.random() ** 4)
    end = start + chance.choice([1, 1, 1, 16, 1000])
    filler = chance.choice([b"", chance.randbytes(end - start), b"f" * (end - start), data[start:end] * 2])
    return data[:start] + filler + (data[end:] if chance.random() < 0.9 else b"")


def damaged_manifest(text, chance):
    """Change one value at any depth, or the JSON itself."""
    if chance.random() < 0.08:
        return chance.choice([b"", b"[]", b"7", b"null", b"[" * 100_000, b"\xff", damaged_bytes(text, chance)])
    parent = manifest = json.loads(text)
    while True:
        nested = [key for key in keys(parent) if isinstance(parent[key], dict | list) and parent[key]]
        key = chance.choice(nested if nested and chance.random() < 0.6 else keys(parent))
        if key not in nested or chance.random() < 0.2:
            break
        parent = parent[key]
    old = parent[key]
    if chance.random() < 0.15:
        del parent[key]
    elif isinstance(old, bool):
        parent[key] = not old
    else:
        parent[key] = chance.choice(
            NUMBERS if isinstance(old, int | float) and chance.random() < 0.8 else ODD + NUMBERS
        )
    return json.dumps(manifest).encode()


def keys(container):
    return list(container) if isinstance(container, dict) else list(range(len(container)))


def with_manifest(file, data, text):
    """Give the file with another manifest, and with checksums that vouch for it."""
    body = data[: data.rindex(file.manifest_text)]
    structure = hashlib.sha256(data[: file.graph_end] + text).hexdigest()
    places = {"graph_end": file.graph_end, "manifest_start": len(body), "manifest_end": len(body) + len(text)}
    trailer = TRAILER.format(**places, structure=structure, whole="0" * 64, version=file.version).encode()
    assert len(trailer) == TRAILER_BYTES
    hashed = body + text + trailer[:-UNHASHED_BYTES]
    return hashed + hashlib.sha256(hashed).hexdigest().encode() + trailer[64 - UNHASHED_BYTES :]


def continued(path):
    return kvport.load(path, device="cpu", threads=1).generate([1, 2], temperature=0, max_new_tokens=4).token_ids


def main(source, scratch, seeds):
    """Print each failure. Damage must be refused with our own error, or else be harmless."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    file, data, expected = read_model_file(source), source.read_bytes(), continued(source)
    for seed in seeds:
        chance = random.Random(seed)
        resealed = chance.random() < 0.7  # Such a file may mean something else, and so give other tokens.
        text = damaged_manifest(file.manifest_text, chance)
        scratch.unlink(missing_ok=True)
        scratch.write_bytes(with_manifest(file, data, text) if resealed else damaged_bytes(data, chance))
        print(seed, file=sys.stderr, flush=True)  # The last one is the seed that killed the process.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            assert continued(scratch) == expected or resealed, "Damage changed the text."
        except kvport.KvportError:
            pass
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"Seed {seed}: {Path(place.filename).name}:{place.lineno}: {error!r:.100}", flush=True)


if __name__ == "__main__":
    first, count = map(int, sys.argv[3:])
    main(Path(sys.argv[1]), Path(sys.argv[2]), range(first, first + count))
