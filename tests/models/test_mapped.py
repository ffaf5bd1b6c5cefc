"""Weights that stay in their files compute what their float32 copies do."""

import pytest
import torch
from torch.nn import functional

from kvport_common import mapped
from kvport_common.mapped import Widened, on_disk, scratch_in
from kvport_models import LoadOptions, load
from tiny_transformers import tiny_model


@pytest.fixture(autouse=True)
def _everything_is_large(monkeypatch):
    for name, value in {"LARGE_MODEL": 0, "LARGE_TENSOR": 200, "_ELEMENTS_AT_ONCE": 100}.items():
        monkeypatch.setattr(mapped, name, value)


X = torch.randn(2, 3, 20, generator=torch.Generator().manual_seed(0))
USES = {
    "linear": lambda w: functional.linear(X, w, torch.arange(30.0)),
    "product": lambda w: X @ w[5:25],
    "embedding": lambda w: functional.embedding(torch.tensor([[3, 29]]), w),
    "views": lambda w: w.view(3, 10, 20)[1:].transpose(1, 2).reshape(-1, 5).chunk(2)[1],
    "moves": lambda w: torch.stack([w, torch.cat([w[10:], w[:10]])])[torch.tensor([1, 1])],
    "arithmetic": lambda w: (w / 3).sum(0),
    "written through a view": lambda w: (w.data[2:4].div_(3), w)[1],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_widened_is_its_float32_copy(use, mode):
    stored = torch.randn(31, 20).bfloat16()[1:]
    before, weight = stored.clone(), Widened.of(stored)
    with mode():
        found, expected = USES[use](weight), USES[use](stored.float())
        torch.testing.assert_close(torch.from_numpy(found.numpy()), expected)
    assert torch.equal(stored, before)


def test_gradients_pass_a_widened_matrix():
    stored, x = torch.randn(30, 20).half(), X.clone().requires_grad_()
    functional.linear(x, Widened.of(stored)).sum().backward()
    torch.testing.assert_close(x.grad, stored.float().sum(0).expand_as(x))


def test_on_disk_keeps_the_values_and_leaves_no_name(tmp_path):
    values = torch.randn(30, 20).bfloat16().T
    with scratch_in(tmp_path):
        plain, widened = on_disk(values), on_disk(Widened.of(values))
    assert torch.equal(plain, values)
    assert torch.equal(widened.stored, values)
    assert plain.untyped_storage().data_ptr() != values.untyped_storage().data_ptr()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gemma2"])
def test_a_large_checkpoint_is_not_widened_on_loading(kind, tmp_path):
    import transformers

    tiny_model(kind).bfloat16().save_pretrained(tmp_path)
    module, ids = load(str(tmp_path), LoadOptions(tokenizer="none")).module, torch.arange(12)[None]
    assert all(isinstance(weight, Widened) for weight in module.parameters() if weight.numel() > 1000)
    original = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, attn_implementation="eager"
    )
    torch.testing.assert_close(module(ids), original(ids).logits, atol=1e-4, rtol=1e-4)
