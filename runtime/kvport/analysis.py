"""Finds what a model expects after a prompt, and how much the prompt itself surprised it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kvport.decode.sampling import LogitsError, score
from kvport.decode.scoring import score_next
from kvport.perplexity import perplexity_of
from kvport.text.prompts import Prompt, last_ids, prompt_ids
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.model import Model


@dataclass(frozen=True)
class Prediction:
    """One of the most likely next tokens."""

    token_id: int
    token: str
    probability: float


@dataclass(frozen=True)
class ScoredToken:
    """One of the prompt's tokens, and how unexpected it was."""

    token_id: int
    token: str
    surprise: float | None
    """Minus its log-probability, in nats. None for the first token, which nothing predicts."""


@dataclass(frozen=True)
class Analysis:
    """What `analyze` found."""

    prompt_tokens: int
    analyzed_tokens: int
    """Fewer than `prompt_tokens` when only the prompt's end fits the context."""
    entropy: float
    """The entropy of the next token's distribution, in nats."""
    top_predictions: list[Prediction]
    perplexity: float | None
    tokens: list[ScoredToken] | None
    """None for a model whose scores at a position depend on what follows it."""


def analyze(model: Model, prompt: Prompt, top: int = 10) -> Analysis:
    """Find the `top` most likely tokens after the prompt, and score the prompt's own tokens.

    All figures are the model's own, before any temperature or filter.
    """
    if not isinstance(top, int) or top < 1:
        raise KvportError(f"top cannot be {top!r}: it should be a number of predictions, from 1.")
    whole = prompt_ids(prompt, model.tokenizer, model.info)
    ids = last_ids(whole, model.info.context_length, model.tokenizer, model.info)
    cache, label = model.new_cache(), model.tokenizer.label
    slot, surprises = cache.add(), list[float]()
    while model.info.findings.incremental and len(surprises) < len(ids) - 1:  # All logits at once could take gigabytes.
        surprises += [-scores.chosen for scores in score_next(cache, slot, ids, len(surprises) + 1)]
    logits = cache.extend([slot], [ids[len(slot.tokens) :]])[0][-1]
    if not np.isfinite(logits.max()):
        raise LogitsError
    best = [Prediction(token, label(token), math.exp(logprob)) for token, logprob in score(logits, 0, top).top]
    tokens = perplexity = None
    if model.info.findings.incremental:
        tokens = [ScoredToken(token, label(token), own) for token, own in zip(ids, [None, *surprises], strict=True)]
        perplexity = perplexity_of(sum(surprises), len(surprises)) if surprises else None
    return Analysis(len(whole), len(ids), _entropy(logits), best, perplexity, tokens)


def _entropy(logits: np.ndarray) -> float:
    shifted = (logits[np.isfinite(logits)] - logits.max()).astype(np.float64)
    weights = np.exp(shifted)
    return float(np.log(weights.sum()) - weights @ shifted / weights.sum())
