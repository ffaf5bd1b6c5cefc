"""Searches for the kernel that a region computes. Samples find it, and `algebra.py` says whether it may be used."""

from collections.abc import Callable, Hashable

import numpy as np

from kvport_exporter.capture.trace import Trace
from kvport_exporter.ir.analysis.length import LengthInvariance
from kvport_exporter.ir.graph import substitute
from kvport_exporter.ir.node import Node
from kvport_exporter.passes.cache.mixers.algebra import covering_length, tables_stay_regular
from kvport_exporter.passes.cache.mixers.diagonal import as_diagonal
from kvport_exporter.passes.cache.mixers.linear_attention import Search, as_linear_attention
from kvport_exporter.passes.cache.mixers.whole_past import as_long_convolution
from kvport_exporter.passes.cache.region import Region
from kvport_exporter.verify.inputs import MAX_LENGTH

_SHORT, _LONG = 17, 150
_MAX_ELEMENTS = 1 << 26
"""The budget of a sample: the size of its largest tensor."""


class KernelSearch:
    """Each method returns a function of the region's arguments, or None. Identical layers share one search."""

    def __init__(self, trace: Trace) -> None:
        self._context = trace.context
        self._lengths = np.flatnonzero(trace.lengths[: trace.length_near(trace.context) + 1])
        self._short, self._long = trace.length_near(_SHORT), trace.length_near(_LONG)
        self._invariance = LengthInvariance(trace.context)
        self._search = Search()
        self._found: dict[Hashable, tuple[Region, Node | None]] = {}

    def for_loop(self, region: Region) -> Node | None:
        """Search for the `LinearAttention` that a loop over positions computes."""
        return self._shared(region, self._short, lambda length: as_linear_attention(region, length, self._search))

    def for_parallel_form(self, region: Region) -> Node | None:
        """Search for the recurrence that a region computes for all positions at once."""

        def search(length: int) -> Node | None:
            return as_diagonal(region, length) or as_linear_attention(region, length, self._search)

        return self._shared(region, self._long, search)

    def for_long_convolution(self, region: Region) -> Node | None:
        """Search for the convolution, as long as the context, that a region computes."""
        return as_long_convolution(region, (self._short, self._long, self._context), self._invariance)

    def _shared(self, region: Region, length: int, search: Callable[[int], Node | None]) -> Node | None:
        if (key := region.signature) not in self._found:
            self._found[key] = region, None  # Also if the search raises.
            self._found[key] = region, self._searched(region, length, search)
        first, found = self._found[key]
        if found is None or first is region:
            return found
        return substitute(found, dict(zip(first.arguments, region.arguments, strict=True)))

    def _searched(self, region: Region, length: int, search: Callable[[int], Node | None]) -> Node | None:
        """Search on a sample in which every op acts. If that is too costly, verification must reach its length."""
        needed = int(
            self._lengths[min(int(np.searchsorted(self._lengths, covering_length(region))), len(self._lengths) - 1)]
        )
        if region.elements(needed) <= _MAX_ELEMENTS:
            length = max(length, needed)
        elif needed > max(length, MAX_LENGTH):
            return None
        found = search(length)
        return (
            found if found and tables_stay_regular(region, length, int(self._lengths[-1]), self._invariance) else None
        )
