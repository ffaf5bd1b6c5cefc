"""Evens out a linear layer's input channels by moving their scale into its weights (Xiao et al., 2023).

The fast kernel rounds each block of activations to 8 bits, so one outlier channel costs the rest of its block their
precision. With a scale s for each channel:

    h = Norm(x, weight=g)         h = Norm(x, weight=g / s)
    y = Linear(h, weight=W)       y = Linear(h, weight=W * s)
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from kvport_common.mapped import on_disk
from kvport_exporter.ir import build
from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.graph import users, walk, walk_outside_bodies
from kvport_exporter.ir.layers import Linear, Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Take, kind_of
from kvport_exporter.ir.packed import Matrix
from kvport_exporter.passes.quantize.rounding import in_rows
from kvport_exporter.passes.quantize.selection import first_batches, packable
from kvport_exporter.progress import Progress, counting

_MAX_SCALE = 32.0
_ELEMENTS_AT_ONCE = 1 << 19

Users = dict[Node, list[Node]]
Scales = dict[Linear | Norm, Tensor]
Store = Callable[[Constant, Tensor], Matrix]
"""Takes a weight and its scaled values, and returns what the graph is to hold in its place."""


def balance(
    logits: Node, batches: list[Tensor], progress: Progress, store: Store = lambda _, scaled: on_disk(scaled)
) -> Node:
    """Rescale the channels of linear layers' inputs, without changing what the graph computes.

    An input is rescaled only if the node before it can absorb the scale, so that no op is added.
    """
    if not batches:
        return logits
    used_by, matrices = users(logits), packable(logits)
    columns: Scales = {}  # Factors for the columns of these layers' weights,
    outputs: Scales = {}  # and divisors for these nodes' outputs.
    measured = counting(first_batches(batches), "Measuring channels", progress)
    for x, level in _channel_levels(logits, measured).items():
        layers = [user for user in used_by[x] if isinstance(user, Linear) and _owns_matrix(user, matrices, used_by)]
        if len(layers) == len(used_by[x]) and (absorber := _absorber(x, used_by)):
            pieces = (rows for layer in layers for rows in in_rows(layer.weight.value, _ELEMENTS_AT_ONCE))
            weight_level = torch.stack([rows.square().sum(0) for rows in pieces]).sum(0).sqrt()
            ratio = ((level + 1e-3 * level.mean()) / (weight_level + 1e-3 * weight_level.mean())).sqrt()
            outputs[absorber] = (ratio / ratio.median()).nan_to_num(1, 1).clamp(1 / _MAX_SCALE, _MAX_SCALE)
            columns.update(dict.fromkeys(layers, outputs[absorber]))
    return _rescaled(logits, columns, outputs, progress, store)


def _channel_levels(logits: Node, batches: Iterable[Tensor]) -> dict[Node, Tensor]:
    """Measure each channel's typical share of its token's norm, for the input of every linear layer."""
    inputs = (node.x for node in walk_outside_bodies(logits) if isinstance(node, Linear) and node.data_dependent)
    shares = {x: torch.zeros(x.shape[-1]) for x in inputs}
    for ids in batches:
        run, waiting = on_tokens(logits, ids), set(shares)
        for node in run.order:
            if not waiting:  # The head need not run.
                break
            run.compute(node)
            if node in waiting:
                waiting.remove(node)
                squares = run(node).flatten(0, -2).square()
                shares[node] += (squares / squares.sum(1, keepdim=True).clamp(min=1e-30)).sum(0)
    return {x: share.sqrt() for x, share in shares.items()}


def _absorber(x: Node, used_by: Users) -> Linear | Norm | None:
    """Find the node whose weights can divide `x` by a scale: a norm, or the linear factor of a gated product."""
    if isinstance(x, Norm):
        return x
    factors = x.inputs if kind_of(x) == "mul" and len(set(x.inputs)) == 2 else ()
    layers = (one for one in factors if isinstance(one, Linear) and one.shape == x.shape and used_by[one] == [x])
    return next((one for one in layers if isinstance(one.weight.value, Tensor) and used_by[one.weight] == [one]), None)


def _owns_matrix(layer: Linear, matrices: list[Constant], used_by: Users) -> bool:
    """Whether the layer's matrix can be scaled for it alone. A tied embedding may share it, and is scaled back."""
    others = [user for user in used_by[layer.weight] if user is not layer]
    looked_up = all(isinstance(user, Take) and layer.weight in matrices for user in others)
    return isinstance(layer.weight.value, Tensor) and looked_up


def _rescaled(logits: Node, columns: Scales, outputs: Scales, progress: Progress, store: Store) -> Node:
    """Rebuild the graph with the scaled weights and biases."""
    fields: dict[Node, dict[str, Any]] = {}
    for layer in counting(columns | outputs, "Balancing channels", progress):
        divisor = outputs.get(layer, torch.ones(1))
        scaled = layer.weight.value * columns.get(layer, 1)
        if layer in outputs:
            scaled /= divisor[:, None] if isinstance(layer, Linear) else divisor
        fields[layer] = {
            "weight": Constant(store(layer.weight, scaled)),
            "bias": layer.bias and Constant(layer.bias.value / divisor),
        }
    tied: dict[Node, Linear | Norm] = {layer.weight: layer for layer in columns}
    done: dict[Node, Node] = {}
    for node in walk(logits):
        new = node.with_inputs(done.__getitem__)
        if node in fields:
            new = new.replace(**fields[node])
        elif isinstance(node, Take) and (head := tied.get(node.x)):
            new = build.div(new.replace(x=fields[head]["weight"]), Constant(columns[head]))
        done[node] = new
    return done[logits]
