"""What trainers leave on disk gives the logits of the model that they trained."""

import json
import os
import pickle
import shutil
import sys

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers

from kvport.text.tokenizers import load_tokenizer
from kvport_common.errors import KvportError
from kvport_models import LoadOptions, describe, load, tokenizers
from tiny_transformers import tiny_model

IDS = torch.tensor([[3, 9, 4, 11, 5], [9, 2, 6, 5, 3]])
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tiny_model("llama").save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture
def tuned():
    model = tiny_model("llama").requires_grad_(False)
    model.model.norm.weight += 1
    return model


def assert_loads(source, model, **options):
    loaded = load(source, LoadOptions(**options))
    torch.testing.assert_close(loaded.module(IDS), model(IDS).logits)
    return " ".join(loaded.notes)


@pytest.mark.parametrize("prefix", ["model.", "net.module.", "_forward_module.model._orig_mod."])
def test_keys_behind_any_wrapper(prefix, nanogpt, save, assert_matches, base, tuned):
    nanogpt["model"] = {prefix + name: weight for name, weight in nanogpt["model"].items()}
    assert_matches(save(nanogpt))
    assert_loads(save({prefix + name: weight for name, weight in tuned.state_dict().items()}), tuned, base_model=base)


def test_a_distributed_checkpoint(base, tuned, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    contents = {"app": {"model": tuned.state_dict(), "optim": {"m": torch.ones(999, 999)}}, "trap": MakesFolder()}
    dcp.save(contents, checkpoint_id=tmp_path / "run" / "step-20", no_dist=True)
    metadata = tmp_path / "run" / "step-20" / ".metadata"
    record = pickle.loads(metadata.read_bytes())
    record.storage_meta = MakesFolder()
    metadata.write_bytes(pickle.dumps(record))
    assert_loads(tmp_path / "run", tuned, base_model=base)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(KvportError, match=r"one shard.*folder that holds all"):
        load(next(metadata.parent.glob("*.distcp")))


def test_a_distributed_tensor_is_joined_from_its_ranks(base, tuned, tmp_path):
    """Two ranks' files, made by saving each half under a name of its own, and joining their entries in the index."""
    weights, name = tuned.state_dict(), "lm_head.weight"
    top, bottom = weights[name].split(40)[0], weights[name][40:]
    dcp.save({**weights, name: top.clone(), "rest": bottom.clone()}, checkpoint_id=tmp_path, no_dist=True)
    record = pickle.loads((tmp_path / ".metadata").read_bytes())
    record.state_dict_metadata[name].size = weights[name].shape
    del record.state_dict_metadata["rest"]
    index = next(index for index in record.storage_data if index.fqn == "rest")
    record.storage_data[type(index)(name, [40, 0])] = place = record.storage_data.pop(index)
    place.relative_path = shutil.copy(tmp_path / place.relative_path, tmp_path / "__1_0.distcp").name
    (tmp_path / ".metadata").write_bytes(pickle.dumps(record))
    assert_loads(tmp_path, tuned, base_model=base)
    (tmp_path / "__1_0.distcp").unlink()
    with pytest.raises(KvportError, match=r"lacks __1_0.distcp"):
        load(tmp_path)


def test_deepspeed(base, tuned, save, tmp_path):
    save({"module": tuned.state_dict(), "global_steps": 40}, "global_step40/mp_rank_00_model_states.pt")
    save({}, "global_step40/zero_pp_rank_0_mp_rank_00_optim_states.pt")
    save({}, "global_step50/mp_rank_00_model_states.pt")
    (tmp_path / "latest").write_text("global_step40\n")
    assert_loads(tmp_path, tuned, base_model=base)


@pytest.mark.parametrize(
    ("names", "way_out"),
    [
        (["global_step4/zero_pp_rank_0_mp_rank_00_model_states.pt"], "zero_to_fp32.py"),
        (["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"], "Join the ranks"),
        (["consolidated.00.pth", "consolidated.01.pth"], "Join the ranks"),
        (["model_rank0.pt", "model_rank1.pt"], "several weights files"),
        (["pytorch_model-00001-of-00002.bin"], "index.json"),
    ],
)
def test_one_ranks_shard_says_how_to_join(names, way_out, save, tmp_path):
    for name in names:
        save({"w": torch.ones(2, 2)}, name)
    with pytest.raises(KvportError, match=way_out):
        load(tmp_path)


def test_a_list_and_a_series_of_steps(base, tuned, save, tmp_path):
    save([{"w": torch.ones(2, 2)}], "model_900.PT")
    save([tuned.state_dict(), {"state": {0: {"m": torch.ones(999, 999)}}, "param_groups": []}, 40], "model_1000.PT")
    assert "Read model_1000.PT, and not model_900.PT" in assert_loads(tmp_path, tuned, base_model=base)


def test_a_trainer_folder(base, tuned, save, tmp_path):
    shutil.copytree(base, tmp_path / "checkpoint-500")
    tuned.save_pretrained(tmp_path / "checkpoint-1000")
    for name in ("training_args.bin", "checkpoint-1000/optimizer.pt", "checkpoint-1000/rng_state.pth"):
        save({}, name)
    assert "Read checkpoint-1000/model.safetensors, and not checkpoint-500." in assert_loads(tmp_path, tuned)


def test_two_sets_of_weights_in_a_folder(base, tuned, tmp_path):
    tuned.save_pretrained(tmp_path, max_shard_size="50KB")
    os.utime(shutil.copy(base / "model.safetensors", tmp_path), (0, 0))
    notes = assert_loads(tmp_path, tiny_model("llama"))
    assert "Read model.safetensors, and not model.safetensors.index.json (newer)" in notes


@pytest.mark.parametrize(
    "both",
    [
        lambda plain, averaged: {"ema": averaged, "model": plain},
        lambda plain, averaged: {"student": plain, "ema": {f"module.{k}": v for k, v in averaged.items()}},
        lambda plain, averaged: {
            "state_dict": {f"model.{k}": v for k, v in plain.items()}
            | {f"ema.module.{k}": v for k, v in averaged.items()}
            | {"ema.n_averaged": torch.tensor(3)}
        },
    ],
)
def test_plain_and_averaged_weights(both, base, tuned, save):
    plain = tiny_model("llama")
    path = save(both(plain.state_dict(), tuned.state_dict()))
    assert "ema, which --weights KEY chooses" in assert_loads(path, plain, base_model=base)
    assert "ema. The file also holds" in assert_loads(path, tuned, base_model=base, weights="ema")
    with pytest.raises(KvportError, match=r"holds weights under .*ema"):
        load(path, LoadOptions(weights="best"))


def test_yaml_settings(nanogpt, save, assert_matches, tmp_path):
    lines = [f"  {name}: {json.dumps(value)}" for name, value in nanogpt["model_args"].items() if name != "dropout"]
    text = "\r\n".join(["betas: !!python/tuple [0.9, 0.95]", "model:", "  dropout: 1e-5", *lines])
    (tmp_path / "model.YAML").write_text(text, "utf-8-sig")
    assert_matches(save(nanogpt["model"]), config=tmp_path / "model.YAML", family="nanogpt")


@pytest.mark.parametrize(
    "table",
    [
        list,
        lambda s: {c: i for i, c in enumerate(s)},
        lambda s: dict(enumerate(s)),
        lambda s: {"itos": list(s), "n": 37},
    ],
)
def test_a_plain_vocabulary(table, cases, tmp_path):
    (tmp_path / "letters.JSON").write_text(json.dumps(table([chr(48 + i) for i in range(37)])))
    vocabulary = load(cases / "nanogpt-char", LoadOptions(tokenizer=tmp_path / "letters.JSON")).vocabulary
    assert load_tokenizer(vocabulary.spec).encode("10A") == [1, 0, 17]


def test_pieces_without_their_merges_are_refused(cases, tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "Ġthe": 1}))
    with pytest.raises(KvportError, match="pieces of words"):
        load(cases / "nanogpt-char", LoadOptions(tokenizer=tmp_path / "vocab.json"))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn])
def test_quantized_weights_are_never_cast(dtype, base, tuned, nanogpt, save):
    for weights, options in ((tuned.state_dict(), {"base_model": base}), (nanogpt["model"], {})):
        name = next(name for name in weights if "mlp" in name)
        weights |= {name: (weights[name] * 100).to(dtype), f"{name}_scale": torch.tensor(0.01)}
        with pytest.raises(KvportError, match=f"{dtype}.*quantized"):
            load(save(weights if options else nanogpt), LoadOptions(ignore_key=("*_scale",), **options))


def test_a_flipped_byte_counts_only_in_the_weights(nanogpt, save, assert_matches):
    nanogpt["optimizer"] = {"state": {0: torch.full((99,), 1.2345)}}
    for tensor in (nanogpt["optimizer"]["state"][0], nanogpt["model"]["transformer.ln_f.weight"]):
        data = bytearray((path := save(nanogpt)).read_bytes())
        data[data.index(tensor.numpy().tobytes())] ^= 1
        path.write_bytes(data)
        if len(tensor) == 99:
            assert_matches(path)
    with pytest.raises(KvportError, match=r"damaged: the bytes of transformer.ln_f.weight"):
        load(path)


@pytest.mark.parametrize(
    ("kind", "reason"), [("T5ForConditionalGeneration", "an encoder-decoder"), ("BertForMaskedLM", "an encoder ")]
)
def test_other_kinds_of_model_are_named(kind, reason, tmp_path):
    transformers.AutoConfig.for_model("t5" if "T5" in kind else "bert", architectures=[kind]).save_pretrained(tmp_path)
    safetensors.torch.save_file({"w": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    with pytest.raises(KvportError, match=f"is {reason}.*decoder-only"):
        load(tmp_path)


def test_only_transformers_models_need_the_library(base, cases, monkeypatch):
    for name in ("transformers", "peft"):
        monkeypatch.setitem(sys.modules, name, None)
    assert load(cases / "nanogpt-char").vocabulary.size == 37
    assert tokenizers.find([cases / "rtn-int8" / "base"]).spec["kind"] == "tokenizers"
    with pytest.raises(KvportError, match=r'needs transformers.*pip install ".\[export\]"'):
        load(base)


@pytest.mark.parametrize("wanted", [{}, {"revision": "v2", "subfolder": "last"}])
def test_a_place_in_a_hub_repository(wanted, base, tmp_path, monkeypatch):
    asked = set()

    def download(name, filename, revision, subfolder):
        asked.add((name, revision, subfolder))
        if not (base / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return base / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert describe("owner/name", LoadOptions(**wanted))["family"] == "transformers"
    assert asked == {("owner/name", wanted.get("revision"), wanted.get("subfolder"))}
