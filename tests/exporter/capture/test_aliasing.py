"""Views, copies and writes in a traced graph do what they do in torch."""

import random

import pytest
import torch
from torch.nn import functional as F

from graphs import Around, assert_computes, some_ids, traced
from kvport_exporter.capture.tracer import Tracer
from kvport_exporter.errors import Unsupported


def count(ids):
    return int((ids[0] > 12).sum())


DERIVED = {
    "transpose": lambda x, ids: x.transpose(-1, -2),
    "to the front": lambda x, ids: x.movedim(-1, 0),
    "first channels": lambda x, ids: x[..., :2],
    "every other": lambda x, ids: x[..., 1::2],
    "later positions": lambda x, ids: x[:, 1:],
    "last entry": lambda x, ids: x[:, -1],
    "counted": lambda x, ids: x[:, : count(ids)],
    "chosen": lambda x, ids: x[..., ids[0, 0] % 2],
    "chunk": lambda x, ids: x.chunk(2, -1)[1],
    "split axis": lambda x, ids: x.unflatten(-1, (2, -1)),
    "diagonal": lambda x, ids: x.unflatten(-1, (2, -1)).diagonal(0, -1, -2),
    "windows": lambda x, ids: x.unfold(-1, 2, 2),
    "flatten": lambda x, ids: x.flatten(-2),
    "reshape": lambda x, ids: x.reshape(-1, x.shape[-1]),
    "ravel": lambda x, ids: x.ravel(),
    "contiguous": lambda x, ids: x[...].contiguous(),
    "contiguous if needed": lambda x, ids: x if x.is_contiguous() else x.clone(),
    "clone": lambda x, ids: x.clone(),
    "detach": lambda x, ids: x.detach(),
    "data": lambda x, ids: x.data,
    "same type": lambda x, ids: x.float(),
    "copy by to": lambda x, ids: x.to(torch.float32, copy=True),
    "dropout": lambda x, ids: F.dropout(x, training=False),
    "no padding": lambda x, ids: F.pad(x, (0, 0)),
    "no flip": lambda x, ids: x.flip([]),
    "one part": lambda x, ids: torch.cat([x]),
    "einsum": lambda x, ids: torch.einsum("...ij->...ji", x),
    "arithmetic": lambda x, ids: x * 2 + 1,
    "zeros": lambda x, ids: torch.zeros_like(x),
    "running sum": lambda x, ids: x.cumsum(-1),
    "list of indices": lambda x, ids: x[..., [0]],
    "new axis in place": lambda x, ids: x[...].unsqueeze_(-1),
}
WRITES = {
    "scale": lambda x, ids: x.mul_(1.5),
    "add": lambda x, ids: x.add_(x.sin()),
    "assign": lambda x, ids: x.__setitem__((..., 0), 3.0),
    "assign by mask": lambda x, ids: x.__setitem__(x > 0.3, -1.0),
    "out": lambda x, ids: torch.tanh(x.clone(), out=x),
    "transpose in place": lambda x, ids: x.transpose_(0, -1),
}


def run(program, x, ids):
    tensors = [x]
    for name, source in program:
        result = (DERIVED | WRITES)[name](tensors[source], ids)
        if name in DERIVED:
            tensors.append(result)
    flat = [tensor.flatten() for tensor in tensors]
    return torch.stack([(x * torch.ones_like(x).cumsum(0).cos()).sum() / 100 for x in flat])  # Each place counts apart.


def random_program(seed):
    """Steps that torch takes, each on the result of an earlier one."""
    draw, program, ids = random.Random(seed), [], some_ids(1, 17)
    while len(program) < 9:
        made = sum(name in DERIVED for name, _ in program)
        names = WRITES if len(program) in (4, 6, 8) else DERIVED
        step = draw.choice(list(names)), max(made - draw.choice([0, 0, 1, 2, 3]), 0)
        try:
            run([*program, step], torch.zeros(1, 17, 16), ids)
        except (RuntimeError, IndexError):
            continue
        program.append(step)
    return program


def check(seed):
    """Whether the program could be traced. If so, each graph must be right at the lengths that it claims."""
    program = random_program(seed)
    module = Around(lambda m, x, ids: run(program, x, ids))
    try:
        trace = Tracer(module, 20, batched=False).traces()[0]()
    except Unsupported:
        return False
    for length in (1, 2, 3, 16, 17):
        try:
            module(ids := some_ids(1, length))
        except (RuntimeError, IndexError):
            continue
        if trace.lengths[length]:
            assert_computes(trace.logits, module, ids)
    return True


def test_random_programs_of_views_and_writes():
    assert sum(map(check, range(60))) >= 45


def test_a_write_to_a_contiguous_copy_leaves_the_original_alone():
    def function(m, x, ids):
        x[..., :8].contiguous().zero_()
        return x

    module = Around(function)
    trace = traced(module)
    for length in (1, 9):  # The slice of a single position is contiguous as it is, so there the write reaches x.
        assert_computes(trace.logits, module, some_ids(1, length))


def through_windows(m, x, ids):
    x.unfold(-1, 2, 2).mul_(2)
    return x


def through_a_real_part(m, x, ids):
    z = torch.complex(x, x)
    z.real.mul_(2)
    return z.abs()


def through_a_stored_view(m, x, ids):
    m.half_gain.mul_(1)
    return x * m.gain


@pytest.mark.parametrize("function", [through_windows, through_a_real_part, through_a_stored_view])
def test_a_write_that_is_not_modelled_is_refused_with_its_line(function):
    module = Around(function)
    module.half_gain = module.gain[:8]
    with pytest.raises(Unsupported, match=r"test_aliasing.py:\d+ writes to memory that tensors share"):
        traced(module)
