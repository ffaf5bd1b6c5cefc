"""Checking that this machine computes what the verified file did. Some kernels are silently wrong on some CPUs."""

import numpy as np

from kvport.backend.session import Session
from kvport.cache import open_cache
from kvport.errors import KvportError, ModelFileError
from kvport.format.manifest import SelfTest

_TOKENS, _CANDIDATES = 12, 5
_EXACT, _ROUNDED = 2e-3, 5e-2  # What another processor may change, as a share of the largest logit.


def record_self_test(session: Session, text: list[int], rounds: bool) -> SelfTest:
    ids = text[:_TOKENS]
    logits = _last_logits(session, ids)
    top = [int(token) for token in np.argsort(-logits)[:_CANDIDATES] if np.isfinite(logits[token])]
    size = float(np.abs(logits).max(where=np.abs(logits) < 1e4, initial=0))
    tolerance = size * (_ROUNDED if rounds else _EXACT)
    return SelfTest(token_ids=ids, top_ids=top, top_logits=logits[top].tolist(), tolerance=tolerance)


def require_self_test(session: Session) -> float:
    """Gives the largest difference from the recorded logits."""
    test = session.manifest.self_test
    if test is None:
        raise ModelFileError(f"{session.file.path} has no self-test, so its export did not finish. Export it again.")
    error = float(np.abs(_last_logits(session, test.token_ids)[test.top_ids] - test.top_logits).max())
    if not error <= test.tolerance:
        raise ModelFileError(
            f"{session.file.path} fails its self-test on {session.device}: logits are off by {error:.3g}, and the "
            f"limit is {test.tolerance:.3g}. If `kvport check` finds its checksum right, then this machine's kernels "
            "compute it wrongly: try another device, precision or ONNX Runtime version."
        )
    return error


def require_sound_provider(session: Session) -> None:
    """Export verified the file on a CPU, so any other provider first has to pass the self-test."""
    if session.device != "cpu":
        try:
            require_self_test(session)
        except KvportError as error:
            session.fall_back(error)


def _last_logits(session: Session, ids: list[int]) -> np.ndarray:
    """A prompt pass and then a step, which take different kernels."""
    cache = open_cache(session)
    slot = cache.add()
    if len(ids) > 1 and session.manifest.cached:
        cache.extend([slot], [ids[:-1]])
    return cache.extend([slot], [ids[len(slot.tokens) :]])[0][-1]
