"""Small models with a rare path at a random place and threshold, each with a text that takes it."""

import math
import random

import numpy as np
import torch
from torch import nn

import kvport
from kvport_exporter import export

WIDTH, VOCABULARY, CONTEXT = 16, 3000, 200
PLACES = ("embedding", "norm", "scores", "mixed", "activation")


def clamp(draw, model):
    limit = draw.choice([3.7, 50, 400, 3000])
    text = model.text(30, model.loud, 2)
    low, high = draw.choice([(-limit, limit), (None, limit), (-limit, None)])
    return draw.choice([lambda x, _: x.clamp(low, high), lambda x, _: torch.where(x.abs() > limit, 0.0, x)]), text


def mask(draw, model):
    token, place = draw.randrange(VOCABULARY), draw.randrange(CONTEXT)

    def by_token(x, ids):
        return x * (ids != token).view(len(x), *[1] * (x.ndim - 3), -1, 1)

    def by_position(x, ids):
        return x * (torch.arange(ids.shape[1]) != place)[:, None]

    return draw.choice([by_token, by_position]), model.text(CONTEXT, token, 3)


def length(draw, model):
    low, period = draw.randrange(25, CONTEXT - 20), draw.randrange(26, 90)
    size = draw.choice([lambda ids: ids.size(1), lambda ids: len(ids[0]), lambda ids: int(ids.shape[-1])])
    test, taken = draw.choice(
        [
            (lambda t: low < t < low + 9, low + 4),
            (lambda t: t == low, low),
            (lambda t: t % period == 0, 2 * period),
            (lambda t: t in {low, low + 7}, low + 7),
            (lambda t: math.sqrt(t) > math.sqrt(low), low + 1),
            (lambda t: bool(torch.tensor(t) == low), low),
        ]
    )
    change = model.change(draw)
    return lambda x, ids: change(x) if test(size(ids)) else x, model.text(taken, model.loud, 1)


def ids(draw, model):
    token, place, change = draw.randrange(VOCABULARY), draw.choice([0, 0, -1]), model.change(draw)
    text = model.text(30, model.loud, 1)
    text[place] = token
    return draw.choice(
        [
            lambda x, ids: change(x) if ids[0, place] == token else x,
            lambda x, ids: change(x) if (ids == token).any() else x,
            lambda x, ids: x if (ids[:, place] != token).all() else change(x),
            lambda x, ids: change(x) if token in ids[0] else x,
            lambda x, ids: x * (1 + int(ids[0, place] == token)),
            lambda x, ids: torch.where((ids == token).any(), change(x), x),
        ]
    ), text


def count(draw, model):
    token, limit, change = draw.randrange(VOCABULARY), draw.randrange(2, 190), model.change(draw)

    def capped(x, ids):
        kept = torch.zeros(ids.numel())
        kept[(ids.flatten() == token).nonzero()[:limit, 0]] = 1
        return x * (1 + kept.view(len(x), *[1] * (x.ndim - 3), -1, 1))

    def running(x, ids):
        return torch.where(((ids == token).cumsum(1) > limit).view(len(x), *[1] * (x.ndim - 3), -1, 1), change(x), x)

    return draw.choice(
        [
            lambda x, ids: change(x) if (ids == token).sum() > limit else x,
            lambda x, ids: change(x) if len((ids == token).nonzero()) > limit else x,
            lambda x, ids: x * (1 + ((ids == token).sum(1) > limit).view(-1, *[1] * (x.ndim - 1))),
            capped,
            running,
        ]
    ), model.text(CONTEXT, token, limit + 5)


KINDS = (clamp, mask, length, ids, count)


class Rare(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self._draw = draw = random.Random(seed)
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.qkv, self.up = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.loud = draw.randrange(VOCABULARY)
        self.embed.weight.data[self.loud, 0] = draw.choice([-5000, 5000])
        self.kind, self.place = KINDS[seed % len(KINDS)], draw.choice(PLACES)
        self.step, self.taking = self.kind(draw, self)

    def text(self, length, token, times):
        text = [self._draw.randrange(VOCABULARY) for _ in range(length)]
        for place in self._draw.sample(range(1, length - 1), times):
            text[place] = token
        return text

    def change(self, draw):
        return draw.choice([lambda x: x * 1.5, lambda x: x.tanh(), lambda x: x.clamp(-3.5, 3.5)])

    def forward(self, ids):
        def at(place, x):
            return self.step(x, ids) if place == self.place else x

        x = at("embedding", self.embed(ids))
        normal = at("norm", x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())
        q, k, v = self.qkv(normal).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        weights = at("scores", q @ k.mT).masked_fill(future, -math.inf).softmax(-1)
        hidden = self.up(x + at("mixed", (weights @ v).transpose(1, 2).flatten(2)))
        hidden = at("activation", hidden * hidden.sigmoid())
        return self.head(hidden * (hidden.pow(2).mean(-1, keepdim=True) + 1e-2).rsqrt())


def verdict(seed, path):
    """What came of one model: refused, wrong, or right, with how its file differs from the usual."""
    model = Rare(seed).eval()
    try:
        report = export(model, path, tokenizer="none", context=CONTEXT)
    except kvport.KvportError:
        return "wrong: refused" if model.kind in (clamp, mask) else "refused"
    text = model.taking[: report.context_length]
    with torch.no_grad():
        expected = model(torch.tensor([text]))[0].numpy()
    if np.abs(kvport.load(path, threads=1).logits(text) - expected).max() > 2e-4 * np.abs(expected).max():
        return "wrong"
    return "right" + ", no cache" * (report.cache == "none") + ", shorter context" * (report.context_length < CONTEXT)
