"""Builds the model of kyegomez/OpenMythos: a prelude, one block that runs in a loop, and a coda."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from kvport_common.errors import KvportError, Remedy
from kvport_models import tokenizers
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.families.interface import Family, Reimplementation
from kvport_models.families.layers import (
    RMSNorm,
    frequencies,
    join_heads,
    linear,
    repeat_heads,
    rotary_angles,
    rotate_pairs,
    split_heads,
)
from kvport_models.options import LoadOptions
from kvport_models.results import Built
from kvport_models.settings.stored import Count, Layers, Settings, Size, parse, refuse_fork, require, stored_settings
from kvport_models.weights.strict import assemble, tied

_ROTARY_TABLES = {"gqa": "freqs_cis", "mla": "freqs_cis_mla"}
_NOT_IN_TENSORS = {"act_threshold": 0.99, "rope_theta": 500000.0}
"""The settings that change no shape, with their defaults. A stored rotary table does give `rope_theta`."""
_BLOCK = "recurrent.block."


class Config(Settings):
    """The `cfg` that OpenMythos stores."""

    vocab_size: Size
    dim: Size
    n_heads: Size
    n_kv_heads: Size = 1
    max_seq_len: Size
    max_loop_iters: Layers
    n_loops: Layers | None = None
    prelude_layers: Count
    coda_layers: Count
    attn_type: Literal["gqa", "mla"]
    kv_lora_rank: Size = 512
    q_lora_rank: Size = 1536
    qk_rope_head_dim: Size = 64
    qk_nope_head_dim: Size = 128
    v_head_dim: Size = 128
    n_experts: Layers
    n_shared_experts: Count
    n_experts_per_tok: Layers
    expert_dim: Size
    lora_rank: Size
    act_threshold: Annotated[float, Field(gt=0)]
    rope_theta: Annotated[float, Field(gt=0)]


class GroupedAttention(nn.Module):
    """Grouped-query attention with RoPE."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.width = config.dim // config.n_heads
        self.wq = linear(config.dim, config.n_heads * self.width)
        self.wk = linear(config.dim, config.n_kv_heads * self.width)
        self.wv = linear(config.dim, config.n_kv_heads * self.width)
        self.wo = linear(config.n_heads * self.width, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        heads, groups = self.config.n_heads, self.config.n_kv_heads
        angles = rotary_angles(x.shape[1], self.width, self.config.rope_theta)
        q = rotate_pairs(split_heads(self.wq(x), heads), angles)
        k = repeat_heads(rotate_pairs(split_heads(self.wk(x), groups), angles), heads)
        v = repeat_heads(split_heads(self.wv(x), groups), heads)
        return self.wo(join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))


class LatentAttention(nn.Module):
    """Multi-head latent attention (MLA), with RoPE on a part of each head."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.q_down = linear(config.dim, config.q_lora_rank)
        self.q_norm = RMSNorm(config.q_lora_rank)
        self.q_up_nope = linear(config.q_lora_rank, config.n_heads * config.qk_nope_head_dim)
        self.q_up_rope = linear(config.q_lora_rank, config.n_heads * config.qk_rope_head_dim)
        self.kv_down = linear(config.dim, config.kv_lora_rank + config.qk_rope_head_dim)
        self.kv_norm = RMSNorm(config.kv_lora_rank)
        self.kv_up = linear(config.kv_lora_rank, config.n_heads * (config.qk_nope_head_dim + config.v_head_dim))
        self.wo = linear(config.n_heads * config.v_head_dim, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        config, heads = self.config, self.config.n_heads
        angles = rotary_angles(x.shape[1], config.qk_rope_head_dim, config.rope_theta)
        query = self.q_norm(self.q_down(x))
        q_rope = rotate_pairs(split_heads(self.q_up_rope(query), heads), angles)
        q = torch.cat([split_heads(self.q_up_nope(query), heads), q_rope], dim=-1)
        latent, k_rope = self.kv_down(x).split([config.kv_lora_rank, config.qk_rope_head_dim], dim=-1)
        expanded = split_heads(self.kv_up(self.kv_norm(latent)), heads)
        k_nope, v = expanded.split([config.qk_nope_head_dim, config.v_head_dim], dim=-1)
        k = torch.cat([k_nope, rotate_pairs(k_rope.unsqueeze(1), angles).expand(-1, heads, -1, -1)], dim=-1)
        return self.wo(join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))


class FeedForward(nn.Module):
    """A SwiGLU feed-forward layer."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate = linear(width, inner)
        self.up = linear(width, inner)
        self.down = linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """A mixture of shared and routed experts. Each routed expert runs on the tokens that chose it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.top_k = config.n_experts_per_tok
        self.router = linear(config.dim, config.n_experts)
        self.router_bias = nn.Parameter(torch.empty(config.n_experts))
        self.routed_experts = nn.ModuleList(FeedForward(config.dim, config.expert_dim) for _ in range(config.n_experts))
        shared = self.top_k * config.expert_dim
        self.shared_experts = nn.ModuleList(FeedForward(config.dim, shared) for _ in range(config.n_shared_experts))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        scores = self.router(tokens)
        chosen = (scores + self.router_bias).topk(self.top_k, dim=-1).indices
        weights = scores.gather(-1, chosen).softmax(dim=-1)
        total = sum((expert(tokens) for expert in self.shared_experts), torch.zeros_like(tokens))
        for index, expert in enumerate(self.routed_experts):
            token, rank = torch.where(chosen == index)
            total = total.index_add(0, token, expert(tokens[token]) * weights[token, rank, None])
        return total.view_as(x)


class Layer(nn.Module):
    """A pre-norm transformer block. The looped one has experts."""

    def __init__(self, config: Config, looped: bool = False) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(config.dim)
        self.attn = GroupedAttention(config) if config.attn_type == "gqa" else LatentAttention(config)
        self.ffn_norm = RMSNorm(config.dim)
        self.ffn = Experts(config) if looped else FeedForward(config.dim, 4 * config.dim // 3)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x))
        return x + self.ffn(self.ffn_norm(x))


class Injection(nn.Module):
    """Decays the looped state, and adds the prelude's output to it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.log_A = nn.Parameter(torch.empty(width))
        self.log_dt = nn.Parameter(torch.empty(1))
        self.B = nn.Parameter(torch.empty(width))

    def forward(self, state: Tensor, encoded: Tensor) -> Tensor:
        return torch.exp(-torch.exp((self.log_dt + self.log_A).clamp(-20, 20))) * state + self.B * encoded


class LoopAdapter(nn.Module):
    """A low-rank correction with a scale for each loop iteration. Those past the trained ones reuse the last."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.down = linear(config.dim, config.lora_rank)
        self.scale = nn.Embedding(config.max_loop_iters, config.lora_rank)
        self.B = nn.Parameter(torch.empty(config.lora_rank, config.dim))

    def forward(self, x: Tensor, loop: int) -> Tensor:
        return x + (self.down(x) * self.scale.weight[min(loop, self.scale.num_embeddings - 1)]) @ self.B


class Recurrent(nn.Module):
    """Runs one block in a loop, with adaptive halting.

    Every iteration always runs, since a token that has halted is still attended to.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.norm = RMSNorm(config.dim)
        self.block = Layer(config, looped=True)
        self.lora = LoopAdapter(config)
        self.injection = Injection(config.dim)
        self.act = nn.ModuleDict({"halt": nn.Linear(config.dim, 1)})

    def forward(self, encoded: Tensor) -> Tensor:
        state, out, spent = encoded, torch.zeros_like(encoded), torch.zeros_like(encoded[..., :1])
        threshold = self.config.act_threshold
        for loop in range(self.config.n_loops or self.config.max_loop_iters):
            update = self.lora(self.block(self.norm(state + self._signal(loop) + encoded)), loop)
            state = self.injection(state, encoded) + update
            halt = self.act["halt"](state).sigmoid()
            weight = torch.where(spent + halt >= threshold, (1 - spent).clamp(min=0), halt)
            out, spent = out + torch.where(spent < threshold, weight, 0.0) * state, spent + halt
        return out

    def _signal(self, loop: int) -> Tensor:
        """Return the sinusoidal embedding of the loop index, in the first eighth of the channels."""
        width = self.config.dim // 8
        angles = loop * frequencies(width, 10000.0)
        return F.pad(torch.cat([angles.sin(), angles.cos()])[:width], (0, self.config.dim - width))


class OpenMythos(nn.Module):
    """The whole model, from ids to logits."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embed = nn.Embedding(config.vocab_size, config.dim)
        self.prelude = nn.Sequential(*(Layer(config) for _ in range(config.prelude_layers)))
        self.recurrent = Recurrent(config)
        self.coda = nn.Sequential(*(Layer(config) for _ in range(config.coda_layers)))
        self.norm = RMSNorm(config.dim)
        self.head = linear(config.dim, config.vocab_size)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.norm(self.coda(self.recurrent(self.prelude(self.embed(ids))))))


def _sizes(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings that the tensors show, for a file that was saved without its `cfg`."""
    shape, count = checkpoint.shape, checkpoint.count
    sizes: dict[str, Any] = {
        "attn_type": "gqa" if f"{_BLOCK}attn.wq.weight" in checkpoint.weights else "mla",
        "prelude_layers": count("prelude."),
        "coda_layers": count("coda."),
        "n_experts": count(f"{_BLOCK}ffn.routed_experts."),
        "n_shared_experts": count(f"{_BLOCK}ffn.shared_experts."),
        "expert_dim": shape(f"{_BLOCK}ffn.routed_experts.0.up.weight")[0],
    }
    sizes["vocab_size"], sizes["dim"] = shape("head.weight" if "head.weight" in checkpoint.weights else "embed.weight")
    sizes["max_loop_iters"], sizes["lora_rank"] = shape("recurrent.lora.scale.weight")
    if sizes["n_shared_experts"]:
        sizes["n_experts_per_tok"] = shape(f"{_BLOCK}ffn.shared_experts.0.up.weight")[0] // sizes["expert_dim"]
    if _ROTARY_TABLES[sizes["attn_type"]] in checkpoint.weights:
        sizes |= _attention_sizes(checkpoint, sizes["attn_type"])
    return sizes


def _attention_sizes(checkpoint: Checkpoint, kind: str) -> dict[str, Any]:
    def shape(name: str) -> tuple[int, ...]:
        return checkpoint.shape(f"{_BLOCK}attn.{name}.weight")

    table = checkpoint.weights[_ROTARY_TABLES[kind]]
    length, pairs = checkpoint.shape(_ROTARY_TABLES[kind])
    heads = max(shape("wq" if kind == "gqa" else "q_up_rope")[0] // (2 * pairs), 1)
    sizes: dict[str, Any] = {"max_seq_len": length, "n_heads": heads}
    if table.is_complex() and min(length, pairs) > 1:
        sizes["rope_theta"] = float(f"{table[1, -1].angle().double().pow(-pairs / (pairs - 1)).item():.5g}")
    if kind == "gqa":
        return {**sizes, "n_kv_heads": shape("wk")[0] // (2 * pairs)}
    return sizes | {
        "q_lora_rank": shape("q_down")[0],
        "kv_lora_rank": shape("kv_up")[1],
        "qk_rope_head_dim": 2 * pairs,
        "qk_nope_head_dim": shape("q_up_nope")[0] // heads,
        "v_head_dim": shape("wo")[1] // heads,
    }


def _config(checkpoint: Checkpoint, options: LoadOptions) -> Config:
    cfg = None if options.config else checkpoint.contents.get("cfg")
    stored = cfg if isinstance(cfg, dict) else stored_settings(checkpoint, options)
    overrides = refuse_fork("OpenMythos", {*Config.model_fields, "max_output_tokens"}, {"cfg": stored}, options)
    given = {**_sizes(checkpoint), **stored}
    if lacking := {name: usual for name, usual in _NOT_IN_TENSORS.items() if name not in given | overrides}:
        raise KvportError(
            f"{checkpoint.path} stores no {' and no '.join(lacking)}. Give what the model was trained with by --set. "
            f"OpenMythos's default is {' and '.join(map(str, lacking.values()))}.",
            Remedy(overrides=lacking),
        )
    config = parse(Config, given, overrides)
    require(
        config.n_experts_per_tok <= config.n_experts, "n_experts_per_tok is more than n_experts", "n_experts_per_tok"
    )
    if config.attn_type == "gqa":
        require(config.n_heads % config.n_kv_heads == 0, "n_kv_heads must divide n_heads", "n_kv_heads")
    rotated = config.dim // config.n_heads if config.attn_type == "gqa" else config.qk_rope_head_dim
    require(rotated and rotated % 2 == 0, "a head must have an even number of rotary channels")
    return config.model_copy(update={"n_loops": config.n_loops or config.max_loop_iters})


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    config = _config(checkpoint, options)
    weights = {name: tensor for name, tensor in checkpoint.weights.items() if name not in _ROTARY_TABLES.values()}
    module, notes = assemble(lambda: OpenMythos(config), tied(weights, "embed.weight", "head.weight"), options)
    folders = checkpoint.folders
    return Built(
        module,
        config.max_seq_len,
        lambda: tokenizers.find(folders),
        needs_tokenizer=True,
        eos_ids=lambda vocabulary: [],
        notes=notes,
    )


def _recognises(checkpoint: Checkpoint) -> bool:
    return any(name.startswith(f"{_BLOCK}ffn.routed_experts.") for name in checkpoint.weights)


FAMILY = Family(
    "openmythos",
    _recognises,
    lambda *given: _config(*given).model_dump(),
    _build,
    reimplements=lambda _: Reimplementation("OpenMythos", "tensor names that only it has"),
)
