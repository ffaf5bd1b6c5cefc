"""What a model expects after a prompt, and how much the prompt itself surprised it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kvport.decode.sampling import score
from kvport.perplexity import perplexity_of
from kvport.text.prompts import Prompt, last_ids, prompt_ids
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.model import Model


@dataclass(frozen=True)
class Prediction:
    token_id: int
    token: str
    probability: float


@dataclass(frozen=True)
class ScoredToken:
    token_id: int
    token: str
    surprise: float | None
    """Minus its log-probability, in nats. None for the first token, which nothing predicts."""


@dataclass(frozen=True)
class Analysis:
    prompt_tokens: int
    analyzed_tokens: int
    """Fewer than `prompt_tokens` when only the prompt's end fits the context."""
    entropy: float
    """Of the next token, in nats."""
    top_predictions: list[Prediction]
    perplexity: float | None
    tokens: list[ScoredToken] | None
    """None for a model whose scores at a position depend on what follows it."""


def analyze(model: Model, prompt: Prompt, top: int = 10) -> Analysis:
    """All figures are the model's own, before any temperature or filter."""
    if not isinstance(top, int) or top < 1:
        raise KvportError(f"top cannot be {top!r}: it should be a number of predictions, from 1.")
    whole = prompt_ids(prompt, model.tokenizer, model.info)
    ids = last_ids(whole, model.info.context_length, model.tokenizer, model.info)
    logits, label = model.logits(ids), model.tokenizer.label
    best = [Prediction(token, label(token), math.exp(logprob)) for token, logprob in score(logits[-1], 0, top).top]
    tokens = perplexity = None
    if model.info.findings.incremental:
        surprises = [-score(own, token, 0).chosen for own, token in zip(logits, ids[1:], strict=False)]
        tokens = [ScoredToken(token, label(token), own) for token, own in zip(ids, [None, *surprises], strict=True)]
        perplexity = perplexity_of(sum(surprises), len(surprises)) if surprises else None
    return Analysis(len(whole), len(ids), _entropy(logits[-1]), best, perplexity, tokens)


def _entropy(logits: np.ndarray) -> float:
    shifted = (logits[np.isfinite(logits)] - logits.max()).astype(np.float64)
    weights = np.exp(shifted)
    return float(np.log(weights.sum()) - weights @ shifted / weights.sum())
