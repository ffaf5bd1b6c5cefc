"""Speeds up the ops in and around recurrences: fewer transposes, and cheaper loop bodies.

Recurrent code often keeps the length last, and the stateful operators want the channels last. It also broadcasts its
inputs to the size of the state for all positions at once, which is better done inside the loop:

    decay [T, D, N] = exp(rates [D, N] * delta [T, D, 1])        Scan(sequences=[delta]), whose body computes one [N, D]
    Scan(sequences=[decay])

An iteration's tensors stay in the processor's cache, and ONNX Runtime broadcasts fast only along a long last axis.
"""

from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.ranges import Ranges
from kvport_exporter.ir.graph import rewrite, substitute, users
from kvport_exporter.ir.layers import Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Constant, Elementwise, Expand, Matmul, Narrow, Permute, Reshape, scalar_value
from kvport_exporter.ir.simplify import SIMPLIFICATIONS, simplify
from kvport_exporter.ir.sizes import LENGTH, squeezed
from kvport_exporter.ir.stateful import Argument, CausalConv, Result, Scan


def simplify_recurrences(logits: Node) -> Node:
    """Apply this module's rewrites, and fold a bias into its convolution and a scale into its norm."""
    logits = rewrite(simplify(logits, (*SIMPLIFICATIONS, into_body)), long_axis_last)
    logits = simplify(
        logits, (*SIMPLIFICATIONS, out_of_body, _without_unit_axes, _permute_later, _norm_first, _idle_clamp)
    )
    used_by = users(logits)
    alone = {node.weight for node in used_by if isinstance(node, CausalConv | Norm) and len(used_by[node]) == 1}

    def fits(layer: CausalConv | Norm, vector: Constant, result: Node) -> bool:
        is_vector = squeezed(vector.shape) == vector.shape[-1:] == layer.shape[-1:]
        return layer.weight in alone and is_vector and result.shape == layer.shape

    def absorb(node: Node) -> Node | None:
        match node:
            case Binary(kind="add", a=CausalConv(bias=None) as conv, b=Constant() as bias) if fits(conv, bias, node):
                return conv.replace(bias=Constant(bias.value.flatten()))
            case (
                Binary(kind="mul", a=Norm(bias=None) as norm, b=Constant() as scale)
                | Binary(kind="mul", a=Constant() as scale, b=Norm(bias=None) as norm)
            ) if fits(norm, scale, node):
                return norm.replace(weight=Constant(norm.weight.value * scale.value.flatten()))
        return None

    return simplify(logits, (absorb,))


def _without_unit_axes(node: Node) -> Node | None:
    """Move a permutation in front of a reshape that only adds or drops axes of size 1."""
    if not (isinstance(node, Permute) and isinstance(node.x, Reshape)):
        return None
    x = node.x.x
    if squeezed(x.shape) != squeezed(node.x.shape):
        return None
    own = [axis for axis, size in enumerate(x.shape) if size != 1]
    sources = dict(zip((axis for axis, size in enumerate(node.x.shape) if size != 1), own, strict=True))
    moved = iter(sources[axis] for axis in node.order if axis in sources)
    return build.reshape(build.permute(x, [next(moved) if axis in own else axis for axis in range(x.rank)]), node.shape)


def _norm_first(node: Node) -> Node | None:
    """Move a group norm with one group in front of its reshape."""
    if isinstance(node, Norm) and isinstance(node.x, Reshape) and node.x.x.shape == squeezed(node.shape):
        return build.reshape(node.replace(x=node.x.x), node.shape) if node.shape[-1] != 1 else None
    return None


def _idle_clamp(node: Node) -> Node | None:
    """Remove a clamp whose limit its input is proven never to pass."""
    if not (isinstance(node, Binary) and node.a.shape == node.shape and (limit := scalar_value(node.b)) is not None):
        return None
    if node.kind not in ("maximum", "minimum"):
        return None
    bounds = Ranges()(node.a)
    is_idle = limit <= bounds.low if node.kind == "maximum" else limit >= bounds.high
    return node.a if is_idle else None


def _permute_later(node: Node) -> Node | None:
    """Move a permutation behind the op that uses it, so that it may meet its inverse."""
    if isinstance(node, Narrow) and isinstance(node.x, Permute):
        return Permute(node.replace(x=node.x.x, axis=node.x.order[node.axis]), node.x.order)
    if isinstance(node, Norm) and isinstance(node.x, Permute) and node.x.order[-1] == node.rank - 1:
        return Permute(node.replace(x=node.x.x), node.x.order)
    varying = [x for x in node.inputs if not isinstance(x, Constant)]
    if not isinstance(node, Elementwise) or not node.data_dependent:
        return None
    if not all(isinstance(x, Permute) and x.rank == node.rank for x in varying):
        return None
    permuted = [x for x in varying if isinstance(x, Permute)]
    order = next((x for x in permuted if x.x.shape[1:2] == (LENGTH,)), permuted[0]).order
    inverse = sorted(range(node.rank), key=order.__getitem__)
    return Permute(
        node.with_inputs(lambda x: build.permute(build.with_rank(x, node.rank), inverse) if x.rank else x), order
    )


_SHORT = 64


def into_body(node: Node) -> Node | None:
    """Move one broadcasting op from a loop's input into its body."""
    for sequence, piece in zip(node.sequences, node.slices, strict=True) if isinstance(node, Scan) else ():
        laid_out = sequence if isinstance(sequence, Permute) else Permute(sequence, tuple(range(sequence.rank)))
        if isinstance(node, Scan) and sequence.shape[0] == LENGTH and _spreads(laid_out.x):
            return _computing(node, piece, laid_out)
    return None


def _computing(scan: Scan, piece: Argument, sequence: Permute) -> Node:
    sequences = {own: x for own, x in zip(scan.slices, scan.sequences, strict=True) if own is not piece}

    def operand(x: Node) -> Node:
        moved = build.permute(build.with_rank(x, sequence.rank), sequence.order)
        if moved.shape[0] == 1:
            return build.reshape(moved, moved.shape[1:])
        argument = Argument(f"{piece.name}.{len(sequences)}", moved.shape[1:], moved.dtype)
        sequences[argument] = moved
        return argument

    computed = sequence.x.with_inputs(operand)
    return substitute(scan.replace(sequences=tuple(sequences.values()), slices=tuple(sequences)), {piece: computed})


def _spreads(node: Node) -> bool:
    if not isinstance(node, Elementwise) or not node.data_dependent:
        return False
    varying = [x for x in node.inputs if not isinstance(x, Constant)]
    return all(x.data_dependent and LENGTH in x.shape and (x.shape != node.shape or _spreads(x)) for x in varying)


def out_of_body(node: Node) -> Node | None:
    """Move a reshape at either end of a loop's body, or an elementwise op on its slices alone, out of the loop."""
    match node:
        case Result(of=Scan(outputs=(Reshape(x=output),)) as scan, number=0):
            return build.reshape(Result(scan.replace(outputs=(output,)), 0), node.shape)
    if not isinstance(node, Scan):
        return None
    sequences = dict[Node, Node](zip(node.slices, node.sequences, strict=True))
    for early in (one for one in node.body if all(x in sequences for x in one.inputs)):
        if isinstance(early, Reshape):
            return _given(node, early, build.reshape(sequences[early.x], (node.shape[0], *early.shape)))
        if isinstance(early, Elementwise) and all(x.shape == early.shape for x in early.inputs):
            return _given(node, early, early.with_inputs(sequences.__getitem__))
    return None


def _given(scan: Scan, early: Node, sequence: Node) -> Node:
    """Return the loop with one node of its body as a new slice, and without the slices that are then unused."""
    piece = Argument(f"{scan.slices[-1].name}+", early.shape, early.dtype)
    new = substitute(scan.replace(sequences=(*scan.sequences, sequence), slices=(*scan.slices, piece)), {early: piece})
    assert isinstance(new, Scan)
    ends = new.updates + new.outputs
    used = {one: x for one, x in zip(new.slices, new.sequences, strict=True) if any(one in end.unbound for end in ends)}
    return new.replace(sequences=tuple(used.values()), slices=tuple(used))


def long_axis_last(node: Node) -> Node | None:
    """Transpose a loop's one state [..., long, short], if it is updated elementwise and read by one product."""
    if not isinstance(node, Scan) or len(node.states) != 1 or node.states[0].rank < 3:
        return None
    (state,), (update,), (initial,) = node.states, node.updates, node.initial
    long, short = state.shape[-2:]
    if not (isinstance(long, int) and isinstance(short, int) and short < _SHORT <= long):
        return None
    swapped: dict[Node, Node] = {state: (new_state := state.replace(sizes=_swap(state).shape))}
    replacements: dict[Node, Node] = {state: _swap(new_state)}
    for op in node.body:
        if isinstance(op, Elementwise) and op.shape[-2:] == (long, short):
            swapped[op] = op.with_inputs(lambda x: swapped.get(x) or _swap(build.with_rank(x, state.rank)))
            replacements[op] = _swap(swapped[op])
        elif isinstance(op, Matmul) and op.a in swapped:
            replacements[op] = _swap(Matmul(_swap(op.b), swapped[op.a]))
    if update not in swapped:
        return None
    return substitute(
        node.replace(states=(new_state,), updates=(swapped[update],), initial=(_swap(initial),)), replacements
    )


def _swap(x: Node) -> Node:
    if isinstance(x, Expand):
        return Expand(_swap(build.with_rank(x.x, x.rank)), (*x.shape[:-2], x.shape[-1], x.shape[-2]))
    return build.move(x, x.rank - 1, x.rank - 2)
