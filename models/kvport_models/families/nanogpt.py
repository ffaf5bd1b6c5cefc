"""Builds the model of karpathy/nanoGPT."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvport_models import tokenizers
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.families.interface import Family, Reimplementation
from kvport_models.families.layers import join_heads, split_heads
from kvport_models.options import LoadOptions
from kvport_models.results import Built, Vocabulary
from kvport_models.settings.stored import Layers, Settings, Size, parse, refuse_fork, require, sections, stored_settings
from kvport_models.tokenizers.choosing import GPT2_SIZES, newline_ids
from kvport_models.weights import stored_loss
from kvport_models.weights.strict import assemble, tied

TIED = ("transformer.wte.weight", "lm_head.weight")


class Config(Settings):
    """The `model_args` that nanoGPT stores."""

    n_layer: Layers
    n_head: Size
    n_embd: Size
    block_size: Size
    vocab_size: Size
    bias: bool
    dropout: float = 0.0


class Attention(nn.Module):
    """Causal multi-head attention, with one projection for queries, keys and values."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (split_heads(part, self.heads) for part in self.c_attn(x).chunk(3, dim=-1))
        return self.c_proj(join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))


class MLP(nn.Module):
    """A feed-forward layer of four times the width, with exact GELU."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x)))


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.mlp = MLP(config)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    """Token and position embeddings, the blocks and the final norm."""

    def __init__(self, config: Config, positions: int) -> None:
        super().__init__()
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(positions, config.n_embd)
        self.h = nn.Sequential(*(Block(config) for _ in range(config.n_layer)))
        self.ln_f = nn.LayerNorm(config.n_embd, bias=config.bias)

    def forward(self, ids: Tensor) -> Tensor:
        return self.ln_f(self.h(self.wte(ids) + self.wpe(torch.arange(ids.shape[1]))))


class GPT(nn.Module):
    """The head over a `transformer`, under the names that nanoGPT and its forks use."""

    def __init__(self, transformer: nn.Module, width: int, vocab_size: int) -> None:
        super().__init__()
        self.transformer = transformer
        self.lm_head = nn.Linear(width, vocab_size, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm_head(self.transformer(ids))


def stored_sizes(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings that the tensors' shapes show."""
    table = "lm_head.weight" if "lm_head.weight" in checkpoint.weights else "transformer.wte.weight"
    vocab_size, width = checkpoint.shape(table)
    return {"vocab_size": vocab_size, "n_embd": width, "n_layer": checkpoint.count("transformer.h.")}


def learned_positions(checkpoint: Checkpoint, block_size: int) -> int:
    """Return the number of learned position embeddings, which must cover `block_size`."""
    rows = checkpoint.shape("transformer.wpe.weight")[0]
    require(
        block_size <= rows, f"block_size is {block_size}, but the model has learned only {rows} positions", "block_size"
    )
    return rows


def with_conventions(
    module: GPT, checkpoint: Checkpoint, options: LoadOptions, block_size: int, notes: list[str]
) -> Built:
    """Check the stored loss, and follow nanoGPT's sampling script: start from a line break, and never stop."""
    vocab_size = module.lm_head.out_features
    folders = [*checkpoint.folders, *stored_loss.dataset_folders(checkpoint)]
    trained_length = stored_settings(checkpoint, options).get("block_size")
    length = min(block_size, trained_length) if isinstance(trained_length, int) and trained_length > 0 else block_size
    evidence = stored_loss.check(module, checkpoint, stored_loss.validation_batch(checkpoint, length), options)

    def find_tokenizer() -> Vocabulary | None:
        found = tokenizers.find(folders)
        if found is None and vocab_size in GPT2_SIZES:
            origin = f"GPT-2's BPE (gpt2), which nanoGPT uses for {vocab_size:,} symbols and no meta.pkl"
            return replace(tokenizers.resolve("gpt2"), origin=origin)
        return found

    return Built(
        module,
        block_size,
        find_tokenizer,
        needs_tokenizer=True,
        start_ids=lambda vocabulary: newline_ids(vocabulary) or vocabulary.start_ids or [0],
        eos_ids=lambda vocabulary: [],
        defaults={"temperature": 0.8, "top_k": 200},
        notes=notes,
        evidence=evidence,
    )


def _recognises(checkpoint: Checkpoint) -> bool:
    # transformers' GPT-2 has the same names, with transposed matrices.
    weight = checkpoint.weights.get("transformer.h.0.attn.c_attn.weight")
    if weight is None:
        return "model_args" in checkpoint.contents and any(
            name.startswith("transformer.h.") and ".attn.c_attn." in name for name in checkpoint.weights
        )
    return weight.ndim == 2 and weight.shape[0] == 3 * weight.shape[1]


def _config(checkpoint: Checkpoint, options: LoadOptions) -> Config:
    shown = {**stored_sizes(checkpoint), "bias": "transformer.ln_f.bias" in checkpoint.weights}
    stored = {name: value for name, value in stored_settings(checkpoint, options).items() if value is not None}
    if "block_size" not in stored:
        shown["block_size"] = checkpoint.shape("transformer.wpe.weight")[0]
    overrides = refuse_fork("nanoGPT", Config.model_fields, sections(checkpoint, options), options)
    config = parse(Config, {**shown, **stored}, overrides)
    require(
        config.n_embd % config.n_head == 0, f"n_head {config.n_head} does not divide n_embd {config.n_embd}", "n_head"
    )
    return config


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    config = _config(checkpoint, options)
    positions = learned_positions(checkpoint, config.block_size)
    module, notes = assemble(
        lambda: GPT(Transformer(config, positions), config.n_embd, config.vocab_size),
        tied(checkpoint.weights, *TIED),
        options,
    )
    return with_conventions(module, checkpoint, options, config.block_size, notes)


def _reimplements(checkpoint: Checkpoint) -> Reimplementation:
    """Require nanoGPT's `model_args`: minGPT, build-nanogpt and others use its tensor names with another GELU."""
    model_args = checkpoint.contents.get("model_args")
    is_marked = isinstance(model_args, dict) and "n_head" in model_args
    return Reimplementation(
        "nanoGPT", "the tensors' names and the model_args that its trainer stores" if is_marked else None
    )


FAMILY = Family("nanogpt", _recognises, lambda *given: _config(*given).model_dump(), _build, reimplements=_reimplements)
