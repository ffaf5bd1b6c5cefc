"""A layer that older checkpoints lack."""

import torch
from torch import Tensor, nn


class FaithBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width)
        self.strength = nn.Parameter(torch.full((1,), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.strength * self.project(x).tanh()
