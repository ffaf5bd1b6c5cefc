"""Called by keyword, returns a mapping, loops over positions, and caches a kernel that the caller must clear."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .config import ModelConfig


class StateSpace(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_dim)
        self.log_decay = nn.Parameter(torch.randn(config.state_dim))
        self.write = nn.Linear(config.hidden_dim, config.state_dim, bias=False)
        self.read = nn.Linear(config.state_dim, config.hidden_dim)
        self.kernel: Tensor | None = None

    def clear_kernel_cache(self) -> None:
        self.kernel = None

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        if self.kernel is None:
            self.kernel = torch.exp(-F.softplus(self.log_decay)).expand(len(x), -1)
        inputs = self.write(self.norm(x)) * mask.unsqueeze(-1)
        state, states = torch.zeros_like(self.kernel), []
        for position in range(x.shape[1]):
            state = self.kernel * state + inputs[:, position]
            states.append(state)
        return x + F.gelu(self.read(torch.stack(states, dim=1)))


class StateSpaceModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_dim)
        self.layers = nn.ModuleList(StateSpace(config) for _ in range(config.num_layers))
        self.head = nn.Linear(config.hidden_dim, config.vocab_size)

    def forward(self, *, input_ids: Tensor, attention_mask: Tensor, labels: Tensor | None) -> dict[str, Tensor | None]:
        x = self.embedding(input_ids)
        for layer in self.layers:
            x = layer(x, attention_mask)
        logits = self.head(x)
        return {"loss": None if labels is None else F.cross_entropy(logits.mT, labels), "logits": logits}


def get_model(model_config: ModelConfig, device: torch.device) -> nn.Module:
    return StateSpaceModel(model_config).to(device)
