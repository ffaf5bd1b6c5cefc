"""Running a small part of a graph on chosen values, to learn what it computes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import evaluate, in_float64
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.sizes import Size

TOLERANCE = 1e-6
"""Measurements are in float64, but the constants inside them were rounded to float32."""


def measure(node: Node, sizes: Mapping[Size, int], given: Mapping[Node, Tensor]) -> Tensor:
    return evaluate(node, sizes, given, in_float64).double()


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE)
