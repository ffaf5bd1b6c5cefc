"""Ways to mix positions without softmax attention. Each maps [batch, length, 16] to the same."""

import math
from itertools import accumulate

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 16


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.gates = nn.Linear(WIDTH, 4)
        self.start = nn.Parameter(torch.rand(WIDTH))
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.depthwise = nn.Conv1d(WIDTH, WIDTH, 3, padding=2, groups=WIDTH)
        self.dilated = nn.Conv1d(WIDTH, WIDTH, 2, dilation=8)

    def heads(self, x):
        """Queries, keys and values as [batch, 2, length, 8], and two gates [batch, 2, length]."""
        q, k, v = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return q, k, v, *self.gates(x).unflatten(-1, (2, 2)).permute(2, 0, 3, 1)


class LanguageModel(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.embed, self.mixer, self.head = nn.Embedding(30, WIDTH), mixer, nn.Linear(WIDTH, 30)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.mixer(x))


def joined(heads):
    return heads.transpose(1, 2).flatten(2)


def earlier(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


class TrimmedConvolution(Mixer):
    def forward(self, x):
        return F.silu(self.depthwise(x.mT)[..., : x.shape[1]]).mT


class DilatedConvolution(Mixer):
    def forward(self, x):
        return self.dilated(F.pad(x.mT, (8, 0))).mT


class RepeatsTheFirst(Mixer):
    def forward(self, x):
        return x * torch.cat([x[:, :1], x[:, :-1]], 1)


class LearnedShift(Mixer):
    def forward(self, x):
        return x * torch.cat([self.start.expand(len(x), 1, -1), x], 1)[:, :-1]


class RolledShift(Mixer):
    def forward(self, x):
        before = x.roll(1, 1)
        before[:, 0] = 0
        return x * before


class RolledAndMasked(Mixer):
    def forward(self, x):
        return x * (x.roll(2, 1) * (torch.arange(x.shape[1]) >= 2)[:, None])


class Pooling(Mixer):
    def forward(self, x):
        return F.pad(x, (0, 0, 3, 0), value=-math.inf).unfold(1, 4, 1).amax(-1)


class RunningMaximum(Mixer):
    def forward(self, x):
        return x.cummax(1).values + (x.sigmoid() + 0.5).cumprod(1)


class GateInLogarithms(Mixer):
    def forward(self, x):
        gate, value, _ = self.project(x).chunk(3, -1)
        kept = F.pad(F.logsigmoid(-gate).cumsum(1), (0, 0, 1, 0))
        written = torch.cat([self.start.log().expand(len(x), 1, -1), F.logsigmoid(gate) + F.logsigmoid(value)], 1)
        return (kept + (written - kept).logcumsumexp(1)).exp()[:, 1:]


class DoublingScan(Mixer):
    def forward(self, x):
        a, b, _ = self.project(x).chunk(3, -1)
        a, gap = (a + 3).sigmoid(), 1
        while gap < x.shape[1]:
            b = b + a * F.pad(b, (0, 0, gap, 0))[:, : x.shape[1]]
            a = a * F.pad(a, (0, 0, gap, 0), value=1)[:, : x.shape[1]]
            gap *= 2
        return b


class QuickDecay(Mixer):
    """On most texts it forgets within a few positions, and is no window for all that."""

    def forward(self, x):
        a, b, _ = self.project(x).chunk(3, -1)
        a, gap = (a - 12).sigmoid(), 1
        while gap < x.shape[1]:
            inside = (torch.arange(x.shape[1]) >= gap)[:, None]
            b, a, gap = b + a * b.roll(gap, 1) * inside, a * a.roll(gap, 1), gap * 2
        return b


class CellFromLearnedStart(Mixer):
    def forward(self, x):
        state, out = self.start.expand(len(x), -1), torch.empty_like(x)
        for t in range(x.shape[1]):
            out[:, t] = state = self.cell(x[:, t], state)
        return out


class FirstTurnApart(Mixer):
    def forward(self, x):
        states = []
        for step in x.transpose(0, 1):
            states.append(torch.tanh(states[-1] * self.start + step) if states else step * 2)
        return torch.stack(states, 1)


class TwoTurnsBack(Mixer):
    def forward(self, x):
        states = [x.new_zeros(len(x), 1, WIDTH)] * 2
        for step in x.split(1, 1):
            states.append(torch.tanh(step + 0.5 * states[-1] - 0.3 * states[-2]))
        return torch.cat(states[2:], 1)


class StartKeptInFront(Mixer):
    def forward(self, x):
        states = x.new_zeros(2, x.shape[1] + 1, len(x), WIDTH)
        states[:, 0] = pair = x.new_ones(2, len(x), WIDTH)
        for t in range(x.shape[1]):
            states[:, t + 1] = pair = torch.stack([torch.tanh(pair[1] + x[:, t]), pair[0] * self.start])
        return states[0, 1:].transpose(0, 1)


class MeanByTurns(Mixer):
    def forward(self, x):
        total, means = 0, []
        for t in range(x.shape[1]):
            total = total + x[:, t]
            means.append(total / (t + 1))
        return torch.stack(means, 1)


class ChunkMemory(Mixer):
    """Attention inside a chunk, and a memory of those before it."""

    def forward(self, x):
        memory, outputs = self.start.expand(len(x), 1, -1), []
        for start in range(0, x.shape[1], 8):
            chunk = x[:, start : start + 8] + memory
            outputs.append(F.scaled_dot_product_attention(chunk, chunk, chunk, is_causal=True))
            memory = torch.tanh(outputs[-1].mean(1, keepdim=True))
        return torch.cat(outputs, 1)


class MaskedKernel(Mixer):
    def forward(self, x):
        kernel = self.depthwise.weight * torch.tensor([1, 1, 0])
        return F.conv1d(x.mT, kernel, padding=1, groups=WIDTH).mT


class PoolingLayers(Mixer):
    def forward(self, x):
        mean = F.avg_pool1d(x.mT, 5, 1, 2, count_include_pad=False)
        return (F.pad(mean, (2, -2)) + F.max_pool1d(F.pad(x.mT, (4, 0)), 3, 1, dilation=2)).mT


class TransposedConvolution(Mixer):
    def forward(self, x):
        return F.conv_transpose1d(x.mT, self.dilated.weight, self.dilated.bias, dilation=3)[..., :-3].mT


class DownAndUp(Mixer):
    def forward(self, x):
        coarse = F.avg_pool1d(F.pad(x.mT, (1, 1)), 2)
        return F.conv_transpose1d(coarse, self.dilated.weight, stride=2)[..., : x.shape[1]].mT


class StartsFromTheFirst(Mixer):
    def forward(self, x):
        return torch.stack(list(accumulate(x.unbind(1), lambda state, step: self.cell(step, state))), 1)


class UpdatedInPlace(Mixer):
    def forward(self, x):
        states = x.clone()
        for t in range(1, x.shape[1]):
            states[:, t] += self.start * states[:, t - 1]
        return states


class BufferOfLayers(Mixer):
    def forward(self, x):
        states = x.new_zeros(2, x.shape[1] + 1, len(x), WIDTH)
        for t, step in enumerate(x.chunk(x.shape[1], 1)):
            states[0, t + 1] = torch.tanh(step[:, 0] + self.start * states[0, t])
            states[1, t + 1] = torch.tanh(states[0, t + 1] - self.start * states[1, t])
        return states[1, 1:].transpose(0, 1)


class CorrectedAverage(Mixer):
    def forward(self, x):
        average, outputs = 0, []
        for t, step in enumerate(x.unbind(1), 1):
            average = 0.9 * average + 0.1 * step
            outputs.append(average / (1 - 0.9**t))
        return torch.stack(outputs, 1)


class EveryFifthTurn(Mixer):
    def forward(self, x):
        fast = slow = x.new_zeros(len(x), WIDTH)
        outputs = []
        for t in range(x.shape[1]):
            outputs.append(fast := torch.tanh(x[:, t] + self.start * fast + slow))
            if t % 5 == 0:
                slow = torch.tanh(fast - slow)
        return torch.stack(outputs, 1)


class NoMemoryAtFirst(Mixer):
    def forward(self, x):
        memory, outputs = None, []
        for chunk in x.split(8, 1):
            outputs.append(torch.tanh(F.elu(chunk if memory is None else chunk + memory).cumsum(1)))
            memory = outputs[-1].mean(1, keepdim=True)
        return torch.cat(outputs, 1)


class RotatingLoop(Mixer):
    def forward(self, x):
        turn, state, outputs = torch.polar(self.start, self.start * 3), torch.zeros_like(x[:, 0]) + 0j, []
        for t in range(x.shape[1]):
            outputs.append(state := turn * state + x[:, t])
        return torch.stack(outputs, 1).imag


def by_pairs(a, b):
    """h = a h + b by recursion: first the odd positions, and from those the even ones."""
    length = a.shape[1]
    if length < 2:
        return b
    if length % 2:
        return by_pairs(F.pad(a, (0, 0, 0, 1)), F.pad(b, (0, 0, 0, 1)))[:, :length]
    odd = by_pairs(a[:, 1::2] * a[:, ::2], a[:, 1::2] * b[:, ::2] + b[:, 1::2])
    even = b[:, ::2] + a[:, ::2] * F.pad(odd, (0, 0, 1, -1))
    return torch.stack([even, odd], 2).flatten(1, 2)


class RecursiveScan(Mixer):
    def forward(self, x):
        a, b, _ = self.project(x).chunk(3, -1)
        return by_pairs(a.sigmoid(), b)


class RecursiveComplexScan(Mixer):
    def forward(self, x):
        real, imaginary, _ = self.project(x).chunk(3, -1)
        turn = torch.polar(self.start, self.start * 3).expand_as(real)
        return by_pairs(turn, torch.complex(real, imaginary)).real @ self.dilated.weight[..., 0]


class ComplexGates(Mixer):
    def forward(self, x):
        size, angle, b = self.project(x).chunk(3, -1)
        a, b, gap = torch.polar(size.sigmoid(), angle), b + 0j, 1
        while gap < x.shape[1]:
            b = b + a * F.pad(b, (0, 0, gap, 0))[:, : x.shape[1]]
            a = a * F.pad(a, (0, 0, gap, 0), value=1)[:, : x.shape[1]]
            gap *= 2
        return b.real


class SweepsInPlace(Mixer):
    """A scan up and down a tree, on a length that is padded to a power of two."""

    def forward(self, x):
        levels = math.ceil(math.log2(x.shape[1]))
        a, b, _ = F.pad(self.project(x), (0, 0, 0, 2**levels - x.shape[1])).chunk(3, -1)
        a, b = a.sigmoid(), b.clone()
        up = [(2**level, 2**level - 1) for level in range(levels)]
        for gap, first in [*up, *((gap, 2 * gap - 1) for gap, _ in up[-2::-1])]:
            left, right = slice(first, -gap, 2 * gap), slice(first + gap, None, 2 * gap)
            b[:, right] += a[:, right] * b[:, left]
            a[:, right] *= a[:, left].clone()
        return b[:, : x.shape[1]]


class SignedLogarithms(Mixer):
    def forward(self, x):
        gate, value, _ = self.project(x).chunk(3, -1)
        kept = F.logsigmoid(gate + 3).cumsum(1)
        return (kept + ((value + 0j).log() - kept).logcumsumexp(1)).exp().real


class SolvedDeltaRule(Mixer):
    def forward(self, x):
        q, k, v, rate, _ = self.heads(x)
        k, rate = F.normalize(k, dim=-1), rate.sigmoid()[..., None]
        system = torch.eye(x.shape[1]) + (rate * k @ k.mT).tril(-1)
        return joined((q @ k.mT).tril() @ torch.linalg.solve_triangular(system, rate * v, upper=False))


class WideDeltaRule(Mixer):
    """At a real model's width of heads, keys without their norm make the rule overflow."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(WIDTH, 2 * 256)

    def forward(self, x):
        q, k = (one * (one.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for one in self.wide(x).chunk(2, -1))
        rate = self.gates(x)[..., :1].sigmoid()
        system = torch.eye(x.shape[1]) + (rate * k @ k.mT).tril(-1)
        return (q @ k.mT).tril() @ torch.linalg.solve_triangular(system, rate * x, upper=False)


class PaddedBeforeProjecting(Mixer):
    def forward(self, x):
        q, k, v = (one.unflatten(2, (-1, 8)) for one in self.heads(F.pad(x, (0, 0, 0, -x.shape[1] % 8)))[:3])
        before = (k.mT @ v).cumsum(2) - k.mT @ v
        return joined((q @ before + (q @ k.mT).tril() @ v).flatten(2, 3))[:, : x.shape[1]]


class LastMarked(Mixer):
    def forward(self, x):
        places = (torch.arange(x.shape[1]) * (x[..., 0] > 0.5)).cummax(1).values
        return x.gather(1, places[..., None].expand_as(x))


class Retention(Mixer):
    def forward(self, x):
        q, k, v, *_ = self.heads(x)
        steps = torch.arange(x.shape[1])
        decay = torch.tensor([0.9, 0.97])[:, None, None] ** (steps[:, None] - steps).clamp(min=0) * earlier(len(steps))
        return joined((q @ k.mT / 3 * decay) @ v)


class SharedKeysInFloat64(Mixer):
    def forward(self, x):
        q, k, v, _, forget = (one.double() for one in self.heads(x))
        total = F.logsigmoid(forget + 2).cumsum(-1)
        decay = (total[..., None] - total[..., None, :]).tril().exp().tril()
        return joined((q @ k[:, :1].mT * decay) @ v).float()


class NormalisedLinearAttention(Mixer):
    def forward(self, x):
        q, k, v, *_ = self.heads(x)
        scores = ((F.elu(q) + 1) @ (F.elu(k) + 1).mT).tril()
        return joined(scores / scores.sum(-1, keepdim=True) @ v)


class StabilisedGates(Mixer):
    """Exponential gates, scaled by their running maximum."""

    def forward(self, x):
        q, k, v, write, forget = self.heads(x)
        total = F.logsigmoid(forget + 2).cumsum(-1)
        logs = (total[..., None] - total[..., None, :]).masked_fill(~earlier(x.shape[1]), -math.inf) + write[
            ..., None, :
        ]
        top = logs.amax(-1, keepdim=True)
        scores = q @ k.mT * (logs - top).exp()
        return joined(scores / torch.maximum(scores.sum(-1, keepdim=True).abs(), (-top).exp()) @ v)


class GatedDeltaLoop(Mixer):
    def forward(self, x):
        q, k, v, rate, forget = self.heads(x)
        k, rate, forget = F.normalize(k, dim=-1), rate.sigmoid(), forget.sigmoid()
        memory, outputs = x.new_zeros(len(x), 2, 8, 8), []
        for t in range(x.shape[1]):
            memory = memory * forget[:, :, t, None, None]
            error = v[:, :, t, None] - k[:, :, t, None] @ memory
            memory = memory + rate[:, :, t, None, None] * k[:, :, t, :, None] * error
            outputs.append(q[:, :, t, None] @ memory)
        return joined(torch.cat(outputs, 2))


class ComplexKernel(Mixer):
    def forward(self, x):
        length = x.shape[1]
        period = 2 ** math.ceil(math.log2(2 * length))
        kernel = (torch.complex(-self.start / 8, self.start)[:, None] * torch.arange(length)).exp().real
        return torch.fft.ifft(torch.fft.fft(x.mT, period) * torch.fft.fft(kernel, period)).real[..., :length].mT


class BlockedAttention(Mixer):
    def forward(self, x):
        blocks = F.pad(x, (0, 0, 0, -x.shape[1] % 8)).unflatten(1, (-1, 8))
        return F.scaled_dot_product_attention(blocks, blocks, blocks, is_causal=True).flatten(1, 2)[:, : x.shape[1]]


class DocumentMask(Mixer):
    def forward(self, x):
        q, k, v, *_ = self.heads(x)
        document = (x[..., 0] > 1).cumsum(1)
        allowed = (document[:, :, None] == document[:, None]) & earlier(x.shape[1])
        return joined(F.scaled_dot_product_attention(q, k, v, allowed[:, None]))


def distances(length):
    return torch.arange(length)[:, None] - torch.arange(length)


class OwnValueApart(Mixer):
    """RWKV-5's parallel form."""

    def forward(self, x):
        q, k, v, _, _ = self.heads(x)
        distance, (decay, bonus) = distances(x.shape[1]), self.start[:4].view(2, 2, 1, 1)
        return joined(q @ k.mT * (decay ** (distance - 1).clamp(min=0) * (distance > 0) + bonus * (distance == 0)) @ v)


class ReadBeforeWriting(Mixer):
    def forward(self, x):
        q, k, v, gate, _ = self.heads(x)
        total = (decay := F.logsigmoid(gate)).cumsum(-1)
        between = (total - decay)[..., None] - total[..., None, :]
        return joined(q @ k.mT * between.masked_fill(distances(x.shape[1]) <= 0, -math.inf).exp() @ v)


class GatedByTheFirst(Mixer):
    def forward(self, x):
        return x * self.project(x[:, :1])[..., :WIDTH].sigmoid()


class SumUnderVmap(Mixer):
    def forward(self, x):
        return torch.vmap(lambda row: self.project(row)[:, :WIDTH].cumsum(0))(x)


class MeanOfPrefixes(Mixer):
    def forward(self, x):
        return torch.stack([x[:, : t + 1].mean(1) for t in range(x.shape[1])], 1)


class FadingPrefixes(Mixer):
    def forward(self, x):
        return torch.stack([0.9 ** (t - torch.arange(t + 1)) @ x[:, : t + 1] for t in range(x.shape[1])], 1)


class WindowByTurns(Mixer):
    def forward(self, x):
        y = torch.zeros_like(x)
        for t in range(x.shape[1]):
            recent = x[:, max(0, t - 3) : t + 1]
            y[:, t] = recent.amax(1) + recent.sum(1) / recent.shape[1]
        return y


class AttentionByTurns(Mixer):
    def forward(self, x):
        q, k, v, _, _ = self.heads(x)
        turns = [(q[:, :, t, None] @ k[:, :, : t + 1].mT).softmax(-1) @ v[:, :, : t + 1] for t in range(x.shape[1])]
        return joined(torch.cat(turns, 2))


class TurnsByListsOfIndices(Mixer):
    def forward(self, x):
        state, y = torch.zeros_like(x[:, :1]), torch.zeros_like(x)
        for t in range(x.shape[1]):
            state = (0.5 * state + x[:, [t]]).tanh()
            y = y.index_copy(1, torch.tensor([t]), state)
        return y


class MedianOfStrides(Mixer):
    def forward(self, x):
        batch, length, _ = x.shape
        padded = F.pad(x, (0, 0, 2, 0))
        return padded.as_strided((batch, length, 3, WIDTH), ((length + 2) * WIDTH, WIDTH, WIDTH, 1)).median(2).values


class PowerOfTwoFft(Mixer):
    def period(self, length):
        return 1 << (2 * length - 1).bit_length()

    def forward(self, x):
        length = x.shape[1]
        kernel, period = (self.start[:, None] * torch.arange(length)).cos(), self.period(length)
        return torch.fft.irfft(torch.fft.rfft(x.mT, period) * torch.fft.rfft(kernel, period), period)[..., :length].mT


class DoubledFft(PowerOfTwoFft):
    def period(self, length):
        period = 1
        while period < 2 * length:
            period *= 2
        return period


class OverflowMended(Mixer):
    """Far above the diagonal, the mask's zero meets an infinite power."""

    def forward(self, x):
        distance = distances(x.shape[1])
        weights = 0.3**distance * (distance >= 0)
        weights[weights != weights] = 0
        return weights @ x


class IdleSteps(Mixer):
    """Mamba-2's default limits, and its norm over groups with one group."""

    def forward(self, x):
        total = F.softplus(x).clamp(0, math.inf).cumsum(1)
        return self.start * F.rms_norm(total[:, :, None], [WIDTH]).flatten(2)


FAR = 1100
"""Each of the next is a known recurrence or a token shift on every shorter text."""


class FarWindow(Mixer):
    def forward(self, x):
        q, k, v, _, _ = self.heads(x)
        return joined((q @ k.mT).tril().triu(-FAR) @ v)


class FarStoredWindow(Mixer):
    def __init__(self):
        super().__init__()
        self.register_buffer("visible", earlier(FAR + 100).triu(-FAR).float())

    def forward(self, x):
        return self.visible[: x.shape[1], : x.shape[1]] @ x


class FarBlocks(Mixer):
    def forward(self, x):
        block = torch.arange(x.shape[1]) // FAR
        return (earlier(x.shape[1]) & (block[:, None] == block)).float() @ x


class FarRestart(Mixer):
    def forward(self, x):
        steps = torch.arange(x.shape[1])
        return x[:, torch.maximum(steps - 1, steps // FAR * FAR)]


class FarGapInConvolution(Mixer):
    def forward(self, x):
        count = 2 * x.shape[1]
        kernel = (-self.start[:, None] * torch.arange(x.shape[1])).exp().cos()
        padded = F.pad(x.mT, (0, x.shape[1])) * (torch.arange(count) != FAR)
        return torch.fft.irfft(torch.fft.rfft(padded) * torch.fft.rfft(kernel, count), count)[..., : x.shape[1]].mT
