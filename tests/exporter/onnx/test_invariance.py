"""A file that is called batch-invariant gives the same bits in any pass."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from graphs import some_ids
from kvport import kernels
from kvport.backend.session import Session
from kvport_exporter import export
from parity import in_pieces


class Block(nn.Module):
    def __init__(self, norm=nn.RMSNorm, activation=functional.silu, hidden=176, dtype=torch.bfloat16):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.positions, self.qkv = nn.Embedding(100, 48), nn.Embedding(200, 48), nn.Linear(48, 144)
        self.first, self.second, self.activation = norm(48), norm(48), activation
        self.up, self.down, self.head = nn.Linear(48, hidden), nn.Linear(hidden, 48), nn.Linear(48, 100)
        self.to(dtype).float()

    def forward(self, ids):
        x = self.embed(ids) + self.positions(torch.arange(ids.shape[1]))
        heads = self.qkv(self.first(x))[:, None].chunk(3, -1)
        x = x + functional.scaled_dot_product_attention(*heads, is_causal=True)[:, 0]
        return self.head(x + self.down(self.activation(self.up(self.second(x)))))


def exported(module, folder, **options):
    export(module, folder / "model.onnx", tokenizer="none", context=200, **options)
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("norm", "activation"),
    [(nn.RMSNorm, functional.silu), (nn.LayerNorm, functional.gelu), (nn.LayerNorm, nn.GELU("tanh"))],
)
def test_every_cut_of_a_text_gives_the_same_bits(norm, activation, tmp_path, monkeypatch):
    path, ids = exported(Block(norm, activation), tmp_path), some_ids(1, 200)[0]
    assert Session(path).batch_invariant
    whole = in_pieces(path, ids, [200])
    for sizes in ([1], [3, 29, 2, 130]):
        np.testing.assert_array_equal(in_pieces(path, ids, sizes), whole)
    monkeypatch.setenv(kernels.SWITCH, "off")
    assert not Session(path).batch_invariant


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"dtype": torch.float32}, {}),
        ({"hidden": 170}, {}),
        ({"activation": torch.tanh}, {}),
        ({"activation": lambda x: x - x.sum(-1, keepdim=True)}, {}),
        ({}, {"precision": "int8"}),
        ({}, {"standard_ops": True}),
    ],
)
def test_other_files_are_not_called_invariant(model, options, tmp_path):
    assert not Session(exported(Block(**model), tmp_path, **options)).batch_invariant
