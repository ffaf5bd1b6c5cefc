"""Evening out a layer's input channels, by moving their scale into its weights (Xiao et al., 2023).

The fast kernel rounds each block of activations to 8 bits, so one loud channel drowns the rest of its block.
"""

import torch
from torch import Tensor

from kvport_exporter.ir import build, ops
from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.node import Node, users, walk

_LIMIT = 32.0


def balance(logits: Node, batches: list[Tensor], matrices: list[Node]) -> Node:
    """The same function. Only where the node before can absorb the scale, so that no operator is added."""
    used_by = users(logits)
    loudness = _loudness(logits, batches)
    columns: dict[Node, Tensor] = {}  # Factors for the columns of these layers' weights,
    outputs: dict[Node, Tensor] = {}  # and divisors for these nodes' outputs.
    for x, level in loudness.items():
        layers, absorber = used_by[x], _absorber(x, used_by)
        if absorber and all(_owns_matrix(layer, matrices, used_by) for layer in layers):
            weight_level = torch.stack([layer.args[1].value.norm(dim=0) for layer in layers]).norm(dim=0)
            ratio = ((level + 1e-3 * level.mean()) / (weight_level + 1e-3 * weight_level.mean())).sqrt()
            outputs[absorber] = (ratio / ratio.median()).nan_to_num(1, 1).clamp(1 / _LIMIT, _LIMIT)
            columns.update(dict.fromkeys(layers, outputs[absorber]))
    return _rescaled(logits, columns, outputs)


def _loudness(logits: Node, batches: list[Tensor]) -> dict[Node, Tensor]:
    """Each channel's typical share of its token, for the input of every linear layer."""
    shares: dict[Node, Tensor] = {}

    def step(node: Node, args: tuple) -> Tensor:
        if node.op is ops.linear and node.dependent:
            squares = args[0].flatten(0, -2).square()
            share = (squares / squares.sum(1, keepdim=True).clamp(min=1e-30)).sum(0)
            shares[node.args[0]] = shares.get(node.args[0], 0) + share
        return node.op(*args)

    for ids in batches:
        on_tokens(logits, ids).finish(step)
    return {x: share.sqrt() for x, share in shares.items()}


def _absorber(x: Node, used_by: dict[Node, list[Node]]) -> Node | None:
    """A norm, or the linear factor of a gated product."""
    if x.op is ops.norm:
        return x
    factors = x.args if x.op is torch.mul and x.args[0] is not x.args[1] else ()
    linear = (one for one in factors if one.op is ops.linear and one.shape == x.shape and used_by[one] == [x])
    return next(
        (one for one in linear if isinstance(one.args[1].value, Tensor) and used_by[one.args[1]] == [one]), None
    )


def _owns_matrix(layer: Node, matrices: list[Node], used_by: dict[Node, list[Node]]) -> bool:
    """A matrix that several layers share has no one set of inputs. An embedding that shares it is scaled back."""
    if layer.op is not ops.linear or not isinstance(layer.args[1].value, Tensor):
        return False
    return all(user is layer or (user.op is ops.take and layer.args[1] in matrices) for user in used_by[layer.args[1]])


def _rescaled(logits: Node, columns: dict[Node, Tensor], outputs: dict[Node, Tensor]) -> Node:
    weights = {}
    for node in dict.fromkeys([*columns, *outputs]):
        divisor = outputs.get(node, torch.ones(1))
        scaled = node.args[1].value * columns.get(node, 1) / (divisor[:, None] if node.op is ops.linear else divisor)
        weights[node] = build.constant(scaled), node.args[2] and build.constant(node.args[2].value / divisor)
    tied = {layer.args[1]: (weights[layer][0], factors) for layer, factors in columns.items()}
    done: dict[Node, Node] = {}
    for node in walk(logits):
        new = node.with_inputs(done.__getitem__)
        if node in weights:
            new = new.but(args=(new.args[0], *weights[node], *new.args[3:]))
        elif node.op is ops.take and node.args[0] in tied:
            table, factors = tied[node.args[0]]
            new = build.elementwise(torch.div, build.take(table, 0, new.args[2]), build.constant(factors))
        done[node] = new
    return done[logits]
