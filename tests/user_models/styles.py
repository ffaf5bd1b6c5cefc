"""Language models in the many ways that people write them. Each takes `vocab_size`, `width` and `block_size`."""

import math

import torch
from torch import nn
from torch.nn import functional as F


class Stack(nn.Module):
    """Two pre-norm blocks around whatever `mixer` a subclass gives."""

    learned_positions = True

    def __init__(self, vocab_size=50, width=48, block_size=40):
        super().__init__()
        self.width, self.block_size = width, block_size
        self.embed = nn.Embedding(vocab_size, width)
        if self.learned_positions:
            self.position = nn.Embedding(block_size, width)
        self.mixers = nn.ModuleList(self.mixer() for _ in range(2))
        self.mlps = nn.ModuleList(self.mlp() for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(5))
        self.head = nn.Linear(width, vocab_size)

    def mixer(self):
        return nn.Linear(self.width, 3 * self.width)

    def mlp(self):
        return nn.Sequential(nn.Linear(self.width, 64), nn.GELU(), nn.Linear(64, self.width))

    def mix(self, layer, x):
        q, k, v = (part.transpose(1, 2) for part in self.heads(layer, x))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    def heads(self, layer, x, count=4):
        """Queries, keys and values as [batch, length, heads, size]."""
        return layer(x).view(*x.shape[:2], 3, count, -1).unbind(2)

    def hidden(self, ids):
        x = self.embed(ids)
        if self.learned_positions:
            x = x + self.position(torch.arange(ids.shape[1], device=ids.device))
        for index, (mixer, mlp) in enumerate(zip(self.mixers, self.mlps, strict=True)):
            x = x + self.mix(mixer, self.norms[2 * index](x))
            x = x + mlp(self.norms[2 * index + 1](x))
        return self.norms[4](x)

    def forward(self, ids):
        return self.head(self.hidden(ids))


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


class OneHead(nn.Module):
    def __init__(self, width, size, block_size):
        super().__init__()
        self.key, self.query, self.value = (nn.Linear(width, size, bias=False) for _ in range(3))
        self.register_buffer("tril", torch.tril(torch.ones(block_size, block_size)))

    def forward(self, x):
        _, length, width = x.shape
        scores = self.query(x) @ self.key(x).transpose(-2, -1) * width**-0.5
        scores = scores.masked_fill(self.tril[:length, :length] == 0, float("-inf"))
        return F.softmax(scores, dim=-1) @ self.value(x)


class ModulePerHead(Stack):
    def mixer(self):
        return nn.ModuleList(OneHead(self.width, self.width // 4, self.block_size) for _ in range(4))

    def mix(self, layer, x):
        return torch.cat([head(x) for head in layer], dim=-1)


class EinsumSharedKeys(Stack):
    """One key and value head for all queries, and a softmax written out by hand."""

    def mix(self, layer, x):
        q, k, v = self.heads(layer, x)
        scores = torch.einsum("bihd,bjd->bhij", q, k[:, :, 0]) / 3
        scores.masked_fill_(future(x.shape[1]), -torch.finfo(scores.dtype).max)
        weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
        return torch.einsum("bhij,bjd->bihd", weights / weights.sum(-1, keepdim=True), v[:, :, 0]).flatten(2)


class KeysFirst(Stack):
    def mix(self, layer, x):
        q, k, v = (part.transpose(1, 2) for part in self.heads(layer, x))
        scores = (k @ q.transpose(-1, -2) / 4).masked_fill(future(x.shape[1]).T, -1e9)
        return (v.transpose(-1, -2) @ scores.softmax(-2)).permute(0, 3, 1, 2).flatten(2)


class AlibiBaddbmm(Stack):
    learned_positions = False

    def mix(self, layer, x):
        rows, length, _ = x.shape
        q, k, v = (part.transpose(1, 2).reshape(rows * 4, length, -1) for part in self.heads(layer, x))
        steps = torch.arange(length)
        bias = torch.tensor([0.5, 0.25, 0.125, 0.0625])[:, None, None] * (steps[None] - steps[:, None])
        bias = bias.masked_fill(future(length), float("-inf")).repeat(rows, 1, 1)
        weights = torch.baddbmm(bias, q, k.transpose(1, 2), alpha=0.3).softmax(-1)
        return torch.bmm(weights, v).view(rows, 4, length, -1).permute(0, 2, 1, 3).reshape(x.shape)


class HeadsBeforeRows(Stack):
    def mix(self, layer, x):
        q, k, v = (torch.cat(part.chunk(4, dim=2), dim=0) for part in layer(x).chunk(3, dim=2))
        weights = (q.bmm(k.transpose(1, 2)) / 4).masked_fill(future(x.shape[1]), -1e9).softmax(-1)
        return torch.cat(weights.bmm(v).chunk(4, dim=0), dim=2)


class MultiheadSequenceFirst(Stack):
    def mixer(self):
        return nn.MultiheadAttention(self.width, 4)

    def mix(self, layer, x):
        x = x.transpose(0, 1)
        return layer(x, x, x, attn_mask=future(len(x)))[0].transpose(0, 1)


class Encoder(nn.Module):
    """Sequence first throughout, with sinusoids, and a mask that it keeps between calls."""

    def __init__(self, vocab_size=50, width=48, block_size=40):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        angles = torch.arange(block_size)[:, None] / 100 ** (torch.arange(0, width, 2) / width)
        self.register_buffer("waves", torch.stack([angles.sin(), angles.cos()], -1).view(block_size, 1, width))
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 64), 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, vocab_size)
        self.mask = None

    def forward(self, ids):
        x = self.embed(ids.t()) * math.sqrt(self.embed.embedding_dim) / 4
        if self.mask is None or len(self.mask) != len(x):
            self.mask = nn.Transformer.generate_square_subsequent_mask(len(x))
        return F.log_softmax(self.head(self.layers(x + self.waves[: len(x)], self.mask)), dim=-1).transpose(0, 1)


class BatchFirstEncoder(Stack):
    def mixer(self):
        return nn.TransformerEncoderLayer(self.width, 4, 64, activation="gelu", batch_first=True, norm_first=True)

    def mix(self, layer, x):
        return layer(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]), is_causal=True)


class ComplexRotary(Stack):
    """Grouped heads, and buffers of its own for keys and values, which it only ever fills from the start."""

    learned_positions = False

    def __init__(self, vocab_size=50, width=48, block_size=40):
        super().__init__(vocab_size, width, block_size)
        size = width // 4
        angles = torch.outer(torch.arange(block_size), 100 ** -(torch.arange(0, size, 2) / size))
        self.turns = torch.polar(torch.ones_like(angles), angles)
        self.keys = torch.zeros(8, block_size, 2, size)

    def rotate(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1]].view(1, x.shape[1], 1, -1)).flatten(3).type_as(x)

    def mix(self, layer, x):
        rows, length, _ = x.shape
        q, k, v = self.heads(layer, x)
        self.keys[:rows, :length] = self.rotate(k[:, :, :2])
        k, v = (part.repeat(1, 1, 2, 1).transpose(1, 2) for part in (self.keys[:rows, :length], v[:, :, :2]))
        return (
            F.scaled_dot_product_attention(self.rotate(q).transpose(1, 2), k, v, is_causal=True)
            .transpose(1, 2)
            .flatten(2)
        )


class CappedWindowOddHeads(Stack):
    """Heads of 3 channels, two of them rotated in place."""

    learned_positions = False

    def rotate(self, x):
        angles = torch.arange(x.shape[2]) * 0.3
        turned = x.clone()
        turned[..., 0] = x[..., 0] * angles.cos() - x[..., 2] * angles.sin()
        turned[..., 2] = x[..., 0] * angles.sin() + x[..., 2] * angles.cos()
        return turned

    def mix(self, layer, x):
        q, k, v = (part.transpose(1, 2) for part in self.heads(layer, x, 16))
        scores = 2 * torch.tanh(self.rotate(q) @ self.rotate(k).mT / 2)
        band = torch.ones(x.shape[1], x.shape[1]).tril().triu(-5)
        return ((scores + band.log()).softmax(-1) @ v).transpose(1, 2).flatten(2)


class WindowOnlyWhenLong(Stack):
    def mix(self, layer, x):
        length = x.shape[1]
        if length <= 30:
            return super().mix(layer, x)
        q, k, v = (part.transpose(1, 2) for part in self.heads(layer, x))
        band = torch.ones(length, length, dtype=torch.bool).tril().triu(-29)
        return F.scaled_dot_product_attention(q, k, v, band).transpose(1, 2).flatten(2)


class MasksPadding(Stack):
    """Keys are hidden by their token id."""

    def hidden(self, ids):
        assert int(ids.max()) < self.embed.num_embeddings
        self.visible = ((ids % 5 != 0)[:, None, None, :] & ~future(ids.shape[1])) | torch.eye(ids.shape[1]).bool()
        return super().hidden(ids)

    def mix(self, layer, x):
        q, k, v = (part.transpose(1, 2) for part in self.heads(layer, x))
        return F.scaled_dot_product_attention(q, k, v, self.visible).transpose(1, 2).flatten(2)


class KeyPaddingMask(Stack):
    """Gives NaN for a text that starts with its padding token."""

    def mixer(self):
        return nn.MultiheadAttention(self.width, 4, batch_first=True)

    def hidden(self, ids):
        self.padding = ids == 0
        return super().hidden(ids)

    def mix(self, layer, x):
        return layer(x, x, x, attn_mask=future(x.shape[1]), key_padding_mask=self.padding)[0]


class RelativeBias(Stack):
    learned_positions = False

    def mixer(self):
        return nn.ModuleList([super().mixer(), nn.Embedding(9, 4)])

    def mix(self, layer, x):
        q, k, v = (part.transpose(1, 2) for part in self.heads(layer[0], x))
        steps = torch.arange(x.shape[1])
        bias = layer[1]((steps[:, None] - steps).clamp(0, 8)).permute(2, 0, 1)
        return (
            F.scaled_dot_product_attention(q, k, v, bias.masked_fill(future(len(steps)), -math.inf))
            .transpose(1, 2)
            .flatten(2)
        )


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 32)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 32), nn.SiLU(), nn.Linear(32, width)) for _ in range(32)
        )

    def forward(self, x):
        if torch.isnan(x).any():
            raise ValueError("NaN")
        weights, chosen = self.router(x).topk(2)
        weights, out = weights.softmax(-1), torch.zeros_like(x)
        for index in chosen.unique().tolist():
            expert, mask = self.experts[index], (chosen == index).any(-1)
            if mask.sum() > 0:
                out[mask] += expert(x[mask]) * weights[chosen == index].unsqueeze(-1)
        return out


class MixtureOfExperts(Stack):
    def mlp(self):
        return Experts(self.width)


class SortedExperts(nn.Module):
    """Sorts the tokens by expert, and counts them in Python."""

    def __init__(self, width, sliced):
        super().__init__()
        self.sliced = sliced
        self.router = nn.Linear(width, 5)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(5))

    def forward(self, x):
        tokens = x.view(-1, x.shape[-1])
        weights, chosen = (part.flatten() for part in self.router(tokens).softmax(-1).topk(2))
        order, counts, out = chosen.argsort(), chosen.bincount(), torch.zeros_like(tokens)
        if not self.sliced:
            runs = tokens[order // 2].split(counts.tolist())
            results = torch.cat([expert(run) for expert, run in zip(self.experts, runs, strict=False)])
            return out.index_add(0, order // 2, results * weights[order, None]).view_as(x)
        start = 0
        for expert, end in zip(self.experts, counts.cpu().numpy().cumsum(), strict=False):
            if end > start:
                own = order[start:end]
                out.index_add_(0, own // 2, expert(tokens[own // 2]) * weights[own, None])
            start = end
        return out.view_as(x)


class ExpertsBySlices(Stack):
    def mlp(self):
        return SortedExperts(self.width, sliced=True)


class ExpertsBySplit(Stack):
    def mlp(self):
        return SortedExperts(self.width, sliced=False)


class LastPositionOnly(Stack):
    def forward(self, ids, targets=None):
        x = self.hidden(ids)
        return self.head(x if targets is not None else x[:, [-1], :]), None


class RunningMean(Stack):
    """Positions meet through a matrix that does not depend on the tokens."""

    def mix(self, layer, x):
        weights = torch.tril(torch.ones(x.shape[1], x.shape[1]))
        return weights / weights.sum(1, keepdim=True) @ layer(x)[..., : self.width]


class Convolution(Stack):
    def mixer(self):
        return nn.Conv1d(self.width, self.width, 3, dilation=2, groups=4)

    def mix(self, layer, x):
        return layer(F.pad(x.transpose(1, 2), (4, 0))).transpose(1, 2)


class TokenShift(Stack):
    def mix(self, layer, x):
        return super().mix(layer, (x + F.pad(x, (0, 0, 1, -1))) / 2)


class Lstm(Stack):
    def mixer(self):
        return nn.ModuleList(
            [nn.LSTM(self.width, self.width, 2, batch_first=True), nn.GRU(self.width, self.width, batch_first=True)]
        )

    def mix(self, layer, x):
        return layer[1](layer[0](x)[0])[0]


class CumulativeScan(Stack):
    def mix(self, layer, x):
        gate, value, _ = layer(x).chunk(3, -1)
        return (gate.exp() * value).cumsum(1) / gate.exp().cumsum(1)


class FourierConvolution(Stack):
    def mixer(self):
        return nn.Embedding(self.block_size, self.width)

    def mix(self, layer, x):
        length = x.shape[1]
        spectrum = torch.fft.rfft(x, 2 * length, dim=1) * torch.fft.rfft(layer.weight[:length] / 4, 2 * length, dim=0)
        return torch.fft.irfft(spectrum, 2 * length, dim=1)[:, :length]


class LoopOverPositions(Stack):
    def mix(self, layer, x):
        gate, value, _ = layer(x).chunk(3, -1)
        state, states = torch.zeros_like(x[:, 0]), []
        for step in range(x.shape[1]):
            state = torch.lerp(state, value[:, step], gate[:, step].sigmoid())
            states.append(state)
        return torch.stack(states, 1)


class LoopOverPrefixes(Stack):
    """Each turn works on all that the turns before it gave, so no one body serves all."""

    def mix(self, layer, x):
        value, outputs = layer(x)[..., : self.width], []
        for step in range(x.shape[1]):
            outputs.append(torch.stack([*outputs, value[:, step]], 1).mean(1))
        return torch.stack(outputs, 1)


class Bidirectional(Stack):
    def mix(self, layer, x):
        q, k, v = (part.transpose(1, 2) for part in self.heads(layer, x))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class AlwaysDropout(Stack):
    def mix(self, layer, x):
        return F.dropout(super().mix(layer, x), 0.1)
