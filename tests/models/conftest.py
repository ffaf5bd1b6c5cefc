"""Fixtures for the tests of loading."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from kvport_models import LoadOptions, load

CASES = Path(__file__).parents[1] / "data" / "checkpoints"


@pytest.fixture
def cases():
    return CASES


@pytest.fixture
def nanogpt():
    """The contents of a nanoGPT checkpoint, to be altered."""
    return torch.load(CASES / "nanogpt-char" / "ckpt.pt")


@pytest.fixture
def save(tmp_path):
    def save(contents, name="ckpt.pt", **how):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(contents, path, **how)
        return path

    return save


@pytest.fixture
def assert_matches():
    """Load a source, and compare its logits with those that the original code gave for a case."""

    def assert_matches(source, case="nanogpt-char", file="expected.npz", **options):
        model = load(source, LoadOptions(**{"tokenizer": "none", **options}))
        expected = np.load(CASES / case / file)
        logits = model.module(torch.from_numpy(expected["input_ids"])).numpy()
        assert np.abs(logits - expected["logits"]).max() <= 1e-5 * np.abs(expected["logits"]).max()
        return model

    return assert_matches


@pytest.fixture
def own_imports(monkeypatch, tmp_path):
    """Undo what importing a user's code does to this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        places = [vars(sys.modules[name]).get("__file__"), *([name] if name == "shared" else [])]
        if any(mark in str(places) for mark in (tmp_path.name, "user_models", "'shared'")):
            del sys.modules[name]
