"""The files behind tensors that are kept on disk."""

from types import SimpleNamespace

import pytest
import torch

from kvport_common import mapped


@pytest.mark.parametrize("system", ["posix", "nt"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_each_systems_way_gives_writable_values_and_leaves_no_file(system, dtype, tmp_path, monkeypatch):
    if mapped.os.name == "nt" != system:
        pytest.skip("Windows has only its own way")
    monkeypatch.setattr(mapped, "os", SimpleNamespace(name=system))
    original = (torch.rand(512, 512) * 100).to(dtype).T
    with mapped.scratch_in(tmp_path):
        copy = mapped.on_disk(original)
    assert copy is not original and torch.equal(copy, original)
    assert torch.equal(copy.add_(1), original + 1)
    del copy
    assert not list(tmp_path.iterdir())
