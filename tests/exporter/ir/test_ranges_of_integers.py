"""The ranges of small integer types allow for wrapping around."""

import torch

from graphs import Around, traced
from kvport_exporter.ir.analysis.ranges import Ranges


def test_a_byte_that_wraps_around_stays_in_its_range():
    module = Around(lambda m, x, ids: (ids > 3).to(torch.uint8) - 1)
    found, values = Ranges()(traced(module).logits), module(torch.tensor([[0, 9]]))
    assert found.low <= values.min() and values.max() <= found.high
