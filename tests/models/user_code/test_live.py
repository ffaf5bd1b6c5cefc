"""A module from a training script is exported as it stands, and left as it was."""

import copy
import threading

import pytest
import torch
from torch import nn

from kvport_common.errors import KvportError
from kvport_models import LoadOptions, load

IDS = torch.tensor([[3, 1, 4, 1], [5, 9, 2, 6]])


class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.block_size, self.lock = 16, threading.Lock()
        self.table, self.drop = nn.Embedding(11, 6), nn.Dropout()
        self.mix = nn.LSTM(6, 6, batch_first=True)
        self.inner = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.table.weight
        self.embed = lambda ids: self.drop(self.table(ids))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        self.hidden = self.inner(self.mix(self.embed(ids))[0])
        return self.head(self.hidden)


def compiled_forward(module):
    module.forward = torch.compile(module.forward)
    return module


@pytest.mark.parametrize("wrap", [lambda module: module, torch.compile, nn.DataParallel, compiled_forward])
def test_training_module_is_left_as_it_was(wrap):
    original = Trained()
    expected = original.eval()(IDS)
    original.train()(IDS).sum().backward()
    hidden, random_state = original.hidden, torch.get_rng_state()
    model = load(wrap(original))
    torch.testing.assert_close(model.module(IDS), expected)
    torch.testing.assert_close(copy.deepcopy(model.module)(IDS), expected)
    assert all(module.training for module in original.modules())
    assert all(parameter.requires_grad and parameter.grad is not None for parameter in original.parameters())
    assert original.calls == 2 and original.hidden is hidden and torch.equal(torch.get_rng_state(), random_state)
    twin = model.module.model
    assert twin.head.weight is twin.table.weight and twin.table.weight.data_ptr() == original.table.weight.data_ptr()
    assert (model.source, model.context_length) == ("Trained", 16)


def test_wrappers_inside_wrappers():
    original = Trained()
    original.inner = torch.compile(original.inner, backend="eager")
    model = load(torch.compile(nn.DataParallel(original)))
    original.inner = original.inner._orig_mod
    torch.testing.assert_close(model.module(IDS), original.eval()(IDS))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precision_is_cast_in_the_twin_only(dtype):
    original = Trained().to(dtype)
    model = load(original)
    assert {parameter.dtype for parameter in original.parameters()} == {dtype}
    torch.testing.assert_close(model.module(IDS), original.float().eval()(IDS))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_module_on_a_gpu_stays_there():
    original = Trained().cuda()
    model = load(original)
    assert all(parameter.is_cuda for parameter in original.parameters())
    torch.testing.assert_close(model.module(IDS), original.cpu().eval()(IDS))


def test_checkpoint_options_do_not_apply():
    with pytest.raises(KvportError, match="--set does not apply to a live module"):
        load(Trained(), LoadOptions(overrides={"width": 1}))
