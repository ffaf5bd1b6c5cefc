"""The oldest ONNX Runtime that a file needs."""

import pytest
from onnx import helper

from kvport.format.versions import oldest_runtime, oldest_runtime_by_name


def node(operator, inputs=1, **attributes):
    return helper.make_node(operator, ["x"] * inputs if isinstance(inputs, int) else inputs, ["y"], **attributes)


@pytest.mark.parametrize(
    ("nodes", "activations", "cpu", "cuda"),
    [
        ([node("GroupQueryAttention", 9), node("SkipSimplifiedLayerNormalization")], "float32", "1.24", "1.24"),
        ([node("SkipSimplifiedLayerNormalization")], "float16", "1.24", "1.27"),
        ([node("MatMulNBits", ["x", "w", "s", "", "", ""])], "float16", "1.24", "1.24"),
        ([node("MatMulNBits", ["x", "w", "s", "", "", "bias"])], "float16", "1.24", "1.28"),
        ([node("GatherBlockQuantized", 4)], "float16", "1.24", "1.24"),
        ([node("GatherBlockQuantized", 3), node("GroupQueryAttention", 9)], "float16", "1.24", "1.30"),
        ([node("LinearAttention")], "float16", "1.26", "1.32"),
        ([node("GroupQueryAttention", sliding_window_cache=1)], "float32", "1.29", "1.29"),
    ],
)
def test_a_graph_needs_what_its_operators_do(nodes, activations, cpu, cuda):
    assert oldest_runtime(nodes, activations) == {"cpu": cpu, "cuda": cuda}


def test_a_file_that_states_nothing_is_taken_to_meet_each_fault_of_its_operators():
    assert oldest_runtime_by_name(["GroupQueryAttention", "MatMulNBits"], "float16") == {"cpu": "1.24", "cuda": "1.28"}
