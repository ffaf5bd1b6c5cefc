"""Lets the exporter run a file that it wrote, through the same code that generates users' text."""

import os
from collections.abc import Iterator
from typing import Any

from kvport.backend.session import Session, ort
from kvport.cache import open_cache
from kvport.cache.base import Cache, Slot, Snapshot
from kvport.cache.self_test import record_self_test, require_self_test
from kvport.decode.engine import BATCH_SIZE
from kvport.decode.factory import EngineFactory
from kvport.editing import require_chat_template
from kvport.format.manifest import SelfTest
from kvport.model import Model
from kvport.settings import Settings
from kvport.text.generation import Event
from kvport.text.prompts import encode_prompt
from kvport.text.tokenizers import load_tokenizer

__all__ = ["Cache", "Harness", "Slot", "Snapshot", "load_tokenizer", "require_chat_template", "runtime_version"]

_SAMPLING_CACHE_BYTES = 1 << 29


def runtime_version() -> str:
    """Return the version of the installed ONNX Runtime."""
    return ort.__version__


class Harness:
    """A loaded file. Drop it, and its caches, before the file is written again: it maps the weights.

    cache = Harness(path, device="cpu").open_cache()
    slot = cache.add()
    (logits,) = cache.extend([slot], [[5, 17, 20]], keep=0)
    saved = cache.save(slot)
    cache.checkpoint_state(slot)
    cache.extend([slot], [[8, 9]])
    cache.trim(slot, 3)  # Fixed-size state comes back from the checkpoint,
    cache.trim(slot, 1)  # or else is computed again.
    cache.restore(slot, saved, 3)
    cache.remove(slot)
    """

    def __init__(self, path: str | os.PathLike[str], **placement: Any) -> None:
        """Load the file. `placement` takes the arguments of `kvport.load` that say where to run, and `Session`'s."""
        self._session = Session(path, guarded=False, **placement)
        self.manifest = self._session.manifest
        self.device = self._session.device
        self.notices = self._session.notices

    def open_cache(self) -> Cache:
        """Open an empty cache."""
        return open_cache(self._session)

    def sample_text(self, prompts: list[list[int]], new_tokens: int, seed: int) -> Iterator[Event]:
        """Continue the prompts from the model's own distribution, whatever the file's defaults are.

        Each decode pass reads all the weights, so as many sequences share it as there is memory for.
        """
        room = _SAMPLING_CACHE_BYTES // max(self.manifest.state_bytes(max(map(len, prompts)) + new_tokens), 1)
        engines = EngineFactory(self._session, batch_size=max(room, BATCH_SIZE))
        settings = Settings(max_new_tokens=new_tokens, seed=seed, ignore_eos=True, speculate=False)
        model = Model(engines)
        encoded = [encode_prompt(ids, settings, model.tokenizer, self.manifest) for ids in prompts]
        return model.events_of(encoded, keep_batches=True)

    def record_self_test(self, text: list[int], rounds: bool) -> SelfTest:
        """Record the logits that the self-test will expect after the start of `text`.

        `rounds` says that activations are rounded somewhere, so that kernels differ by more than a last bit.
        """
        return record_self_test(self._session, text, rounds)

    def require_self_test(self) -> float:
        """Run the self-test, and return the largest difference from the recorded logits."""
        return require_self_test(self._session)
