"""Operators give what torch gives, also in their less common forms."""

import pytest
import torch
from torch.nn import functional as F

from graphs import Around, assert_computes, nodes_of, some_ids, traced
from kvport_exporter.capture.operators.registry import RULES
from kvport_exporter.errors import InternalError, Unsupported
from kvport_exporter.ir.ops import Opaque


def swapped_in_place(m, x, ids):
    y = x.unflatten(-1, (4, 4))
    y.swapaxes_(-1, -2)
    return x + y.flatten(2)


def restrided_in_place(m, x, ids):
    y = x[...]
    y.as_strided_(y.shape, (y.stride(0), y.stride(1), 0))
    return x + y


def clipped_slice(m, x, ids):
    part = x[..., : int(ids.max())]
    return x * part.shape[-1]


FORMS = {
    "var_mean of all elements": lambda m, x, ids: x * torch.var_mean(x, False)[1],
    "variance of complex numbers": lambda m, x, ids: x * torch.complex(x, x.sin()).var(-1, keepdim=True),
    "norm of complex numbers": lambda m, x, ids: x * torch.linalg.vector_norm(torch.complex(x, x.sin()), 2, -1, True),
    "norm of order 0": lambda m, x, ids: x * torch.linalg.vector_norm(x.relu(), 0, -1, True),
    "atan2 at minus zero": lambda m, x, ids: torch.atan2(x.cos(), -x.relu() * 1.0),
    "a list of index tensors": lambda m, x, ids: x * m.layer.weight[[ids % 16, ids // 2]][..., None],
    "False as an index": lambda m, x, ids: x + x[False].sum(0),
    "swapaxes in place": swapped_in_place,
    "as_strided in place": restrided_in_place,
    "the size of a clipped slice": clipped_slice,
    "batch norm": lambda m, x, ids: F.batch_norm(x.mT, m.gain, m.gain + 1, m.gain, m.layer.bias).mT,
    "group norm": lambda m, x, ids: F.group_norm(x.flatten(0, 1), 4, m.gain, m.layer.bias).view_as(x),
    "baddbmm": lambda m, x, ids: torch.baddbmm(x, x, m.layer.weight.expand(len(x), 16, 16), beta=0.5),
    "norm": lambda m, x, ids: x / x.norm(3, -1, True) + m.gain / m.gain.norm(),
    "logsumexp": lambda m, x, ids: x - x.logsumexp(-1, keepdim=True),
}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("name", FORMS)
def test_an_operator_is_traced_to_torchs_values(name):
    module = Around(FORMS[name])
    graph = traced(module, context=60).logits
    assert not nodes_of(graph, Opaque)
    for batch, length in ((1, 1), (3, 20)):
        assert_computes(graph, module, some_ids(batch, length))


def test_an_operator_that_takes_no_symbols_gets_concrete_sizes_and_is_named():
    module = Around(lambda m, x, ids: torch.kron(x[..., :4], m.gain[:4]))
    trace = traced(module, context=20, batched=False)
    assert_computes(trace.logits, module, some_ids(1, 5))
    assert [line.split(":")[0] for line in trace.escapes] == ["test_operators.py"]


def test_a_fallback_that_only_tracing_causes_is_refused():
    def function(m, x, ids):
        try:
            gain = ([1] * 19 + [2])[ids[0, 0]]
        except Exception:
            gain = 1
        return x * gain

    with pytest.raises(Unsupported, match=r"test_operators.py:\d+ needs a Python number"):
        traced(Around(function))


def test_a_bug_in_a_rule_is_reported_as_ours(monkeypatch, bugs_logged):
    monkeypatch.setitem(RULES, "tanh", RULES["masked_fill"])
    with pytest.raises(InternalError, match="a bug in kvport"):
        traced(Around(lambda m, x, ids: x.tanh()))
    assert "TypeError" in bugs_logged()
