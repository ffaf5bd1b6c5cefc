"""Small files with every kind of state, written by hand, and the same models in NumPy without any state."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from kvport.format.manifest import Findings, Manifest, State
from kvport.format.sealing import seal
from kvport.harness import Harness

VOCABULARY, WIDTH = 256, 8
FLOAT, INT = TensorProto.FLOAT, TensorProto.INT64
FIXED = ("window", "recurrent", "counter")
HYBRID = (*FIXED, "growing")


def weights(seed):
    draw = np.random.default_rng(seed).standard_normal
    shapes = {"embedding": (VOCABULARY, WIDTH), "start": (WIDTH,), "head": (WIDTH, VOCABULARY)}
    return {name: draw(shape).astype(np.float32) for name, shape in shapes.items()}


def reference(ids, parts, seed=0):
    """Logits [len(ids), vocabulary], from the whole text at once."""
    given = weights(seed)
    x = given["embedding"][ids]
    total = x.copy()
    if "window" in parts:
        total += np.pad(x, ((2, 0), (0, 0)))[:-2]
    if "recurrent" in parts:
        carried = given["start"]
        for position, new in enumerate(x):
            carried = 0.9 * carried + new
            total[position] += carried
    if "counter" in parts:
        total += (np.cumsum(ids) % 3)[:, None]
    if "growing" in parts:
        total += x[np.arange(len(ids)) // 2]
    return total @ given["head"]


def greedy(prompt, count, parts):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(reference(ids, parts)[-1].argmax()))
    return ids[len(prompt) :]


class Graph:
    def __init__(self):
        self.nodes, self.states = [], []

    def __call__(self, operator, *inputs, name=None, **attributes):
        inputs = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, inputs, [name := name or f"t{len(self.nodes)}"], **attributes))
        return name

    def constant(self, value):
        array = np.asarray(value)
        return self("Constant", value=numpy_helper.from_array(array.astype("f4" if array.dtype.kind == "f" else "i8")))

    def state(self, role, **facts):
        number = len(self.states)
        self.states.append(State(input=f"past.{number}.{role}", output=f"present.{number}.{role}", **facts))
        return self.states[-1].input, self.states[-1].output


def window(g, x):
    past, present = g.state("conv", kind="window", shape=(2, WIDTH))
    joined = g("Concat", past, x, axis=1)
    g("Slice", joined, [-2], [1 << 40], [1], name=present)
    return g("Slice", joined, [0], [-2], [1])


def recurrent(g, x):
    past, present = g.state("recurrent", kind="recurrent", shape=(WIDTH,))
    first = g("Where", g("Equal", g("Slice", "position_ids", [0], [1], [1]), 0), "start", past)
    decayed = helper.make_node("Mul", ["old", g.constant(0.9)], ["decayed"])
    steps = [decayed, helper.make_node("Add", ["decayed", "x"], ["new"]), helper.make_node("Identity", ["new"], ["y"])]
    old, new_x, new, y = (helper.make_tensor_value_info(name, FLOAT, None) for name in ("old", "x", "new", "y"))
    body = helper.make_graph(steps, "step", [old, new_x], [new, y])
    axes = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_output_axes": [1]}
    g.nodes.append(helper.make_node("Scan", [first, x], [present, "scanned"], body=body, **axes))
    return "scanned"


def counter(g, x):
    past, present = g.state("recurrent", kind="recurrent", shape=(1,), dtype="int64", in_place=True)
    sums = g("Add", g("CumSum", "input_ids", 1), past)
    g("Slice", sums, [-1], [1 << 40], [1], name=present)
    return g("Unsqueeze", g("Cast", g("Mod", sums, 3), to=FLOAT), [2])


def growing(g, x):
    past, present = g.state("inputs", heads=1, width=WIDTH)
    new, positions = g("Unsqueeze", x, [1]), g("Unsqueeze", "position_ids", [1, 3])
    missing = g("Max", g("Sub", g("Shape", "attention_mask", start=1), g("Shape", past, start=2, end=3)), [0])
    room = g("Pad", past, g("Concat", [0] * 6, missing, [0], axis=0))
    g("ScatterElements", room, g("Expand", positions, g("Shape", new)), new, axis=2, name=present)
    return g("Squeeze", g("GatherElements", present, g("Expand", g("Div", positions, 2), g("Shape", new)), axis=2), [1])


def write_state_file(path, parts, seed=0, **facts):
    g = Graph()
    total = x = g("Gather", "embedding", "input_ids")
    for part in parts:
        total = g("Add", total, globals()[part](g, x))
    g("MatMul", g("Slice", total, g("Neg", "logits_to_keep"), [1 << 40], [1]), "head", name="logits")

    declare = helper.make_tensor_value_info
    inputs = [declare(name, INT, ["batch", "new"]) for name in ("input_ids", "position_ids")]
    inputs += [declare("attention_mask", INT, ["batch", "total"]), declare("logits_to_keep", INT, [1])]
    outputs = [declare("logits", FLOAT, ["batch", "kept", VOCABULARY])]
    for state in g.states:
        for ports, name in ((inputs, state.input), (outputs, state.output)):
            shape = (1, f"{name}.length", WIDTH) if state.grows else state.shape
            ports.append(declare(name, INT if state.dtype == "int64" else FLOAT, ["batch", *shape]))
    stored = weights(seed) | {"logits_to_keep": np.zeros(1, np.int64)}
    graph = helper.make_graph(
        g.nodes, "state", inputs, outputs, [numpy_helper.from_array(v, k) for k, v in stored.items()]
    )
    size = path.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10).SerializeToString()
    )
    standard = {
        "source": "by hand",
        "family": "test",
        "parameters": 0,
        "context_length": 1024,
        "vocab_size": VOCABULARY,
        "cache": "state",
        "states": g.states,
        "unbounded": "growing" not in parts,
        "findings": Findings(causal=True, length_independent=True, row_independent=True),
        "tokenizer": {"kind": "bytes"},
    }
    seal(path, size, size, Manifest(**standard | facts))
    self_test = Harness(path, device="cpu", threads=1).record_self_test([5, 17, 20], rounds=False)
    seal(path, size, size, Manifest(**standard | facts, self_test=self_test))
    return path
