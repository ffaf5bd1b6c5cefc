"""State that ONNX Runtime reads from a copy, and the self-test that a load runs."""

import ctypes
import math

import numpy as np
import onnxruntime
import pytest

import kvport
from kvport.backend.session import Session
from kvport.cache import open_cache, self_test
from kvport.format.model_file import open_model_file
from kvport.format.sealing import seal
from parity import assert_close
from state_files import FIXED, HYBRID, reference, write_state_file


def copy_at_binding(monkeypatch):
    """Do what ONNX Runtime does with an input whose reader is on another device."""

    def bind_copy(self, name, device, number, dtype, shape, address):
        data = ctypes.string_at(address, math.prod(shape) * np.dtype(dtype).itemsize)
        self.bind_cpu_input(name, np.frombuffer(data, dtype).reshape(shape).copy())

    monkeypatch.setattr(onnxruntime.IOBinding, "bind_input", bind_copy)


@pytest.mark.parametrize("parts", [FIXED, HYBRID], ids=["fixed", "hybrid"])
def test_a_state_that_is_read_from_a_copy_is_bound_before_each_pass(tmp_path, monkeypatch, parts):
    session, ids = Session(write_state_file(tmp_path / "m.onnx", parts), threads=1), list(range(9))
    copy_at_binding(monkeypatch)
    session.read_in_place = set()  # As on any provider but the CPU, with the cache on the host.
    cache = open_cache(session)
    slot = cache.add()
    assert_close(np.concatenate([cache.extend([slot], [[token]])[0] for token in ids]), reference(ids, parts))
    self_test.require_self_test(session)


def test_the_self_test_sees_stale_state(tmp_path, monkeypatch):
    path = write_state_file(tmp_path / "m.onnx", ("recurrent",))
    copy_at_binding(monkeypatch)
    with pytest.raises(kvport.ModelFileError, match="state goes stale"):
        self_test.require_self_test(Session(path, threads=1))


def test_it_runs_on_the_first_load_of_a_file_on_a_machine(tmp_path, monkeypatch):
    paths, runs = [write_state_file(tmp_path / f"{seed}.onnx", FIXED, seed) for seed in (0, 1)], []
    monkeypatch.setattr(self_test, "require_self_test", runs.append)

    def tested(path):
        runs.clear()
        kvport.load(path, device="cpu", threads=1)
        return bool(runs)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [tested(path) for path in paths * 2] == [True, True, False, False]
    monkeypatch.setattr(self_test.platform, "node", lambda: "another machine")
    assert [tested(paths[0]), tested(paths[0])] == [True, False]
    monkeypatch.setenv("XDG_CACHE_HOME", str(paths[0]))  # No folder can be made there.
    assert [tested(paths[0]), tested(paths[0])] == [True, True]


def test_a_file_that_fails_it_never_loads(tmp_path):
    file = open_model_file(write_state_file(tmp_path / "m.onnx", FIXED))
    other = open_model_file(write_state_file(tmp_path / "other.onnx", FIXED, seed=1)).manifest.self_test
    seal(file.path, file.graph_end, file.graph_end, file.manifest.model_copy(update={"self_test": other}))
    for _ in range(2):
        with pytest.raises(kvport.ModelFileError, match="fails its self-test on cpu"):
            kvport.load(file.path, device="cpu", threads=1)
