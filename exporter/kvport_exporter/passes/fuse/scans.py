"""Making a scan cheaper: what is spread out to the size of its state is computed turn by turn, in the better order.

    decay [T, D, N] = exp(rates [D, N] * step [T, D, 1])        Scan(sequences=[step]) whose body computes one [N, D]
    Scan(sequences=[decay])

A turn's tensors stay in the processor's cache, and ONNX Runtime broadcasts fast only along a long last axis.
"""

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import substitute
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Elementwise, Expand, Matmul, Permute, Reshape
from kvport_exporter.ir.sizes import LENGTH
from kvport_exporter.ir.stateful import Argument, Result, Scan

_SHORT = 64


def into_body(node: Node) -> Node | None:
    """One sequence that is a broadcasting step gives way to that step's operands."""
    for sequence, step in zip(node.sequences, node.steps, strict=True) if isinstance(node, Scan) else ():
        laid_out = sequence if isinstance(sequence, Permute) else Permute(sequence, tuple(range(sequence.rank)))
        if isinstance(node, Scan) and sequence.shape[0] == LENGTH and _spreads(laid_out.x):
            return _computing(node, step, laid_out)
    return None


def _computing(scan: Scan, step: Argument, sequence: Permute) -> Node:
    sequences = {own: x for own, x in zip(scan.steps, scan.sequences, strict=True) if own is not step}

    def operand(x: Node) -> Node:
        moved = build.permute(build.with_rank(x, sequence.rank), sequence.order)
        if moved.shape[0] == 1:
            return build.reshape(moved, moved.shape[1:])
        argument = Argument(f"{step.name}.{len(sequences)}", moved.shape[1:], moved.dtype)
        sequences[argument] = moved
        return argument

    computed = sequence.x.with_inputs(operand)
    return substitute(scan.replace(sequences=tuple(sequences.values()), steps=tuple(sequences)), {step: computed})


def _spreads(node: Node) -> bool:
    if not isinstance(node, Elementwise) or not node.dependent:
        return False
    varying = [x for x in node.inputs if not isinstance(x, Constant)]
    return all(x.dependent and LENGTH in x.shape and (x.shape != node.shape or _spreads(x)) for x in varying)


def out_of_body(node: Node) -> Node | None:
    """A reshape at either end of the body is done once for all turns. So is a product of steps of one shape."""
    match node:
        case Result(of=Scan(outputs=(Reshape(x=output),)) as scan):
            return build.reshape(Result(scan.replace(outputs=(output,)), 0), node.shape)
    if not isinstance(node, Scan):
        return None
    sequences = dict[Node, Node](zip(node.steps, node.sequences, strict=True))
    for early in (one for one in node.body if all(x in sequences for x in one.inputs)):
        if isinstance(early, Reshape):
            return _given(node, early, build.reshape(sequences[early.x], (node.shape[0], *early.shape)))
        if isinstance(early, Elementwise) and all(x.shape == early.shape for x in early.inputs):
            return _given(node, early, early.with_inputs(sequences.__getitem__))
    return None


def _given(scan: Scan, early: Node, sequence: Node) -> Node:
    """The scan with one node of its body as a step, and without the steps that are then unused."""
    step = Argument(f"{scan.steps[-1].name}+", early.shape, early.dtype)
    new = substitute(scan.replace(sequences=(*scan.sequences, sequence), steps=(*scan.steps, step)), {early: step})
    assert isinstance(new, Scan)
    ends = new.updates + new.outputs
    used = {one: x for one, x in zip(new.steps, new.sequences, strict=True) if any(one in end.unbound for end in ends)}
    return new.replace(sequences=tuple(used.values()), steps=tuple(used))


def long_axis_last(node: Node) -> Node | None:
    """For a scan with one state [..., long, short] that is updated elementwise, and read by one product."""
    if not isinstance(node, Scan) or len(node.states) != 1 or node.states[0].rank < 3:
        return None
    (state,), (update,), (initial,) = node.states, node.updates, node.initial
    long, short = state.shape[-2:]
    if not (isinstance(long, int) and isinstance(short, int) and short < _SHORT <= long):
        return None
    swapped: dict[Node, Node] = {state: (new_state := state.replace(sizes=_swap(state).shape))}
    replacements: dict[Node, Node] = {state: _swap(new_state)}
    for step in node.body:
        if isinstance(step, Elementwise) and step.shape[-2:] == (long, short):
            swapped[step] = step.with_inputs(lambda x: swapped.get(x) or _swap(build.with_rank(x, state.rank)))
            replacements[step] = _swap(swapped[step])
        elif isinstance(step, Matmul) and step.a in swapped:
            replacements[step] = _swap(Matmul(_swap(step.b), swapped[step.a]))
    if update not in swapped:
        return None
    return substitute(
        node.replace(states=(new_state,), updates=(swapped[update],), initial=(_swap(initial),)), replacements
    )


def _swap(x: Node) -> Node:
    if isinstance(x, Expand):
        return Expand(_swap(build.with_rank(x.x, x.rank)), (*x.shape[:-2], x.shape[-1], x.shape[-2]))
    return build.move(x, x.rank - 1, x.rank - 2)
