"""Rewriting complex arithmetic as arithmetic on real and imaginary parts."""

import torch

from kvport_exporter.ir import build, ops
from kvport_exporter.ir.node import Node, rewrite

Parts = tuple[Node, Node]


def without_complex(output: Node) -> Node:
    """What has no rule keeps its `real` and `imag`, which is fine for a table and stops anything else."""
    parts: dict[Node, Parts] = {}

    def rule(node: Node) -> Node | None:
        if node.dtype.is_complex:
            parts[node] = _split(node, parts)
        elif node.op in (torch.real, torch.imag):
            return parts[node.args[0]][node.op is torch.imag]
        elif node.op is torch.abs and node.args[0] in parts:
            return build.elementwise(torch.sqrt, _squared_size(parts[node.args[0]]))
        return None

    return rewrite(output, rule)


def _split(node: Node, parts: dict[Node, Parts]) -> Parts:
    real = node.dtype.to_real()
    if node.op is torch.complex:
        return build.expand(node.args[0], node.shape), build.expand(node.args[1], node.shape)
    if node.op is ops.cast:
        x = node.args[0]
        a, b = parts.get(x) or (x, build.expand(build.constant(torch.zeros(())), x.shape))
        return build.cast(a, real), build.cast(b, real)
    if node.op in (torch.mul, ops.matmul):
        return _product(node, parts[node.args[0]], parts[node.args[1]])
    if node.op is torch.div:
        c, d = divisor = parts[node.args[1]]
        a, b = _product(
            Node(torch.mul, (), node.shape, real), parts[node.args[0]], (c, build.elementwise(torch.neg, d))
        )
        return build.elementwise(torch.div, a, _squared_size(divisor)), build.elementwise(
            torch.div, b, _squared_size(divisor)
        )
    if node.op is torch.exp:
        size, angle = build.elementwise(torch.exp, parts[node.args[0]][0]), parts[node.args[0]][1]
        a, b = (build.elementwise(torch.mul, size, build.elementwise(wave, angle)) for wave in (torch.cos, torch.sin))
        return a, b
    summing = node.op is ops.reduce and node.args[2] in ("sum", "mean")
    if summing or node.op in _PARTWISE:
        return _on_part(node, parts, 0), _on_part(node, parts, 1)
    a, b = (Node(part, (node,), node.shape, real, node.origin) for part in (torch.real, torch.imag))
    return a, b


_PARTWISE = ops.LAYOUT | {ops.narrow, ops.concat, ops.take, ops.cumsum, torch.add, torch.sub, torch.neg, torch.where}


def _on_part(node: Node, parts: dict[Node, Parts], index: int) -> Node:
    return node.with_inputs(lambda x: parts[x][index] if x in parts else x).but(dtype=node.dtype.to_real())


def _product(node: Node, left: Parts, right: Parts) -> Parts:
    ac, ad, bc, bd = (node.but(args=(x, y), dtype=x.dtype) for x in left for y in right)
    return build.elementwise(torch.sub, ac, bd), build.elementwise(torch.add, ad, bc)


def _squared_size(parts: Parts) -> Node:
    return build.elementwise(torch.add, *(build.elementwise(torch.mul, part, part) for part in parts))
