"""Quantized folders, against the libraries that wrote them."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import kvport
from kvport_common import mapped
from kvport_common.errors import KvportError
from kvport_exporter import export
from kvport_exporter.api.dump import packed_arrays
from kvport_models import LoadOptions, load, quantization_data
from kvport_models.packed import PackedLinear
from quantizers import amend, by_bitsandbytes, by_compressed_tensors
from tiny_transformers import tiny_model

STORED = Path(__file__).parents[1] / "data" / "quantized"
IDS = torch.tensor([[3, 9, 4, 11, 5, 70, 33], [9, 2, 6, 5, 3, 80, 41]])
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
ALL = ["Linear"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tiny(kind="llama", **settings):
    sizes = {"n_inner": 128, "n_layer": 1} if kind == "gpt2" else {"intermediate_size": 128, "num_hidden_layers": 1}
    return tiny_model(kind, **sizes | settings).requires_grad_(False)


def assert_alike(found, expected):
    assert np.abs(np.asarray(found) - np.asarray(expected)).max() <= 2e-5 * np.abs(np.asarray(expected)).max()


def assert_loads(folder, reference, kept, **options):
    loaded = load(folder, LoadOptions(**options))
    assert_alike(loaded.module(IDS), reference(IDS).logits.detach())
    assert sum(isinstance(layer, PackedLinear) for layer in loaded.module.modules()) == kept
    return loaded


@pytest.mark.parametrize("name", sorted(folder.parent.name for folder in STORED.glob("*/config.json")))
def test_a_stored_folder(name):
    expected, loaded = np.load(STORED / name / "expected.npz"), load(STORED / name)
    assert_alike(loaded.module(torch.from_numpy(expected["input_ids"])), expected["logits"])
    assert ("are dequantized" if name.startswith("fp8") else "keep their codes") in loaded.notes[0]


@pytest.mark.parametrize("name", ["gptq-act-order", "gptq-mixed-bits"])
def test_the_file_is_exact_and_holds_the_codes(name, tmp_path):
    expected, report = np.load(STORED / name / "expected.npz"), export(STORED / name, tmp_path / "model.onnx")
    assert report.cache == "kv" and report.fused["attention"] == 1
    assert_alike(kvport.load(report.path).logits(expected["input_ids"][0].tolist()), expected["logits"][0])
    stored, arrays = quantization_data(STORED / name), packed_arrays(tmp_path / "model.onnx")
    layer = "model.layers.0.mlp.down_proj"
    codes = stored[f"{layer}.quantized_weight"][:, stored[f"{layer}.g_idx"].argsort(stable=True)]
    (matrix,) = [key.removesuffix(".codes") for key, found in arrays.items() if np.array_equal(found, codes)]
    np.testing.assert_array_equal(arrays[f"{matrix}.scales"], stored[f"{layer}.weight_norm"])
    np.testing.assert_array_equal(arrays[f"{matrix}.zero_points"], stored[f"{layer}.weight_zero_point"])


@pytest.mark.parametrize(
    ("kind", "settings", "kept"),
    [
        ("llama", NF4, 0),
        ("gpt2", {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}, 0),
        ("qwen2", {"load_in_8bit": True}, 7),
    ],
    ids=str,
)
def test_bitsandbytes(kind, settings, kept, tmp_path):
    assert_loads(tmp_path, by_bitsandbytes(tiny(kind), tmp_path, **settings), kept)


@pytest.mark.parametrize(
    ("presets", "settings", "kept"),
    [
        ({"W4A16": ALL}, {"group_size": 32}, 7),
        ({"W4A16_ASYM": ALL}, {"group_size": 32, "ignore": ()}, 8),
        ({"W4A16": ALL, "W8A16": ["re:.*down_proj", "Embedding"]}, {"group_size": 32, "strategy": "group"}, 7),
        ({"W4A16": ALL}, {"group_size": 32, "compress": False}, 7),
        ({"W8A8": ALL}, {}, 7),
        ({"FP8": ALL}, {}, 0),
        ({"FP8_BLOCK": ALL}, {"block_structure": [32, 32]}, 0),
        ({"MXFP4A16": ALL}, {}, 0),
    ],
    ids=str,
)
def test_compressed_tensors(presets, settings, kept, tmp_path):
    assert_loads(tmp_path, by_compressed_tensors(tiny(), tmp_path, presets, **settings), kept)


def test_a_subclass_of_linear_keeps_its_codes(tmp_path):
    assert_loads(
        tmp_path,
        by_compressed_tensors(tiny("falcon", ffn_hidden_size=128), tmp_path, {"W4A16": ALL}, group_size=32),
        kept=4,
    )


def test_experts_of_integer_codes_are_dequantized_and_stay_on_disk(tmp_path, monkeypatch):
    """transformers saves a layer for each expert, and joins them as it loads."""
    from bitsandbytes import functional

    tiny("mixtral").save_pretrained(tmp_path / "float")
    floats = safetensors.torch.load_file(tmp_path / "float" / "model.safetensors")
    stored = dict(floats)
    for name in [name for name in floats if ".experts." in name or "o_proj" in name]:
        codes, scales, _ = functional.int8_vectorwise_quant(floats[name].half())
        stored |= {name: codes, name.replace(".weight", ".SCB"): scales}
        floats[name] = functional.int8_vectorwise_dequant(codes, scales)
    shutil.copy(tmp_path / "float" / "config.json", tmp_path)
    amend(tmp_path / "config.json", quantization_config={"load_in_8bit": True})
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    safetensors.torch.save_file(floats, tmp_path / "dequantized.safetensors")
    (tmp_path / "dequantized.safetensors").replace(tmp_path / "float" / "model.safetensors")
    monkeypatch.setattr(mapped, "LARGE_TENSOR", 200)
    with mapped.scratch_in(tmp_path):
        loaded = assert_loads(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float"), kept=1)
    experts = [weight for name, weight in loaded.module.named_parameters() if ".experts." in name]
    assert experts and all(isinstance(weight, mapped.Widened) for weight in experts)


def test_fp8_by_tensor(tmp_path):
    """transformers' own conversion makes the tensors, since its quantizer insists on a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, config = tiny(), transformers.FineGrainedFP8Config(weight_block_size=None)
    stored = model.state_dict()
    layers = {name: weight for name, weight in stored.items() if "_proj" in name}
    stored |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(layers)
    model.config.quantization_config = config
    model.config.save_pretrained(tmp_path)
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    assert_loads(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), kept=0)


@pytest.mark.parametrize(
    ("method", "name", "reason"),
    [("mxfp4", "experts.down_proj_blocks", "mxfp4 layout"), ("fp8", "down_proj.weight_scale", "AutoFP8's layout")],
)
def test_a_layout_with_no_writer_on_a_cpu_is_refused(method, name, reason, tmp_path):
    (model := tiny()).config.quantization_config = {"quant_method": method}
    model.config.save_pretrained(tmp_path)
    stored = model.state_dict() | {f"model.layers.0.mlp.{name}": torch.ones(1)}
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(KvportError, match=reason):
        load(tmp_path)


def tuned(reference, folder, **settings):
    wrapped = peft.get_peft_model(reference, peft.LoraConfig(r=2, **settings))
    for weight in (weight for weight in wrapped.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    wrapped.save_pretrained(folder / "adapter")
    amend(folder / "adapter" / "adapter_config.json", base_model_name_or_path=str(folder))
    return wrapped.eval().requires_grad_(False)


def test_qlora_matches_peft_on_the_layers_of_bitsandbytes(tmp_path):
    by_bitsandbytes(tiny(), tmp_path, **NF4)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for layer in base.modules():
        layer.support_avx512bf16_for_cpu = False  # That kernel rounds to bfloat16.
    assert_loads(tmp_path / "adapter", running := tuned(base, tmp_path), kept=0)
    with pytest.raises(KvportError, match="its adapter, with save_pretrained"):
        load(running)


def test_layers_that_an_adapter_leaves_alone_keep_their_codes(tmp_path):
    reference = tuned(by_compressed_tensors(tiny(), tmp_path, {"W4A16": ALL}, group_size=32), tmp_path, use_dora=True)
    assert_loads(tmp_path / "adapter", reference, kept=5)
    report = export(tmp_path / "adapter", tmp_path / "model.onnx")
    assert report.fused["attention"] == 1
    assert_alike(kvport.load(report.path).logits(IDS[0].tolist()), reference(IDS).logits[0])
    amend(tmp_path / "adapter" / "adapter_config.json", init_lora_weights="olora")
    with pytest.raises(KvportError, match="rewrites the weights of its base model"):
        load(tmp_path / "adapter")


def test_an_adapters_copy_of_a_square_conv1d_is_not_transposed(tmp_path):
    base = by_bitsandbytes(tiny("gpt2"), tmp_path, load_in_8bit=True)
    assert_loads(tmp_path / "adapter", tuned(base, tmp_path, modules_to_save=["attn.c_proj"]), kept=2)


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq", "compressed-tensors", "fp8", "mxfp4"])
def test_merged_float_weights_with_a_leftover_config(method, tmp_path):
    (model := tiny()).save_pretrained(tmp_path)
    amend(tmp_path / "config.json", quantization_config={"quant_method": method})
    assert not assert_loads(tmp_path, model, kept=0).notes[:-1]


def test_an_unknown_method_may_change_float_weights_too(tmp_path):
    (model := tiny()).save_pretrained(tmp_path)
    amend(tmp_path / "config.json", quantization_config={"quant_method": "bitnet"})
    with pytest.raises(KvportError, match="quant_method bitnet"):
        load(tmp_path)
    assert_loads(tmp_path, model, kept=0, overrides={"quantization_config": None})


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("awq", {"version": "gemv"}, "AWQ's gemv layout"),
        ("awq", {"quant_method": "gptq"}, "do not fit their quantization config"),
        ("gptq-act-order", {"checkpoint_format": "marlin"}, "GPTQ's marlin layout"),
        ("gptq-act-order", {"rotation": "hadamard"}, "GPTQ's rotation"),
        ("awq", {"spinquant_config": {"r4": True}}, "rotations that run"),
        ("fp8", {"weight_block_size": [128, 128]}, "do not cover"),
        ("fp8", {"quant_method": "bitsandbytes"}, "is quantized"),
    ],
)
def test_a_layout_that_is_not_read(name, changes, reason, tmp_path):
    config = Path(shutil.copytree(STORED / name, tmp_path / name), "config.json")
    amend(config, quantization_config=json.loads(config.read_text("utf-8"))["quantization_config"] | changes)
    with pytest.raises(KvportError, match=reason):
        load(config.parent)


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    by_bitsandbytes(tiny(), tmp_path, **NF4)
    monkeypatch.setattr("kvport_common.errors.find_spec", lambda name: None if name == "bitsandbytes" else name)
    with pytest.raises(KvportError, match=r"needs bitsandbytes.*\[quantized\]"):
        load(tmp_path)
