"""Small modules as graphs, for the tests of single passes."""

import torch
from torch import nn

from kvport_exporter.capture.tracer import Tracer
from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.graph import walk

WIDTH, VOCABULARY = 16, 20


class Around(nn.Module):
    """An embedding, and then any function of it, the ids and a few layers."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.embed, self.layer = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.qkv, self.gain = nn.Linear(WIDTH, 3 * WIDTH), nn.Parameter(torch.rand(WIDTH))
        self.eval().requires_grad_(False)

    def forward(self, ids):
        return self.function(self, self.embed(ids), ids)


class WithHead(Around):
    """The same as a whole model, which can be exported."""

    def __init__(self, function):
        super().__init__(function)
        self.head = nn.Linear(WIDTH, VOCABULARY).requires_grad_(False)

    def forward(self, ids):
        return self.head(super().forward(ids))


def traced(module, context=400, batched=True):
    return Tracer(module, context, batched).traces()[0]()


def some_ids(batch, length):
    return torch.randint(VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))


def assert_computes(graph, module, ids):
    torch.testing.assert_close(on_tokens(graph, ids).finish(), module(ids), rtol=1e-4, atol=1e-5)


def nodes_of(graph, operator):
    return [node for node in walk(graph) if isinstance(node, operator)]
