"""Defines the blocks, and the transformer that they make."""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from kvport_models.families.reallm.attention import Attention
from kvport_models.families.reallm.config import Config, Rounding
from kvport_models.families.reallm.modules import ACTIVATIONS, make_linear, make_norm
from kvport_models.families.reallm.quantization import WeightQuantizer, round_activation, round_embedding


class MLP(nn.Module):
    """A plain or SwiGLU feed-forward layer. In an expert, `routed` marks the tokens that chose it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width, inner = config.n_embd, 4 * config.n_embd
        self.activation_variant = ACTIVATIONS[config.activation_variant]()
        if config.mlp_variant == "swiglu":
            self.c_fc_in1 = make_linear("mlp_up", width, inner, config)
            self.c_fc_in2 = make_linear("mlp_up", width, inner, config)
            self.c_fc_out = make_linear("mlp_down", inner, width, config)
        else:
            self.c_fc = make_linear("mlp_up", width, inner, config)
            self.c_proj = make_linear("mlp_down", inner, width, config)

    def forward(self, x: Tensor, routed: Tensor | None = None) -> Tensor:
        def rounded(value: Tensor, point: str) -> Tensor:
            return round_activation(value, self.config.activation_rounding(f"mlp_act_{point}"), routed)

        def activated(value: Tensor) -> Tensor:
            return rounded(self.activation_variant(rounded(value, "activation_input")), "activation_output")

        x = rounded(x, "input")
        if self.config.mlp_variant == "swiglu":
            y = self.c_fc_out(activated(self.c_fc_in1(x, routed)) * self.c_fc_in2(x, routed), routed)
        else:
            y = self.c_proj(activated(self.c_fc(x, routed)), routed)
        return rounded(y, "output")


class Experts(nn.Module):
    """A mixture of experts. Each runs on every token, and its output is dropped for those that did not choose it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.top_k = config.moe_top_k
        self.router = nn.ModuleDict({"route_linear": nn.Linear(config.n_embd, config.n_experts)})
        self.experts = nn.ModuleList(MLP(config) for _ in range(config.n_experts))

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router["route_linear"](x)
        best, chosen = scores.topk(self.top_k, dim=-1)
        kept = torch.full_like(scores, -math.inf).scatter(-1, chosen, best)
        routes = zip(self.experts, (kept > -math.inf).split(1, -1), kept.softmax(-1).split(1, -1), strict=True)
        first, *others = [torch.where(routed, weight * expert(x, routed), 0.0) for expert, routed, weight in routes]
        return sum(others, first)


class Block(nn.Module):
    """A transformer block: pre-norm or post-norm, with attention and MLP in sequence or in parallel."""

    def __init__(self, config: Config, has_experts: bool) -> None:
        super().__init__()
        self.post_norm = config.use_post_ln
        self.ln_1 = make_norm(config.norm_variant_attn, config)
        self.ln_2 = None if config.use_parallel_mlp else make_norm(config.norm_variant_attn, config)
        self.attn = Attention(config)
        self.mlp = Experts(config) if has_experts else MLP(config)

    def forward(self, x: Tensor) -> Tensor:
        if self.ln_2 is None:
            inner = x if self.post_norm else self.ln_1(x)
            x = x + self.attn(inner) + self.mlp(inner)
            return self.ln_1(x) if self.post_norm else x
        if self.post_norm:
            x = self.ln_1(x + self.attn(x))
            return self.ln_2(x + self.mlp(x))
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class QuantizedEmbedding(nn.Embedding):
    """An embedding whose lookup may be quantized. The tied head keeps the float weights."""

    def __init__(self, rows: int, width: int, rounding: Rounding | None) -> None:
        super().__init__(rows, width)
        self.weight_quantizer = None if rounding is None else WeightQuantizer(round_embedding, rounding)


class Transformer(nn.Module):
    """The embeddings, the blocks and the final norm."""

    def __init__(self, config: Config, positions: int, expert_layers: Collection[int]) -> None:
        super().__init__()
        self.wte = QuantizedEmbedding(config.vocab_size, config.n_embd, config.embedding_rounding("wte"))
        self.wpe = QuantizedEmbedding(positions, config.n_embd, config.embedding_rounding("wpe")) if positions else None
        self.h = nn.Sequential(*(Block(config, layer in expert_layers) for layer in range(config.n_layer)))
        self.ln_f = make_norm(config.norm_variant_output, config)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.wte(ids)
        if self.wpe is not None:
            x = x + self.wpe(torch.arange(ids.shape[1]))
        return self.ln_f(self.h(x))
