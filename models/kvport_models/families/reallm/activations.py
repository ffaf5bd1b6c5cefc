"""The activation functions."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn


class SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "celu": nn.ELU,  # The same function when alpha is 1.
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
    "mish": nn.Mish,
    "prelu": nn.PReLU,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "rrelu": partial(nn.LeakyReLU, (1 / 8 + 1 / 3) / 2),  # In eval mode, the middle of its range of slopes.
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "squared_relu": SquaredReLU,
    "tanh": nn.Tanh,
}
