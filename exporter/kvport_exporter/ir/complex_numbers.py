"""Rewrites complex arithmetic as arithmetic on real and imaginary parts.

real(complex(a, b) * complex(c, d))        becomes        a * c - b * d
"""

from collections.abc import Callable, Sequence
from functools import partial

from kvport_exporter.ir import build
from kvport_exporter.ir.build import add, div, mul, sub
from kvport_exporter.ir.graph import rewrite
from kvport_exporter.ir.node import Node, made_at
from kvport_exporter.ir.ops import Binary, Cast, Concat, Cumsum, Layout, Matmul, Narrow, Take, Unary, Where, kind_of

Parts = tuple[Node, Node]


def without_complex(output: Node) -> Node:
    """Return the graph with its complex nodes split into parts.

    A complex operator that has no rule stays, under `real` and `imag`. It can compute a table, and cannot be lowered.
    """
    parts: dict[Node, Parts] = {}

    def rule(node: Node) -> Node | None:
        with made_at(node.origin):
            return in_parts(node)

    def in_parts(node: Node) -> Node | None:
        if node.dtype.is_complex:
            parts[node] = _split(node, parts) or (Unary("real", node), Unary("imag", node))
        elif isinstance(node, Unary) and node.x in parts:
            real, imaginary = parts[node.x]
            return {"real": real, "imag": imaginary, "abs": Unary("sqrt", _squared_size(parts[node.x]))}.get(node.kind)
        elif isinstance(node, Cast) and node.x in parts:
            return build.cast(parts[node.x][0], node.to)
        return None

    return rewrite(output, rule)


def _split(node: Node, parts: dict[Node, Parts]) -> Parts | None:
    match node:
        case Binary(kind="complex"):
            return build.expand(node.a, node.shape), build.expand(node.b, node.shape)
        case Cast():
            real, imaginary = parts.get(node.x) or (node.x, build.full(node.shape, 0))
            return build.cast(real, node.to.to_real()), build.cast(imaginary, node.to.to_real())
        case Matmul():
            return complex_product(Matmul, parts[node.a], parts[node.b])
        case Binary(kind="mul"):
            return complex_product(partial(Binary, "mul"), parts[node.a], parts[node.b])
        case Binary(kind="div"):
            c, d = parts[node.b]
            real, imaginary = complex_product(partial(Binary, "mul"), parts[node.a], (c, Unary("neg", d)))
            return div(real, _squared_size((c, d))), div(imaginary, _squared_size((c, d)))
        case Unary(kind="exp"):
            size, angle = Unary("exp", parts[node.x][0]), parts[node.x][1]
            return mul(size, Unary("cos", angle)), mul(size, Unary("sin", angle))
    linear = kind_of(node) in ("sum", "mean", "add", "sub", "neg")
    if linear or isinstance(node, Layout | Narrow | Concat | Take | Cumsum | Where):
        return _on_part(node, parts, 0), _on_part(node, parts, 1)
    return None


def _on_part(node: Node, parts: dict[Node, Parts], index: int) -> Node:
    return node.with_inputs(lambda x: parts[x][index] if x in parts else x)


def complex_product(times: Callable[[Node, Node], Node], left: Sequence[Node], right: Sequence[Node]) -> Parts:
    """Return the parts of the product of two complex numbers, given as parts. `times` multiplies real ones."""
    ac, ad, bc, bd = (times(x, y) for x in left for y in right)
    return sub(ac, bd), add(ad, bc)


def _squared_size(parts: Parts) -> Node:
    return add(*(mul(part, part) for part in parts))
