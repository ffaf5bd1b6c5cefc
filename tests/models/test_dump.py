"""Dumping a checkpoint's quantized weights."""

import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch

from kvport_common.errors import KvportError
from kvport_models import LoadOptions, quantization_data, write_dump

READERS = {
    "out": lambda path: pickle.loads(path.read_bytes()),
    "out.npz": lambda path: dict(np.load(path)),
    "out.safetensors": safetensors.numpy.load_file,
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("case", ["reallm-quant-affine", "reallm-quant-symmetric", "reallm-quant-activations"])
def test_dump_equals_the_originals(case, name, cases, tmp_path):
    expected = pickle.loads((cases / case / "quantization_data.pkl").read_bytes())
    path = write_dump(quantization_data(cases / case), tmp_path / name)
    dumped = READERS[name](path)
    assert list(tmp_path.iterdir()) == [path] and dumped.keys() == expected.keys()
    for key, array in expected.items():
        assert type(dumped[key]) is np.ndarray
        np.testing.assert_array_equal(dumped[key], array, strict=True)
    if name == "out":
        assert (path.name, type(dumped), list(dumped)) == ("out.pkl", type(expected), list(expected))


@pytest.mark.parametrize("with_base", [True, False])
def test_neural_compressor_codes_round_the_base_weights(with_base, cases):
    case = cases / "rtn-int8"
    data = quantization_data(case, LoadOptions(base_model=case / "base" if with_base else None))
    base = safetensors.numpy.load_file(case / "base" / "model.safetensors")
    layers = [name.removesuffix(".quantized_weight") for name in data if name.endswith(".quantized_weight")]
    assert len(layers) == 12
    for layer in layers:
        scale, zero = (
            data[f"{layer}.{part}"][:, data[f"{layer}.g_idx"]] for part in ("weight_norm", "weight_zero_point")
        )
        restored = (data[f"{layer}.quantized_weight"].astype(np.float32) - zero) * scale
        assert (np.abs(restored - base[f"{layer}.weight"]) <= 0.6 * np.abs(scale)).all()


def test_nothing_quantized(cases):
    with pytest.raises(KvportError, match="nothing to dump"):
        quantization_data(cases / "reallm-default")


def test_failed_write_keeps_the_previous_file(tmp_path):
    out = write_dump({"a": np.arange(3)}, tmp_path / "out.safetensors")
    before = out.read_bytes()
    with pytest.raises(KvportError, match="cannot be written"):
        write_dump({"a": np.array([torch], dtype=object)}, out)
    with pytest.raises(KvportError, match="names no format"):
        write_dump({"a": np.arange(3)}, tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == [out] and out.read_bytes() == before
