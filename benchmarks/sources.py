"""The models to measure: trained ones from the hub, and others built at their published sizes with random weights.

Random weights cost the same time and memory as trained ones, and say nothing of quality.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LSTM = "LSTM-650"
WITH_VISION = "-with-vision"
"""After a model's name: as it was published, inside a vision-language model, whose other half is tiny here."""

_LLAMA = {"model_type": "llama", "vocab_size": 49152, "num_key_value_heads": 8, "intermediate_size": 8192}
_FOUR_LAYERS = {"vocab_size": 49152, "hidden_size": 1024, "num_hidden_layers": 4}
_FOUR_LAYERS |= {"num_attention_heads": 16, "num_key_value_heads": 8}
_MAMBA = {"hidden_size": 768, "num_hidden_layers": 24}
SIZES: dict[str, dict[str, Any]] = {
    # Llama 3, but for the vocabulary.
    "1B": {**_LLAMA, "hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32},
    "8B": {
        **_LLAMA,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    "Mixture": {
        **_FOUR_LAYERS,
        "model_type": "mixtral",
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
    },
    "Dense": {**_FOUR_LAYERS, "model_type": "llama", "intermediate_size": 8 * 512},
    "Mamba-130M": {**_MAMBA, "model_type": "mamba", "vocab_size": 50280},
    "Mamba2-130M": {**_MAMBA, "model_type": "mamba2", "vocab_size": 50288, "num_heads": 24, "n_groups": 1},
    "LFM2-350M": {
        "model_type": "lfm2",
        "hidden_size": 1024,
        "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}
_SHARED = {"tie_word_embeddings": True, "max_position_embeddings": 8192, "initializer_range": 0.02}
_SHARED |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def downloaded(model: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"]))


def build(model: str, folder: Path) -> None:
    """A checkpoint with SmolLM2's tokenizer, without which the peers' converters stop."""
    import torch
    import transformers

    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    for name in _TOKENIZER_FILES:
        shutil.copyfile(downloaded(SMALL) / name, folder / name)
    if model == LSTM:
        from lstm import WordModel

        torch.save(WordModel().state_dict(), folder / "model.pt")
        return
    config = transformers.AutoConfig.for_model(**_SHARED, **SIZES[model.removesuffix(WITH_VISION)])
    if model.endswith(WITH_VISION):
        parts = {"text_config": config.to_dict(), "vision_config": {"depth": 1, "out_hidden_size": config.hidden_size}}
        whole = transformers.AutoConfig.for_model(config.model_type.removesuffix("_text"), **parts, **_SHARED)
        transformers.AutoModelForImageTextToText.from_config(whole, dtype=torch.bfloat16).save_pretrained(folder)
        return
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if config.model_type == "lfm2":  # The published config has these, and the peers read them.
        stated = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        stated |= {"block_ff_dim": config.intermediate_size, "rope_theta": 1e6}
        (folder / "config.json").write_text(json.dumps(stated), encoding="utf-8")


def resave(source: Path, folder: Path) -> None:
    """Without the mask buffers of old checkpoints, at which llama.cpp's converter stops."""
    import transformers

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(folder)


if __name__ == "__main__":
    _, name, target = sys.argv
    resave(downloaded(name), Path(target)) if "/" in name else build(name, Path(target))
