"""Runs passes that read and write the cache in place, through ONNX Runtime's IOBinding."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kvport.backend.memory import Buffer
from kvport.backend.session import Session, ort
from kvport.format.logits_to_keep import LOGITS_TO_KEEP


class Binding:
    """The inputs and outputs of passes over `count` adjacent slots, from the one numbered `first`.

    ONNX Runtime copies an input at the moment of binding if the node that reads it runs on another device. Such an
    input is bound again before every pass. The others are bound once, as binding them all costs as much as a layer.
    """

    def __init__(self, session: Session, first: int, count: int) -> None:
        self._session = session
        self._first = first
        self._count = count
        self._io = session.graph.io_binding()
        self._keep = np.zeros(1, np.int64)
        self._ids = self._positions = self._mask = np.empty((count, 0), np.int64)
        self._inputs: dict[str, ort.OrtValue] = {}
        self._decode_logits: np.ndarray | None = None
        self._before_each_pass: list[Callable[[], None]] = []

    def bind_state(self, names: tuple[str, str], shape: tuple[int, ...], past: Buffer, present: Buffer) -> None:
        """Make passes read the input named first from `past`, and write the output named second to `present`."""
        layout = (*self._session.memory, past.dtype.type, (self._count, *shape))
        offset = self._first * past.slot_bytes
        self._io.bind_output(names[1], *layout, present.address + offset)
        bind_past = partial(self._io.bind_input, names[0], *layout, past.address + offset)
        if names[0] in self._session.read_in_place:
            bind_past()
        else:
            self._before_each_pass.append(bind_past)

    def run(self, tokens: Sequence[Sequence[int]], pasts: list[int], keep: int) -> np.ndarray:
        """Run the new tokens of slots that hold `pasts` positions each, and return logits [count, keep, width]."""
        for bind in self._before_each_pass:
            bind()
        self._feed(tokens, pasts, keep)
        if "attention_mask" in self._session.input_names:
            self._feed_mask(pasts, len(tokens[0]))
        reuses_array = self._count == keep == 1  # Copying one position's logits is quicker than binding a new array.
        logits = self._decode_logits if reuses_array else None
        if logits is None:
            logits = np.empty((self._count, keep, self._session.logits_width), np.float32)
            self._io.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
            self._decode_logits = logits if reuses_array else None
        self._session.run_bound(self._io)
        return logits.copy() if reuses_array else logits

    def _feed(self, tokens: Sequence[Sequence[int]], pasts: list[int], keep: int) -> None:
        length = len(tokens[0])
        if resized := length != self._ids.shape[1]:
            self._ids, self._positions = np.empty((2, self._count, length), np.int64)
            arrays = {"input_ids": self._ids, "position_ids": self._positions, LOGITS_TO_KEEP: self._keep}
            names = arrays.keys() & self._session.input_names
            self._inputs = {name: ort.OrtValue.ortvalue_from_numpy(arrays[name]) for name in names}
        self._ids[:] = tokens
        self._positions[:] = [list(range(past, past + length)) for past in pasts]
        self._keep[0] = keep
        if resized or not self._session.placement.is_cpu:  # Binding is what copies them to another device.
            for name, value in self._inputs.items():
                self._io.bind_ortvalue_input(name, value)

    def _feed_mask(self, pasts: list[int], length: int) -> None:
        total = max(pasts) + length
        if self._count > 1:
            self._mask = np.ones((self._count, total), np.int64)
            for own, past in zip(self._mask, pasts, strict=True):
                own[past + length :] = 0
        elif total > self._mask.size:  # One sequence's mask is all ones, so a longer one serves from step to step.
            self._mask = np.ones((1, 2 * total), np.int64)
        self._io.bind_cpu_input("attention_mask", self._mask[:, :total])
