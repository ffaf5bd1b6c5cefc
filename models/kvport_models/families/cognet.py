"""Builds the model of AFKmoney/CogNet-1B.

It is not causal: the router's mean key, its convolutions and the composer all read later positions.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvport_common.errors import KvportError, Remedy
from kvport_models import tokenizers
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.families.interface import Family, Reimplementation
from kvport_models.families.layers import RMSNorm, linear, rotary_angles
from kvport_models.options import LoadOptions
from kvport_models.results import Built, Vocabulary
from kvport_models.settings.stored import Layers, Settings, Size, parse, refuse_fork, require, sections, stored_settings
from kvport_models.weights.strict import assemble, tied

_TIERS = ("working_slots", "episodic_slots", "semantic_slots")
_PRESETS = {896: (128, 256, 512), 336: (48, 96, 192)}
"""How the trainer's two presets split their memory slots into the tiers."""
_CODE_POINTS = 256


class Config(Settings):
    """CogNet's sizes."""

    vocab_size: Size
    hidden_dim: Size
    num_blocks: Layers
    num_channels: Layers
    channel_dim: Size
    ff_dim: Size
    key_dim: Size
    working_slots: Size
    episodic_slots: Size
    semantic_slots: Size
    max_seq_len: Size = 4096

    @property
    def tiers(self) -> list[int]:
        """The number of slots in each tier of the memory."""
        return [self.working_slots, self.episodic_slots, self.semantic_slots]


def _glu(x: Tensor, gate_up: nn.Linear, down: nn.Linear) -> Tensor:
    gate, up = gate_up(x).chunk(2, dim=-1)
    return down(F.silu(gate) * up)


class Encoder(nn.Module):
    """The token embedding, with RoPE applied to it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.token_emb = nn.Embedding(config.vocab_size, config.hidden_dim)
        self.norm = RMSNorm(config.hidden_dim)

    def forward(self, ids: Tensor) -> Tensor:
        a, b = self.token_emb(ids).chunk(2, dim=-1)
        angles = rotary_angles(ids.shape[1], self.token_emb.embedding_dim, 10000.0)
        cos, sin = angles.cos(), angles.sin()
        return self.norm(torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1))


class Channel(nn.Module):
    """One of the router's branches: a depthwise convolution over positions, and a SwiGLU layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dw_conv = nn.Conv1d(width, width, 3, padding=1, groups=width)
        self.pw_conv = nn.Conv1d(width, width, 1)
        self.conv_norm = RMSNorm(width)
        self.ff_gate_up = linear(width, 8 * width)
        self.ff_down = linear(4 * width, width)
        self.ff_norm = RMSNorm(width)

    def forward(self, z: Tensor) -> Tensor:
        mixed = self.dw_conv(z.transpose(1, 2)).transpose(1, 2)
        z = z + self.conv_norm(F.linear(mixed, self.pw_conv.weight.squeeze(-1), self.pw_conv.bias))
        return z + self.ff_norm(_glu(z, self.ff_gate_up, self.ff_down))


class Router(nn.Module):
    """Divides each token among the channels, by its query and the mean key of the sequence."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, count = config.hidden_dim, config.num_channels
        self.coherence_router = nn.ModuleDict({"query": linear(width, count), "key": linear(width, count)})
        self.to_channels = linear(width, count * config.channel_dim)
        self.channels = nn.ModuleList(Channel(config.channel_dim) for _ in range(count))
        self.from_channels = linear(count * config.channel_dim, width)
        self.norm = RMSNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        mean_key = self.coherence_router["key"](x).mean(dim=1, keepdim=True)
        shares = (self.coherence_router["query"](x) * mean_key).softmax(dim=-1).split(1, dim=-1)
        inputs = self.to_channels(x).chunk(len(self.channels), dim=-1)
        outputs = [channel(share * z) for channel, share, z in zip(self.channels, shares, inputs, strict=True)]
        return x + self.norm(self.from_channels(torch.cat(outputs, dim=-1)))


class Memory(nn.Module):
    """Attends to learned slots in three tiers, and mixes the tiers by a gate."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.tiers = config.hidden_dim, config.tiers
        self.memory_keys = nn.Parameter(torch.empty(sum(self.tiers), config.key_dim))
        self.memory_vals = nn.Parameter(torch.empty(sum(self.tiers), width))
        self.q_proj = linear(width, config.key_dim)
        self.tier_gate = linear(3 * width, 3)
        self.v_proj = linear(width, width)
        self.out_proj = linear(width, width)
        self.norm = RMSNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        scores = F.linear(self.q_proj(x), self.memory_keys) / math.sqrt(self.q_proj.out_features)
        tiers = zip(scores.split(self.tiers, dim=-1), self.memory_vals.split(self.tiers), strict=True)
        reads = [tier.softmax(dim=-1) @ values for tier, values in tiers]
        gates = self.tier_gate(torch.cat(reads, dim=-1)).softmax(dim=-1).split(1, dim=-1)
        recalled = gates[0] * reads[0] + gates[1] * reads[1] + gates[2] * reads[2]
        return x + self.norm(self.out_proj(self.v_proj(x) + recalled))


class FeedForward(nn.Module):
    """A residual SwiGLU layer."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.w_gate_up = linear(config.hidden_dim, 2 * config.ff_dim)
        self.w_down = linear(config.ff_dim, config.hidden_dim)
        self.norm = RMSNorm(config.hidden_dim)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.norm(_glu(x, self.w_gate_up, self.w_down))


class AdaptiveFeedForward(nn.Module):
    """Two feed-forward layers in a row, mixed by a learned halting probability."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ff1 = FeedForward(config)
        self.ff2 = FeedForward(config)
        self.halt_prob = linear(config.hidden_dim, 1)
        self.norm = RMSNorm(config.hidden_dim)

    def forward(self, x: Tensor) -> Tensor:
        first = self.ff1(x)
        halt = self.halt_prob(first).sigmoid().clamp(0.1, 0.9)
        return self.norm(halt * first + (1 - halt) * self.ff2(first))


class Composer(nn.Module):
    """Multiplies each token's role and filler, and adds the next position's product."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.role_proj = linear(config.hidden_dim, config.key_dim)
        self.filler_proj = linear(config.hidden_dim, config.key_dim)
        self.unbind_proj = linear(config.key_dim, config.hidden_dim)
        self.norm = RMSNorm(config.hidden_dim)

    def forward(self, x: Tensor) -> Tensor:
        bound = self.role_proj(x) * self.filler_proj(x)
        following = F.pad(bound, (0, 0, 0, 1))[:, 1:]
        return x + self.norm(self.unbind_proj(bound + following))


class Block(nn.Module):
    """The router, the memory, the feed-forward layers and the composer."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.router = Router(config)
        self.memory = Memory(config)
        self.adaptive_ffn = AdaptiveFeedForward(config)
        self.composer = Composer(config)
        self.norm = RMSNorm(config.hidden_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.composer(self.adaptive_ffn(self.memory(self.router(x)))))


class CogNet(nn.Module):
    """The whole model, from ids to logits."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.encoder = Encoder(config)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.num_blocks)))
        self.final_norm = RMSNorm(config.hidden_dim)
        self.output_proj = linear(config.hidden_dim, config.vocab_size)

    def forward(self, ids: Tensor) -> Tensor:
        return self.output_proj(self.final_norm(self.blocks(self.encoder(ids))))


def _sizes(checkpoint: Checkpoint) -> dict[str, int]:
    """Read the sizes from the tensors, since the trainer stores the 1B preset's whatever it trained."""
    table = "output_proj.weight" if "output_proj.weight" in checkpoint.weights else "encoder.token_emb.weight"
    vocab_size, width = checkpoint.shape(table)
    return {
        "vocab_size": vocab_size,
        "hidden_dim": width,
        "num_blocks": checkpoint.count("blocks."),
        "num_channels": checkpoint.shape("blocks.0.router.coherence_router.query.weight")[0],
        "channel_dim": checkpoint.shape("blocks.0.router.channels.0.ff_down.weight")[0],
        "ff_dim": checkpoint.shape("blocks.0.adaptive_ffn.ff1.w_down.weight")[1],
        "key_dim": checkpoint.shape("blocks.0.memory.memory_keys")[1],
    }


def _config(checkpoint: Checkpoint, options: LoadOptions) -> tuple[Config, list[str]]:
    overrides = refuse_fork("CogNet", Config.model_fields, sections(checkpoint, options), options)
    stored: dict[str, Any] = {**stored_settings(checkpoint, options), **_sizes(checkpoint)}
    slots, evidence = checkpoint.shape("blocks.0.memory.memory_keys")[0], []
    stated = [overrides.get(name, stored.get(name)) for name in _TIERS]
    if sum(count for count in stated if isinstance(count, int)) != slots or None in stated:
        if slots not in _PRESETS:
            raise KvportError(
                f"The checkpoint does not say how its {slots} memory slots are split, and no preset of CogNet has "
                f"that many. Give {', '.join(_TIERS)} with --set.",
                Remedy(overrides=dict.fromkeys(_TIERS, "N")),
            )
        stored |= zip(_TIERS, _PRESETS[slots], strict=True)
        evidence = [f"The memory's tiers are {_PRESETS[slots]}, as in the trainer's only preset of {slots} slots."]
    config = parse(Config, stored, overrides)
    require(
        sum(config.tiers) == slots, f"{', '.join(_TIERS)} must add up to {slots}; give each of them with --set", *_TIERS
    )
    require(config.hidden_dim % 2 == 0, "hidden_dim must be even")
    return config, evidence


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    config, evidence = _config(checkpoint, options)
    weights = tied(checkpoint.weights, "encoder.token_emb.weight", "output_proj.weight")
    module, notes = assemble(lambda: CogNet(config), weights, options)
    folders = checkpoint.folders

    def find_tokenizer() -> Vocabulary | None:
        fallback = tokenizers.code_points(_CODE_POINTS) if config.vocab_size == _CODE_POINTS else None
        return tokenizers.find(folders) or fallback

    return Built(
        module,
        config.max_seq_len,
        find_tokenizer,
        needs_tokenizer=True,
        start_ids=lambda vocabulary: [0],
        eos_ids=lambda vocabulary: [],
        defaults={"temperature": 0.8, "top_k": 40},
        notes=notes,
        evidence=evidence,
        context_origin=Built.context_origin if "max_seq_len" in config.model_fields_set else "CogNet's default",
    )


def _recognises(checkpoint: Checkpoint) -> bool:
    return any(name.startswith("blocks.0.router.coherence_router.") for name in checkpoint.weights)


FAMILY = Family(
    "cognet",
    _recognises,
    lambda *given: _config(*given)[0].model_dump(),
    _build,
    reimplements=lambda _: Reimplementation("CogNet", "tensor names that only it has"),
)
