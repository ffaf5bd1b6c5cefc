"""Ways of calling that public training code uses. The expected logits come from each model's own plain call."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import kvport
from kvport_common.errors import KvportError
from kvport_exporter import export
from kvport_models import LoadOptions, load
from parity import assert_close

IDS = torch.randint(50, (3, 21), generator=torch.Generator().manual_seed(0))
CONTEXT = 64


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(50, 16), nn.Linear(16, 48), nn.Linear(16, 50)

    def heads(self, ids):
        return self.qkv(self.embed(ids)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)

    def hidden(self, ids, mixed=None):
        mixed = F.scaled_dot_product_attention(*self.heads(ids), is_causal=True) if mixed is None else mixed
        return self.embed(ids) + mixed.transpose(1, 2).flatten(2)

    def plain(self, ids, mixed=None):
        return self.head(self.hidden(ids, mixed))


class OnlyALoss(Plain):
    def forward(self, input_ids, target_ids):
        return F.cross_entropy(self.plain(input_ids).flatten(0, 1), target_ids.flatten())


class ShiftsItsLogits(Plain):
    def forward(self, ids, labels):
        logits = self.plain(ids)[:, :-1].contiguous()
        return {"loss": F.cross_entropy(logits.view(-1, 50), labels[:, 1:].reshape(-1))}


class ShiftsItsIds(Plain):
    def forward(self, ids):
        return F.cross_entropy(self.plain(ids[:, :-1]).transpose(1, 2), ids[:, 1:])


class OwnLossAfterAnother(Plain):
    def forward(self, ids, y):
        hidden = self.hidden(ids)
        auxiliary = F.cross_entropy(hidden[..., :4].flatten(0, 1), y.flatten() % 4)
        return auxiliary - self.head(hidden).log_softmax(-1).gather(-1, y[..., None]).mean()


class LossAndHiddenStates(Plain):
    def forward(self, ids, targets):
        hidden = self.hidden(ids)
        return None if targets is None else nn.CrossEntropyLoss()(self.head(hidden).mT, targets), hidden


class LossAndMemory(Plain):
    """The layer's input has the width of the last hidden state, and the head is never called as a module."""

    def forward(self, ids, targets):
        logits = F.linear(self.hidden(ids), self.head.weight, self.head.bias)
        return F.cross_entropy(logits.mT, targets), [self.embed(ids)]


class LogitsAndProbabilities(Plain):
    def forward(self, ids):
        return {"chances": self.plain(ids).softmax(-1), "scores": self.plain(ids), "hidden": self.hidden(ids)}


class HeadLeftToTheLoss(Plain):
    def forward(self, ids):
        return self.hidden(ids)


class OneFlatSequence(Plain):
    def forward(self, ids, targets):
        assert ids.ndim == 1
        return F.cross_entropy(self.plain(ids[None]).view(-1, 50), targets)


class WholeChunks(Plain):
    def forward(self, ids):
        assert ids.size(1) % 16 == 0
        return self.plain(ids)


class WholeContextAndNoMask(Plain):
    def forward(self, ids, attn_mask):
        assert ids.size(1) == CONTEXT and attn_mask is None
        return self.plain(ids)


class NeedsAMask(Plain):
    def forward(self, ids, mask):
        q, k, v = self.heads(ids)
        return self.plain(ids, (q @ k.mT / 8**0.5).masked_fill(mask == 0, -torch.inf).softmax(-1) @ v)


class WrittenForAGpu(Plain):
    def forward(self, ids):
        return self.plain(ids.cuda()).bfloat16() + torch.zeros(50, device="cuda")


class CacheByPositions(Plain):
    def __init__(self):
        super().__init__()
        self.keys, self.values = torch.zeros(2, 8, 2, CONTEXT, 8)

    def forward(self, tokens, input_pos):
        q, k, v = self.heads(tokens)
        self.keys[: len(q), :, input_pos], self.values[: len(q), :, input_pos] = k, v
        allowed = input_pos[:, None] >= torch.arange(CONTEXT)
        return self.plain(
            tokens, F.scaled_dot_product_attention(q, self.keys[: len(q)], self.values[: len(q)], allowed)
        )


class CacheByStart(Plain):
    def __init__(self):
        super().__init__()
        self.keys, self.values = torch.zeros(2, 4, CONTEXT, 2, 8)

    def forward(self, tokens, start_pos):
        (batch, length), (q, k, v) = tokens.shape, self.heads(tokens)
        end = start_pos + length
        self.keys[:batch, start_pos:end], self.values[:batch, start_pos:end] = k.transpose(1, 2), v.transpose(1, 2)
        k, v = (cache[:batch, :end].transpose(1, 2) for cache in (self.keys, self.values))
        return self.plain(tokens, F.scaled_dot_product_attention(q, k, v, is_causal=True))


class CacheToSetUp(Plain):
    def setup_caches(self, max_batch_size, max_seq_length):
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(max_batch_size, 2, max_seq_length, 8))
        self.causal = torch.ones(max_seq_length, max_seq_length).tril().bool()

    def forward(self, idx, input_pos=None):
        q, k, v = self.heads(idx)
        k, v = self.keys.index_copy_(2, input_pos, k), self.values.index_copy_(2, input_pos, v)
        scores = (q @ k.mT / 8**0.5).masked_fill(~self.causal[None, None, input_pos], -torch.inf)
        return self.plain(idx, scores.softmax(-1) @ v)


class Flex(Plain):
    def __init__(self):
        super().__init__()
        self.slopes, self.attend = nn.Parameter(torch.tensor([0.1, 0.3])), flex_attention

    def forward(self, ids):
        length = ids.size(1)
        mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 9), None, None, length, length, device="cpu")
        assert isinstance(mask, BlockMask)
        mixed, extra = self.attend(*self.heads(ids), self.score, mask, return_aux=AuxRequest())
        assert extra.lse is None
        return Plain.plain(self, ids, mixed)

    def score(self, score, batch, head, query, key):
        return 2 * (score / 2).tanh() - self.slopes[head] * (query - key)

    plain = forward


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(50, 16), nn.LSTM(16, 12, 2), nn.Linear(12, 50)

    def plain(self, ids):
        return self.head(self.rnn(self.embed(ids.T))[0]).transpose(0, 1)


class NeedsHidden(Recurrent):
    def init_hidden(self, bsz):
        return torch.zeros(2, bsz, 12), torch.zeros(2, bsz, 12)

    def forward(self, ids, hidden):
        x, hidden = self.rnn(self.embed(ids), hidden)
        return self.head(x).flatten(0, 1), hidden


class UnpacksItsState(Recurrent):
    def forward(self, ids, state):
        x, state = self.rnn(self.embed(ids.T), (state[0].detach(), state[1].detach()))
        return self.head(x.transpose(0, 1)), state


class OnePositionACall(NeedsHidden):
    def forward(self, ids, hidden):
        x, hidden = self.rnn(self.embed(ids).view(1, ids.size(0), -1), hidden)
        return self.head(x.view(ids.size(0), -1)), hidden


class SetsAWeightInEachPass(Recurrent):
    """As weight dropout does. In eval mode `dropout` gives back the parameter itself."""

    def __init__(self):
        super().__init__()
        self.raw = self.rnn._parameters.pop("weight_hh_l0")

    def plain(self, ids):
        return copy.deepcopy(self)(ids)

    def forward(self, ids):
        self.rnn.weight_hh_l0 = F.dropout(self.raw, 0.5, self.training)
        return super().plain(ids)


class KeepsItsState(Recurrent):
    state = None

    def forward(self, ids):
        x, self.state = self.rnn(self.embed(ids.T), self.state)
        return self.head(x.transpose(0, 1))


KINDS = [*Plain.__subclasses__(), *Recurrent.__subclasses__(), OnePositionACall]
FLEX_IS_SLOW = [pytest.param(kind, marks=[pytest.mark.slow] if kind is Flex else []) for kind in KINDS]
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def made(kind):
    torch.manual_seed(0)
    return kind().eval().requires_grad_(False)


@pytest.mark.parametrize("kind", FLEX_IS_SLOW)
def test_the_wrapper_gives_the_models_logits(kind):
    model = made(kind)
    loaded = load(model, LoadOptions(context=CONTEXT))
    wrapper = loaded.module
    ids = IDS[:1] if kind is OneFlatSequence else IDS
    expected = model.plain(ids)
    for length in (21, 1, 16):
        torch.testing.assert_close(wrapper(ids[:, :length]), expected[:, :length])
    assert bool(wrapper.convention.caches) == kind.__name__.startswith("Cache")
    is_simplified = kind.__name__.startswith(("Cache", "Whole")) or kind in (Flex, OnePositionACall)
    assert (loaded.unsimplified is not None) == is_simplified
    if is_simplified:
        torch.testing.assert_close(loaded.unsimplified(ids), expected)
        assert loaded.unsimplified.wrapper.convention.torch_flex == (kind is Flex)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind is not WholeContextAndNoMask])
def test_it_exports_with_a_cache(kind, tmp_path):
    model = made(kind)
    assert export(model, tmp_path / "model.onnx", context=CONTEXT).cache != "none"
    assert_close(kvport.load(tmp_path / "model.onnx").logits(IDS[0].tolist()), np.asarray(model.plain(IDS[:1])[0]))


class ReadsItsCachesSize(CacheByStart):
    """Late positions read the size of the cache, which is another once the cache is cut to the text."""

    def __init__(self, late):
        super().__init__()
        self.late, (self.keys, self.values) = late, torch.zeros(2, 4, 256, 2, 8)

    def forward(self, tokens, start_pos):
        is_late = torch.arange(tokens.size(1))[:, None] > self.late
        return super().forward(tokens, start_pos) + is_late * torch.arange(50) * (self.keys.shape[1] / 256)


def test_a_cache_is_not_cut_if_that_changes_the_logits():
    loaded = load(ReadsItsCachesSize(40), LoadOptions(context=CONTEXT))
    assert not loaded.module.convention.caches and loaded.unsimplified is None


@pytest.mark.slow
def test_the_file_is_judged_by_the_call_that_was_not_simplified(tmp_path):
    with pytest.raises(kvport.KvportError, match="agrees with the original"):
        export(ReadsItsCachesSize(140), tmp_path / "model.onnx", context=160)


def test_padding_that_would_change_the_text_is_refused():
    model = made(WholeChunks)
    model.plain = lambda ids: model.head(model.embed(ids) + model.embed(ids).mean(1, keepdim=True))
    with pytest.raises(KvportError, match=r"(?s)AssertionError.*--script"):
        load(model, LoadOptions(context=CONTEXT))


def test_single_positions_are_not_mistaken_for_a_batch():
    class OnePosition(CacheByStart):
        def forward(self, tokens, start_pos):
            assert tokens.size(1) == 1, "one token at a time"
            return super().forward(tokens, start_pos)

    model = made(OnePosition)
    model.keys, model.values = torch.zeros(2, 99, CONTEXT, 2, 8)
    with pytest.raises(KvportError, match="one token at a time"):
        load(model, LoadOptions(context=CONTEXT))


def test_a_table_of_positions_gives_the_context():
    class Placed(OnlyALoss):
        def hidden(self, ids, mixed=None):
            return super().hidden(ids) + self.place(torch.arange(ids.size(1)))

    model = made(Placed)
    model.place = nn.Embedding(37, 16)
    assert load(model).context_length == 37


class OneHot(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(50, 16, batch_first=True), nn.Linear(16, 50)

    def forward(self, vectors):
        return self.head(self.rnn(vectors)[0])


def test_a_model_with_no_embedding_gets_one_hot_vectors(tmp_path):
    model = OneHot()
    export(model, tmp_path / "model.onnx", context=32)
    expected = model(F.one_hot(IDS[:1], 50).float())[0].detach().numpy()
    np.testing.assert_allclose(kvport.load(tmp_path / "model.onnx").logits(IDS[0].tolist()), expected, atol=1e-5)


@pytest.mark.parametrize("length_first", [False, True])
def test_flat_logits_in_another_order_than_the_ids(length_first):
    class Flat(Plain):
        def forward(self, ids):
            return (self.plain(ids.T) if length_first else self.plain(ids).transpose(0, 1)).flatten(0, 1)

    model = made(Flat)
    torch.testing.assert_close(load(model, LoadOptions(context=CONTEXT)).module(IDS), model.plain(IDS))
