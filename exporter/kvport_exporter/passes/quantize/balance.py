"""Evening out a layer's input channels, by moving their scale into its weights (Xiao et al., 2023).

The fast kernel rounds each block of activations to 8 bits, so one loud channel drowns the rest of its block.
"""

import torch
from torch import Tensor

from kvport_exporter.ir import build
from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.graph import users, walk
from kvport_exporter.ir.layers import Linear, Norm
from kvport_exporter.ir.node import Node, Values
from kvport_exporter.ir.ops import Binary, Constant, Take

_LIMIT = 32.0


def balance(logits: Node, batches: list[Tensor], matrices: list[Constant]) -> Node:
    """The same function. Only where the node before can absorb the scale, so that no operator is added."""
    used_by = users(logits)
    loudness = _loudness(logits, batches)
    columns: dict[Linear, Tensor] = {}  # Factors for the columns of these layers' weights,
    outputs: dict[Linear | Norm, Tensor] = {}  # and divisors for these nodes' outputs.
    for x, level in loudness.items():
        layers = [user for user in used_by[x] if isinstance(user, Linear) and _owns_matrix(user, matrices, used_by)]
        if (absorber := _absorber(x, used_by)) and len(layers) == len(used_by[x]):
            weight_level = torch.stack([layer.weight.value.norm(dim=0) for layer in layers]).norm(dim=0)
            ratio = ((level + 1e-3 * level.mean()) / (weight_level + 1e-3 * weight_level.mean())).sqrt()
            outputs[absorber] = (ratio / ratio.median()).nan_to_num(1, 1).clamp(1 / _LIMIT, _LIMIT)
            columns.update(dict.fromkeys(layers, outputs[absorber]))
    return _rescaled(logits, columns, outputs)


def _loudness(logits: Node, batches: list[Tensor]) -> dict[Node, Tensor]:
    """Each channel's typical share of its token, for the input of every linear layer."""
    shares: dict[Node, Tensor] = {}

    def step(node: Node, value: Values) -> Tensor:
        if isinstance(node, Linear) and node.dependent:
            squares = value(node.x).flatten(0, -2).square()
            shares[node.x] = shares.get(node.x, 0) + (squares / squares.sum(1, keepdim=True).clamp(min=1e-30)).sum(0)
        return node.compute(value)

    for ids in batches:
        on_tokens(logits, ids).finish(step)
    return {x: share.sqrt() for x, share in shares.items()}


def _absorber(x: Node, used_by: dict[Node, list[Node]]) -> Linear | Norm | None:
    """A norm, or the linear factor of a gated product."""
    if isinstance(x, Norm):
        return x
    factors = x.inputs if isinstance(x, Binary) and x.kind == "mul" and x.a is not x.b else ()
    linear = (one for one in factors if isinstance(one, Linear) and one.shape == x.shape and used_by[one] == [x])
    return next((one for one in linear if isinstance(one.weight.value, Tensor) and used_by[one.weight] == [one]), None)


def _owns_matrix(layer: Linear, matrices: list[Constant], used_by: dict[Node, list[Node]]) -> bool:
    """A matrix that several layers share has no one set of inputs. An embedding that shares it is scaled back."""
    sharing = [user for user in used_by[layer.weight] if user is not layer]
    is_float = isinstance(layer.weight.value, Tensor)
    return is_float and all(isinstance(user, Take) and layer.weight in matrices for user in sharing)


def _rescaled(logits: Node, columns: dict[Linear, Tensor], outputs: dict[Linear | Norm, Tensor]) -> Node:
    weights: dict[Node, dict[str, Constant | None]] = {}
    for layer in dict.fromkeys([*columns, *outputs]):
        divisor = outputs.get(layer, torch.ones(1))
        factor = columns.get(layer, 1) / divisor[:, None] if isinstance(layer, Linear) else 1 / divisor
        bias = layer.bias and Constant(layer.bias.value / divisor)
        weights[layer] = {"weight": Constant(layer.weight.value * factor), "bias": bias}
    tied: dict[Node, Linear] = {layer.weight: layer for layer in columns}
    done: dict[Node, Node] = {}
    for node in walk(logits):
        new = node.with_inputs(done.__getitem__)
        if node in weights:
            new = new.replace(**weights[node])
        elif isinstance(node, Take) and node.x in tied:
            new = build.div(new.replace(x=weights[tied[node.x]]["weight"]), Constant(columns[tied[node.x]]))
        done[node] = new
    return done[logits]
