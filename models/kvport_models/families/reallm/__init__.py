"""Builds the model of ReaLLMASIC's fork of nanoGPT, at commit a5e75924."""

import re

from torch import Tensor

from kvport_common.errors import KvportError
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.families import nanogpt
from kvport_models.families.interface import Family, Reimplementation
from kvport_models.families.reallm.attention import Fire
from kvport_models.families.reallm.config import Config, read_config
from kvport_models.families.reallm.model import Transformer
from kvport_models.families.reallm.quantization import quantize_weights
from kvport_models.families.reallm.refusals import check_options
from kvport_models.options import LoadOptions
from kvport_models.results import Built
from kvport_models.weights.strict import assemble, tied

_DUMPED = re.compile(r"attn_act|mlp_act|(quantized_weight|weight_norm|zero_point|quantized_bias|bias_norm)$")
_NOT_FOR_INFERENCE = re.compile(rf"{_DUMPED.pattern}|\._step$|^softmax_layer_output\.")


def _expert_layers(checkpoint: Checkpoint, config: Config) -> set[int]:
    """Find the expert layers by their tensors, since weight sharing moves them from where `moe_layer_freq` says."""
    routers = {layer: f"transformer.h.{layer}.mlp.router.route_linear.weight" for layer in range(config.n_layer)}
    return {layer for layer, name in routers.items() if name in checkpoint.weights}


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    config = read_config(checkpoint, options)
    expert_layers = _expert_layers(checkpoint, config)
    check_options(config, bool(expert_layers), options.overrides)
    positions = nanogpt.learned_positions(checkpoint, config.block_size) if config.use_abs_pos_embeddings else 0
    weights = {name: tensor for name, tensor in checkpoint.weights.items() if not _NOT_FOR_INFERENCE.search(name)}
    module, notes = assemble(
        lambda: nanogpt.GPT(Transformer(config, positions, expert_layers), config.n_embd, config.vocab_size),
        tied(weights, *nanogpt.TIED),
        options,
    )
    if any(isinstance(layer, Fire) and layer.c < 0 for layer in module.modules()):
        raise KvportError("use_fire_embeddings has learned a negative c, which gives NaN. Use an earlier checkpoint.")
    return nanogpt.with_conventions(module, checkpoint, options, config.block_size, notes + quantize_weights(module))


def _quantized(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in checkpoint.weights.items() if _DUMPED.search(name)}


def _recognises(checkpoint: Checkpoint) -> bool:
    return any(name.startswith("transformer.h.0.attn.c_attn_q.") for name in checkpoint.weights)


FAMILY = Family(
    "reallm",
    _recognises,
    lambda *given: read_config(*given).model_dump(),
    _build,
    quantized=_quantized,
    reimplements=lambda _: Reimplementation("ReaLLMASIC's nanoGPT", "the tensors' names and the options of that fork"),
)
