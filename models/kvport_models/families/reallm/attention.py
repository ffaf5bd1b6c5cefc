"""Defines the fork's attention, with its RoPE, SOAP and FIRE positions."""

import math

import torch
from torch import Tensor, nn

from kvport_models.families.layers import join_heads, repeat_heads, rotary_angles, rotate_pairs, split_heads
from kvport_models.families.reallm.config import Config
from kvport_models.families.reallm.modules import make_linear
from kvport_models.families.reallm.quantization import round_activation, rounded
from kvport_models.families.reallm.softmax_variants import Weighting

_FIRE_WIDTH = 32
_FIRE_EPSILON = 1e-6


class Fire(nn.Module):
    """A bias for each head, learned as a function of the distance between query and key."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(1, _FIRE_WIDTH), nn.ReLU(), nn.Linear(_FIRE_WIDTH, heads))
        self.c = nn.Parameter(torch.empty(()))
        self.init_L = nn.Parameter(torch.empty(()))
        self.L_multiplier = nn.Parameter(torch.empty(()))

    def forward(self, length: int) -> Tensor:
        positions = torch.arange(length, dtype=torch.float32)
        distance = (positions[:, None] - positions[None, :]).abs() + _FIRE_EPSILON
        reach = torch.maximum(positions, (self.L_multiplier * self.init_L).abs())[:, None] + _FIRE_EPSILON
        relative = (distance * self.c + _FIRE_EPSILON).log() / ((self.c * reach).abs() + _FIRE_EPSILON).log()
        return self.mlp(relative.unsqueeze(-1)).permute(2, 0, 1)


class Attention(nn.Module):
    """Grouped-query attention, with an optional window, softmax variant and quantized activations."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width, grouped = config.n_embd, config.groups * config.head_width
        self.c_attn_q = make_linear("attn_q", width, width, config)
        self.c_attn_k = make_linear("attn_k", width, grouped, config)
        self.c_attn_v = make_linear("attn_v", width, grouped, config)
        self.c_proj = make_linear("attn_proj", width, width, config)
        self.softmax_layer_attn = Weighting(config)
        self.fire_pos_enc = Fire(config.n_head) if config.use_fire_embeddings else None

    def forward(self, x: Tensor) -> Tensor:
        config, length = self.config, x.shape[1]
        x = self._round(x, "input")
        q = self._round(self._rotate(split_heads(self.c_attn_q(x), config.n_head)), "qk_mult_q_input")
        k = self._round(self._rotate(split_heads(self.c_attn_k(x), config.groups)), "qk_mult_k_input")
        v = self._round(split_heads(self.c_attn_v(x), config.groups), "pv_mult_v_input")
        scores = q @ repeat_heads(k, config.n_head).transpose(-2, -1) / math.sqrt(config.head_width)
        if self.fire_pos_enc is not None:
            scores = scores + self.fire_pos_enc(length)
        weights = self._round_weights(self.softmax_layer_attn(scores, self._visible(length)))
        heads = self._round(weights @ repeat_heads(v, config.n_head), "pv_mult_output")
        return self._round(self.c_proj(join_heads(heads)), "output")

    def _visible(self, length: int) -> Tensor:
        """Return the causal mask. A window of w shows w + 1 keys."""
        causal = torch.ones(length, length, dtype=torch.bool).tril()
        window = self.config.window_size
        return causal if window is None or window >= self.config.block_size else causal.triu(-window)

    def _rotate(self, x: Tensor) -> Tensor:
        config, length = self.config, x.shape[2]
        if not config.use_rotary_embeddings:
            return x
        width = config.rope_length or config.head_width
        if config.rope_variant == "rope":
            return rotate_pairs(x, rotary_angles(length, width, 10000.0))
        # The original also rotates by one more angle on every call, which cancels between q and k.
        steps = torch.arange(length) % config.sym_rot_num_angles
        return rotate_pairs(x, (steps * (2 * math.pi / config.sym_rot_num_angles))[:, None].expand(-1, width // 2))

    def _round(self, x: Tensor, point: str) -> Tensor:
        return round_activation(x, self.config.activation_rounding(f"attn_act_{point}"))

    def _round_weights(self, weights: Tensor) -> Tensor:
        """Quantize the attention weights, by their known range if they have one, which keeps the layer causal."""
        rounding = self.config.activation_rounding("attn_act_pv_mult_p_input")
        largest = self.softmax_layer_attn.largest
        if rounding is None or largest is None:
            return round_activation(weights, rounding)
        return rounded(weights, rounding, torch.tensor(0.0), torch.tensor(largest))
