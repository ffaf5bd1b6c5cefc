"""Checks that this machine computes what the export did. Some kernels are silently wrong on some CPUs and GPUs."""

import hashlib
import os
import platform
from collections import deque
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvport import kernels
from kvport.backend.session import Session, ort
from kvport.cache import open_cache
from kvport.cache.base import CHUNK
from kvport.format.manifest import SelfTest
from kvport_common.errors import KvportError, ModelFileError

_TOKENS, _CANDIDATES = 12, 5
_EXACT, _ROUNDED = 2e-3, 5e-2  # What another processor may change, as a share of the largest logit.
_MASKED = 1e4  # A logit this large only rules a token out.
_STEPS = 4  # A state with two buffers first reads a binding for the second time in its third step.
_REPEATED = 0.2  # What running the same kernels again may change, as a share of the tolerance.
_COMPARED, _NEIGHBOURS = 64, 9  # The last positions of a long prefill, and how many of them share a median.
_REMEMBERED = 256  # Self-tests that passed.


def record_self_test(session: Session, text: list[int], rounds: bool) -> SelfTest:
    """Record the best logits after the first ids of `text`. `rounds` allows for activations that are rounded."""
    ids = text[:_TOKENS]
    logits = _last_logits(session, ids)
    top = [int(token) for token in np.argsort(-logits)[:_CANDIDATES] if np.isfinite(logits[token])]
    size = float(np.abs(logits).max(where=np.abs(logits) < _MASKED, initial=0))
    tolerance = size * (_ROUNDED if rounds else _EXACT)
    return SelfTest(token_ids=ids, top_ids=top, top_logits=logits[top].tolist(), tolerance=tolerance)


def require_self_test(session: Session) -> float:
    """Run the file's self-test, and return the largest difference from the recorded logits."""
    test = session.manifest.self_test
    if test is None:
        raise ModelFileError(f"{session.file.path} has no self-test, so its export did not finish. Export it again.")
    logits = _last_logits(session, test.token_ids)
    if not 0 < len(test.top_ids) == len(test.top_logits) or not all(0 <= token < len(logits) for token in test.top_ids):
        raise ModelFileError(f"The self-test in {session.file.path} does not fit its graph. Export it again.")
    error = float(np.abs(logits[test.top_ids] - test.top_logits).max())
    if not error <= test.tolerance:
        raise _failure(
            session,
            f"logits are off by {error:.3g}, and the limit is {test.tolerance:.3g}. If `kvport check` finds its "
            "checksum right, then this machine's kernels compute it wrongly",
        )
    if session.manifest.cached and not (drift := _stale_state(session, test)) <= test.tolerance * _REPEATED:
        raise _failure(session, f"its state goes stale from one step to the next, which moves logits by {drift:.3g}")
    if session.manifest.can_speculate and not session.placement.is_cpu:
        for length in (_COMPARED, CHUNK):
            if not (gap := _long_prefill_error(session, test, length)) <= test.tolerance:
                raise _failure(
                    session,
                    f"a long prompt's logits differ by {gap:.3g} between one pass and several, and the limit is "
                    f"{test.tolerance:.3g}. This machine's kernels compute it wrongly",
                )
    return error


def _failure(session: Session, what: str) -> ModelFileError:
    return ModelFileError(f"{session.file.path} fails its self-test on {session.device}: {what}. {session.advice()}")


def require_sound_machine(session: Session) -> None:
    """Run the self-test of a file that is being loaded, and on a failure move to the next device that `auto` allows.

    A pass on the CPU is remembered for this file and machine. Other devices have drivers that may have changed since.
    """
    if session.placement.is_cpu:
        _require_once(session)
        return
    try:
        require_self_test(session)
    except KvportError as error:
        session.fall_back(error)
        require_sound_machine(session)


def _require_once(session: Session) -> None:
    """Run the self-test unless it has passed here before. Without a cache folder to note that in, it always runs."""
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
    """Return the largest difference between decode steps as they usually run, and steps that bind all states afresh."""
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


def _long_prefill_error(session: Session, test: SelfTest, length: int) -> float:
    """Compare a prompt in one pass with the same tokens in passes as short as the recorded one.

    GPU providers choose other kernels for many tokens. Rounding alone can send one token to another expert, so the
    result is the worst median error of a few neighbouring positions.
    """
    length = min(length, session.manifest.context_length)
    ids = np.random.default_rng(0).choice([*test.token_ids, *test.top_ids], length).tolist()
    runs = []
    for size in (_TOKENS - 1, length):
        cache = open_cache(session)
        slot = cache.add()
        passes = (cache.extend([slot], [ids[start : start + size]], _COMPARED)[0] for start in range(0, length, size))
        runs.append(np.clip(np.array(deque(chain.from_iterable(passes), _COMPARED)), -_MASKED, _MASKED))
    errors = np.abs(runs[0] - runs[1]).max(1)
    return float(np.median(sliding_window_view(errors, min(_NEIGHBOURS, length)), axis=1).max())


def _last_logits(session: Session, ids: list[int]) -> np.ndarray:
    """Return the logits after `ids`, from a prefill and then a decode step, which use different kernels."""
    cache = open_cache(session)
    slot = cache.add()
    if len(ids) > 1 and session.manifest.cached:
        cache.extend([slot], [ids[:-1]])
    return cache.extend([slot], [ids[len(slot.tokens) :]])[0][-1]
