"""Checking that this machine computes what the verified file did. Some kernels are silently wrong on some CPUs."""

import hashlib
import os
import platform
from contextlib import suppress
from pathlib import Path

import numpy as np

from kvport import kernels
from kvport.backend.session import Session, ort
from kvport.cache import open_cache
from kvport.format.manifest import SelfTest
from kvport_common.errors import KvportError, ModelFileError

_TOKENS, _CANDIDATES = 12, 5
_EXACT, _ROUNDED = 2e-3, 5e-2  # What another processor may change, as a share of the largest logit.
_MASKED = 1e4  # A logit this large only rules a token out.
_STEPS = 4  # A state with two buffers first reads a binding for the second time in its third step.
_REPEATED = 0.2  # What running the same kernels again may change, as a share of the tolerance.
_REMEMBERED = 256  # Self-tests that passed.


def record_self_test(session: Session, text: list[int], rounds: bool) -> SelfTest:
    ids = text[:_TOKENS]
    logits = _last_logits(session, ids)
    top = [int(token) for token in np.argsort(-logits)[:_CANDIDATES] if np.isfinite(logits[token])]
    size = float(np.abs(logits).max(where=np.abs(logits) < _MASKED, initial=0))
    tolerance = size * (_ROUNDED if rounds else _EXACT)
    return SelfTest(token_ids=ids, top_ids=top, top_logits=logits[top].tolist(), tolerance=tolerance)


def require_self_test(session: Session) -> float:
    """Run the file's self-test, and give the largest difference from the recorded logits."""
    test = session.manifest.self_test
    if test is None:
        raise ModelFileError(f"{session.file.path} has no self-test, so its export did not finish. Export it again.")
    logits = _last_logits(session, test.token_ids)
    if not 0 < len(test.top_ids) == len(test.top_logits) or not all(0 <= token < len(logits) for token in test.top_ids):
        raise ModelFileError(f"The self-test in {session.file.path} does not fit its graph. Export it again.")
    error = float(np.abs(logits[test.top_ids] - test.top_logits).max())
    if not error <= test.tolerance:
        raise ModelFileError(
            f"{session.file.path} fails its self-test on {session.device}: logits are off by {error:.3g}, and the "
            f"limit is {test.tolerance:.3g}. If `kvport check` finds its checksum right, then this machine's kernels "
            "compute it wrongly: try another device, precision or ONNX Runtime version."
        )
    if session.manifest.cached and not (drift := _stale_state(session, test)) <= test.tolerance * _REPEATED:
        raise ModelFileError(
            f"{session.file.path} fails its self-test on {session.device}: its state goes stale from one step to the "
            f"next, which moves logits by {drift:.3g}. Try another device or ONNX Runtime version."
        )
    return error


def require_sound_machine(session: Session) -> None:
    """Run the self-test of a file that is being loaded, and on a failure move to the next device that `auto` allows.

    A pass on the CPU is remembered for this file and machine. Other devices have drivers that may have changed since.
    """
    if session.device == "cpu":
        _require_once(session)
        return
    try:
        require_self_test(session)
    except KvportError as error:
        session.fall_back(error)
        require_sound_machine(session)


def _require_once(session: Session) -> None:
    """Without a cache folder that can be written, the self-test simply runs at every load."""
    instructions = np.show_config(mode="dicts").get("SIMD Extensions"), kernels.instruction_set()
    facts = (session.file.checksum, session.manifest.self_test, ort.__version__, platform.node(), instructions)
    key = hashlib.sha256(repr(facts).encode()).hexdigest().encode()
    record = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvport", "self-tests-passed")
    passed = []
    with suppress(OSError):
        passed = record.read_bytes().split()
    if key not in passed:
        require_self_test(session)
        with suppress(OSError):
            if record.is_absolute():  # It is not where there is no home folder.
                record.parent.mkdir(parents=True, exist_ok=True)
                record.write_bytes(b"\n".join([*passed, key][-_REMEMBERED:]))


def _stale_state(session: Session, test: SelfTest) -> float:
    """Give the largest difference between decode steps as they usually run, and steps that bind all states afresh."""
    ids = [*test.token_ids, *test.top_ids][: min(_STEPS, session.manifest.context_length)]
    runs = []
    for afresh in (False, True):
        cache = open_cache(session)
        slot = cache.add()
        for token in ids:
            if afresh:
                cache.unbind()
            (logits,) = cache.extend([slot], [[token]])
        runs.append(np.clip(logits, -_MASKED, _MASKED))
    return float(np.abs(runs[0] - runs[1]).max())


def _last_logits(session: Session, ids: list[int]) -> np.ndarray:
    """A prompt pass and then a step, which take different kernels."""
    cache = open_cache(session)
    slot = cache.add()
    if len(ids) > 1 and session.manifest.cached:
        cache.extend([slot], [ids[:-1]])
    return cache.extend([slot], [ids[len(slot.tokens) :]])[0][-1]
