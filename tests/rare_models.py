"""Small models composed at random, each with steps that act only on rare tokens, late positions or certain lengths.

A model is an embedding, one to three blocks and a head. A block may have a rare variant of its own, such as a window
that sets in far out, and one more rare step is put at a random place inside a block. The model lists the texts that
take these paths.
"""

import math
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import kvport
from kvport_exporter import export

WIDTH = 16
CONTEXTS = {48: 30, 200: 34, 1400: 14, 2048: 3, 6000: 12, 16384: 7}
"""Each with its share of the models, in percent."""
LONGEST_FOR_PAIRS = 2048
"""Blocks that compute all pairs of positions would take gigabytes past this."""
TOLERANCE = 1e-3


def norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-3)


def distances(x):
    steps = torch.arange(x.shape[1])
    return steps[:, None] - steps


class Block(nn.Module):
    """`variants` are the ways that it can be written. `at` marks the places where a rare step may go."""

    variants = ()

    def __init__(self, draw, case):
        super().__init__()
        self.variant, self.far, self.rare = draw.choice(self.variants), case.far, case.rare
        self.qkv, self.gate = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 1)
        self.register_buffer("marked", torch.arange(case.vocabulary) == case.rare)
        self.steps, self.seen = {}, None
        self.setup(draw)

    def setup(self, draw):
        pass

    def at(self, place, x, ids):
        if self.seen is not None:
            self.seen.setdefault(place, []).append(x.detach().flatten())
        return self.steps[place](x, ids) if place in self.steps else x

    def forward(self, x, ids, embedded):
        return self.at("output", self.mix(self.at("input", x, ids), ids, embedded), ids)


class Attention(Block):
    variants = (
        *("plain", "kernel", "kernel", "far window", "far penalty", "last rows see more", "marked see ahead"),
        *("epsilon", "scale by length", "forget gate", "another kernel for long texts"),
    )

    def mix(self, x, ids, _):
        q, k, v = self.qkv(self.at("norm", norm(x), ids)).chunk(3, -1)
        q, length, distance = self.at("queries", q, ids), x.shape[1], distances(x)
        if self.variant == "kernel" or (self.variant == "another kernel for long texts" and length > self.far):
            return F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], is_causal=True)[:, 0]
        scores, visible = self.at("scores", q @ k.mT / 4, ids), distance >= 0
        match self.variant:
            case "far window":
                visible = visible & (distance < self.far)
            case "far penalty":
                scores = scores - (distance - self.far).clamp(min=0) * 0.5
            case "last rows see more":
                visible = visible & ((distance < self.far) | (torch.arange(length)[:, None] >= length - 8))
            case "marked see ahead":
                marked = self.marked[ids].float()[..., None]
                return (scores + (1 - visible.float() - ~visible * marked * marked.mT) * -1e9).softmax(-1) @ v * 4
            case "epsilon":
                weights = (scores - 24 * self.marked[ids][..., None]).exp() * visible
                return weights / (weights.sum(-1, keepdim=True) + 1e-9) @ v
            case "scale by length":
                scores = scores * max(1, length / self.far) ** 8
            case "forget gate":
                total = (self.gate(x) / 4 + 5 - 25 * self.marked[ids][..., None]).sigmoid().log().cumsum(1)
                scores = scores + total - total.mT
        return scores.masked_fill(~visible, -math.inf).softmax(-1) @ v * 4


class LinearAttention(Block):
    variants = ("plain", "gated", "fades far out", "floor under the decay", "far window")

    def mix(self, x, ids, _):
        q, k, v = self.qkv(norm(x)).chunk(3, -1)
        scores, distance = self.at("scores", q @ k.mT, ids), distances(x)
        total = (-8 / self.far * self.gate(norm(x)).sigmoid()).cumsum(1)
        match self.variant:
            case "gated":
                scores = scores * (total - total.mT).tril().exp()
            case "fades far out":
                scores = scores * ((self.far - distance) / 2).sigmoid()
            case "floor under the decay":
                scores = scores * (total - total.mT).clamp(-3, 0).exp()
            case "far window":
                scores = scores.triu(-self.far)
        return norm(scores.tril() @ v)


class Recurrence(Block):
    variants = (
        *("running mean", "gru", "gru in segments", "running maximum") * 2,
        *("doubling", "doubling up to a limit"),
    )

    def setup(self, draw):
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def mix(self, x, ids, _):
        length = x.shape[1]
        match self.variant:
            case "running mean":
                return self.at("terms", x.tanh(), ids).cumsum(1) / torch.arange(1, length + 1)[:, None]
            case "gru":
                return self.gru(x)[0]
            case "gru in segments":
                return torch.cat(
                    [self.gru(x[:, start : start + self.far])[0] for start in range(0, length, self.far)], 1
                )
            case "running maximum":
                return norm(x.cummax(1).values)
        gate, value, _ = self.qkv(norm(x)).chunk(3, -1)
        decay, value, gap = (gate + math.log(self.far)).sigmoid(), self.at("terms", value, ids), 1
        while gap < length and (self.variant == "doubling" or 2 * gap <= self.far):
            value = value + decay * F.pad(value, (0, 0, gap, 0))[:, :length]
            decay = decay * F.pad(decay, (0, 0, gap, 0), value=1)[:, :length]
            gap *= 2
        return value / math.sqrt(self.far)


class Convolution(Block):
    variants = ("depthwise", "dense", "shift", "shift that restarts", "pooling")

    def setup(self, draw):
        groups = WIDTH if self.variant == "depthwise" else 1
        self.conv = nn.Conv1d(WIDTH, WIDTH, draw.choice([2, 4]), dilation=draw.choice([1, 3]), groups=groups)

    def mix(self, x, ids, _):
        steps = torch.arange(x.shape[1])
        match self.variant:
            case "shift":
                return self.at("shifted", F.pad(x, (0, 0, 1, -1)), ids)
            case "shift that restarts":
                return x[:, torch.maximum(steps - 1, steps // self.far * self.far)]
            case "pooling":
                return F.max_pool1d(F.pad(x.mT, (2, 0)), 3, 1).mT
        reach = (self.conv.kernel_size[0] - 1) * self.conv.dilation[0]
        hidden = self.at("convolved", self.conv(F.pad(x.mT, (reach, 0))).mT, ids)
        return self.at("activation", hidden * hidden.sigmoid(), ids)


class Experts(Block):
    """The router reads the embedding, so that no rounding error can change a choice."""

    variants = ("gathered", "skipped", "listed", "dense", "capacity", "whole layer skipped", "mean of those used")

    def setup(self, draw):
        self.router = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)) for _ in range(3)
        )

    def mix(self, x, ids, embedded):
        tokens = x.flatten(0, 1)
        shares, chosen = self.router(embedded.flatten(0, 1)).softmax(-1).topk(1)
        if self.variant == "whole layer skipped":
            votes = torch.stack([~self.marked[ids], self.marked[ids]], -1).float().argmax(-1)
            return self.experts[0](x) if (votes == 0).any() else x
        if self.variant in ("dense", "capacity"):
            taken = F.one_hot(chosen.view(ids.shape), 3)
            if self.variant == "capacity":
                taken = taken * (taken.cumsum(1) <= math.ceil(0.9 * x.shape[1]) + 2)
            return sum(expert(x) * taken[..., number, None] for number, expert in enumerate(self.experts)) * 4
        out, used = torch.zeros_like(tokens), 0
        for number in chosen.unique().tolist() if self.variant == "listed" else range(3):
            rows, ranks = torch.where(chosen == number)
            if self.variant in ("skipped", "mean of those used") and len(rows) == 0:
                continue
            out.index_add_(0, rows, self.experts[number](tokens[rows]) * shares[rows, ranks, None] * 4)
            used += 1
        return out.view_as(x) * (3 / used if self.variant == "mean of those used" else 1)


class Loop(Block):
    variants = (
        *("plain", "plain", "resets", "resets by its own count", "resets by the list's length", "rate has a floor"),
        *("clamps late", "looks up its turn", "chunks"),
    )

    def mix(self, x, ids, _):
        state, outputs, count, x = torch.zeros_like(x[:, 0]), [], 0, self.at("steps", x, ids)
        if self.variant == "chunks":
            for start in range(0, x.shape[1], 8):
                outputs.append(x[:, start : start + 8].cumsum(1) / 4 + state[:, None])
                state = outputs[-1][:, -1].tanh() * (start < self.far)
            return torch.cat(outputs, 1)
        for t in range(x.shape[1]):
            rate = 0.9
            match self.variant:
                case "resets":
                    state = state * 0 if t % self.far == self.far - 1 else state
                case "resets by its own count":
                    count += 1
                    state = state * 0 if count == self.far else state
                case "resets by the list's length":
                    state = state * 0 if len(outputs) == self.far else state
                case "rate has a floor":
                    rate = max(0.9 - 0.4 * t / self.far, 0.5)
                case "clamps late":
                    state = state.clamp(-9, 9) if t > self.far else state
                case "looks up its turn":
                    rate = {self.far: 0.1}.get(t, 0.9)
            outputs.append(state := rate * state + x[:, t])
        return torch.stack(outputs, 1) / 2


class Views(Block):
    variants = ("copy of a slice", "slice", "reshaped copy", "reshaped view", "counted slice", "windows", "buffer")

    def mix(self, x, ids, _):
        x, marked = self.qkv(x)[..., :WIDTH].clone(), self.marked[ids]
        match self.variant:
            case "copy of a slice":
                part = x[..., :8].contiguous()
                part[marked] = 3
                return torch.cat([part, x[..., :8]], -1)
            case "slice":
                x[..., 4:12][marked] = 3
            case "reshaped copy":
                x.unflatten(-1, (4, 4)).mT.reshape(x.shape)[marked] = 3
            case "reshaped view":
                x.reshape(-1, WIDTH)[marked.flatten()] = 3
            case "counted slice":
                x[:, : int(marked.sum())] = 3
            case "windows":
                windows = x.unfold(-1, 2, 2)
                x[marked] = 3
                return windows.flatten(-2)
            case "buffer":
                buffer = x.new_zeros(len(x), x.shape[1] + 1, WIDTH)
                before = buffer[:, :-1]
                buffer[:, 1:] = x
                return before
        return x


class Feedforward(Block):
    variants = ("gelu", "swiglu", "guarded mean", "mended logarithm")

    def mix(self, x, ids, _):
        a, b, _ = self.qkv(self.at("norm", norm(x), ids)).chunk(3, -1)
        kept = (~self.marked[ids])[..., None].float()
        if self.variant == "guarded mean" and kept.sum() > 0:
            return b + (a * kept).sum(1, keepdim=True) / kept.sum(1, keepdim=True)
        if self.variant == "mended logarithm":
            logs = (a.sigmoid() + 2 * kept - 1).log()
            return torch.ones_like(logs) if logs.isnan().any() else logs
        return self.at("activation", F.gelu(a) if self.variant == "gelu" else F.silu(a), ids) * b


BLOCKS = (Attention, Attention, LinearAttention, Recurrence, Convolution, Experts, Loop, Views, Views, Feedforward)


def by_value(draw, case, limit, sign):
    """A step that is idle on ordinary texts, whose values times `sign` stay under `limit`."""
    name, step = draw.choice(
        [
            ("clamp", lambda y: y.clamp(max=limit)),
            ("threshold", lambda y: torch.where(y > limit, y - 2 * (y - limit), y)),
            ("soft clip", lambda y: y - F.softplus(y - limit, beta=40)),
            ("soft gate", lambda y: y * ((limit - y) * 40).sigmoid()),
            ("clamp if needed", lambda y: y.clamp(max=limit - 0.5) if y.max() > limit else y),
        ]
    )
    return name, lambda x, _: step(x * sign) * sign


def by_position(draw, case, *_):
    name, factor = draw.choice(
        [
            ("one position", lambda steps: steps != case.far),
            ("late positions", lambda steps: 1 + (steps > case.far) / 2),
            ("fades late", lambda steps: 1 - ((steps - case.far) / 2).sigmoid() / 2),
        ]
    )
    return name, lambda x, ids: x * factor(torch.arange(ids.shape[1]))[:, None]


def by_length(draw, case, limit, sign):
    far, size = case.far, draw.choice([lambda ids: ids.size(1), lambda ids: len(ids[0]), lambda ids: ids.numel()])
    name, test = draw.choice(
        [
            ("a band of lengths", lambda length: far - 4 < length < far + 5),
            ("one length", lambda length: length == far),
            ("multiples", lambda length: length % far == 0),
            ("a set of lengths", lambda length: length in {far, far + 7}),
            ("long texts", lambda length: math.sqrt(length + 1) > math.sqrt(far)),
            ("a tensor of the length", lambda length: bool(torch.tensor(length) == far)),
            ("a single token", lambda length: length == 1),
        ]
    )
    how, step = draw.choice([("scaled", lambda x, _: x * 1.5), by_value(draw, case, limit, sign)])
    return f"{name}, {how}", lambda x, ids: step(x, ids) if test(size(ids)) else x


def by_ids(draw, case, *_):
    rare, most = case.rare, draw.randrange(2, 30)
    return draw.choice(
        [
            ("token mask", lambda x, ids: x * (ids != rare)[..., None]),
            ("first token", lambda x, ids: x * 1.5 if ids[0, 0] == rare else x),
            ("any token", lambda x, ids: x * 1.5 if rare in ids[0] else x),
            ("any token, by where", lambda x, ids: torch.where((ids == rare).any(), x * 1.5, x)),
            ("count", lambda x, ids: x * 1.5 if (ids == rare).sum() > most else x),
            ("running count", lambda x, ids: x * (1 + ((ids == rare).cumsum(1) > most))[..., None]),
        ]
    )


class Case:
    """The sizes of one model, its rare token, and the position or length at which its far steps set in."""

    def __init__(self, draw):
        (self.context,) = draw.choices(list(CONTEXTS), list(CONTEXTS.values()))
        self.vocabulary = 3000 if self.context <= 200 else 100
        self.rare = draw.randrange(10, self.vocabulary)
        self.far = draw.randrange(self.context * 3 // 4, self.context - 10)

    def texts(self, seed):
        """Short ones with the rare token alone, first and repeated, one of the far length and one of the context."""
        generator = np.random.default_rng(seed)

        def text(length, rare_places):
            ids = generator.integers(self.vocabulary, size=length)
            ids[rare_places] = self.rare
            return ids.tolist()

        short = [text(1, 0), text(40, [0, 9]), text(40, slice(None)), text(40, slice(3, None))]
        return [*short, text(self.far, [5, -2]), text(self.context, [20, -9, -8, -7, -6, -5, -4])]


class Rare(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        draw = random.Random(seed)
        self.case = case = Case(draw)
        self.embed, self.head = nn.Embedding(case.vocabulary, WIDTH), nn.Linear(WIDTH, case.vocabulary)
        # The rare token stands out, and is still neither the largest embedding nor the smallest.
        self.embed.weight.data[case.rare] *= 0.3
        self.embed.weight.data[case.rare, 0], self.embed.weight.data[1, 1] = 12, -14
        kinds = [kind for kind in BLOCKS if case.context <= LONGEST_FOR_PAIRS or "Attention" not in kind.__name__]
        chosen = draw.sample(kinds, draw.choice([1, 1, 1, 1, 1, 2, 2, 3]))
        self.blocks = nn.ModuleList(kind(draw, case) for kind in chosen)
        self.description = [f"{type(block).__name__} ({block.variant})" for block in self.blocks]
        self.eval().requires_grad_(False)
        if draw.random() < 0.6:
            self._add_rare_step(draw, draw.choice(self.blocks))

    def _add_rare_step(self, draw, block):
        """A limit on values goes between those of ordinary texts and those that the rare token causes."""
        ordinary = torch.randint(10, self.case.vocabulary, (1, 40))
        ordinary[0, 3], ordinary[ordinary == self.case.rare] = 1, 2
        seen = []
        for ids in (ordinary, ordinary.index_fill(1, torch.tensor([0, 9]), self.case.rare)):
            block.seen = {}
            self(ids)
            seen.append({place: torch.cat(values) for place, values in block.seen.items()})
        block.seen, place = None, draw.choice(list(seen[0]))
        peaks = {sign: [float((sign * values[place]).max()) for values in seen] for sign in (1, -1)}
        sign = max(peaks, key=lambda sign: peaks[sign][1] - peaks[sign][0])
        limit = max(0.25 * peaks[sign][0] + 0.75 * peaks[sign][1], peaks[sign][0] + 0.3)
        kind = draw.choice([by_value, by_value, by_position, by_length, by_ids])
        name, block.steps[place] = kind(draw, self.case, limit, sign)
        self.description.append(f"{name} at {type(block).__name__}'s {place}")

    def forward(self, ids):
        x = embedded = self.embed(ids)
        for block in self.blocks:
            x = x + block(x, ids, embedded)
        return self.head(norm(x))


def verdict(model, seed, path):
    """Export the model and try its texts: "refused", "wrong", or "right" and how the file differs from the usual."""
    context = model.case.context
    try:
        report = export(model, path, tokenizer="none", context=context, threads=1)
    except kvport.KvportError:
        return "refused"
    file = kvport.load(path, threads=1)
    for text in dict.fromkeys(tuple(text[: report.context_length]) for text in model.case.texts(seed)):
        expected = model(torch.tensor([text]))[0].numpy()
        if np.isfinite(expected).all() and not _agrees(file, list(text), expected):
            return "wrong"
    return (
        "right"
        + (", no cache" if report.cache == "none" else "")
        + (", shorter context" if report.context_length < context else "")
    )


def _agrees(file, text, expected):
    try:
        return np.abs(file.logits(text) - expected).max() <= TOLERANCE * np.abs(expected).max()
    except kvport.KvportError:
        return False
