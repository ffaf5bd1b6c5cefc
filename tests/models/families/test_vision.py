"""The text model of a vision-language folder, against the whole model on text alone."""

import pytest
import torch
import transformers

import kvport
from kvport_exporter import export
from parity import assert_close

IDS = [5, 9, 14, 11, 5, 30, 8, 21]
SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 40, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 32}
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
KINDS = {
    "llava": (TEXT | {"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"}),
    "mistral3": (TEXT | {"model_type": "mistral"}, VISION | {"model_type": "pixtral"}),
    "qwen2_5_vl": (QWEN_TEXT, QWEN_VISION),
    "qwen3_vl": (QWEN_TEXT, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_text_model_exports(kind, tmp_path):
    text, vision = map(dict, KINDS[kind])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    report = export(tmp_path, tmp_path / "model.onnx")
    assert report.cache == "kv" and "images are left out" in " ".join(report.notes)
    assert report.parameters < model.num_parameters()
    assert_close(kvport.load(tmp_path / "model.onnx").logits(IDS), model(torch.tensor([IDS])).logits[0].numpy())
