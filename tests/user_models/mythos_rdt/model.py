"""A looped transformer behind MYTHOS-RDT's calling contract: a config with defaults, and a bare logits tensor."""

from dataclasses import dataclass

import torch
from shared.faith import FaithBlock
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass
class MythosRDTConfig:
    vocab_size: int = 256
    dim: int = 32
    n_heads: int = 4
    n_loops: int = 3
    max_seq_len: int = 48


class Layer(nn.Module):
    def __init__(self, config: MythosRDTConfig) -> None:
        super().__init__()
        self.heads = config.n_heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(config.dim, eps=1e-6), nn.RMSNorm(config.dim, eps=1e-6)
        self.qkv, self.out = nn.Linear(config.dim, 3 * config.dim), nn.Linear(config.dim, config.dim)
        self.up, self.down = nn.Linear(config.dim, 2 * config.dim), nn.Linear(2 * config.dim, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        rows, length, width = x.shape
        q, k, v = self.qkv(self.attention_norm(x)).view(rows, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(rows, length, width))
        return x + self.down(F.silu(self.up(self.mlp_norm(x))))


class MythosRDTModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.dim)
        self.positions = nn.Embedding(config.max_seq_len, config.dim)
        self.prelude, self.looped, self.coda = Layer(config), Layer(config), Layer(config)
        self.faith = FaithBlock(config.dim)
        self.head = nn.Linear(config.dim, config.vocab_size, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        encoded = self.prelude(self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device)))
        state = torch.zeros_like(encoded)
        for _ in range(self.config.n_loops):
            state = self.faith(self.looped(0.5 * state + encoded))
        return self.head(self.coda(state))
