"""An exported model's facts, for people."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvport.format.manifest import Facts, Quality, State


def aligned(rows: Iterable[tuple[str, str]]) -> str:
    return "".join(f"  {label:<11} {text}\n" for label, text in rows)


def summary(facts: "Facts") -> str:
    size = f"{facts.parameters:,} parameters, context {facts.context_length:,}, vocabulary {facts.vocab_size:,}"
    rows = [("Model", f"{facts.family}, {size}"), ("Precision", facts.precision), ("Cache", _cache(facts))]
    rows += [("State", line) for line in _states(facts)]
    rows.append(("Fused", _fused(facts.fused)))
    if parity := facts.parity:
        before = "" if facts.precision == "fp32" else ", before quantization"
        error = f"largest log-probability error {parity.error:.1e} (limit {parity.tolerance:.0e})"
        rows.append(("Parity", f"{error} up to {parity.verified_length:,} tokens{before}"))
    if facts.quality:
        rows.append(("Quality", quality(facts.quality, facts.max_kl)))
    rows += [*(("Proven", line) for line in facts.proven), *(("Assumed", line) for line in facts.assumed)]
    rows += [("Note", note) for note in facts.notes]
    return aligned([*(("Rests on", sentence) for sentence in facts.evidence), *rows])


def quality(measured: "Quality", max_kl: float, text: str = "the model's own samples") -> str:
    return (
        f"KL {measured.kl:.2g} (limit {max_kl:g}), top-1 agreement {measured.top1_agreement:.1%}, perplexity "
        f"{measured.perplexity:.2f} against {measured.original_perplexity:.2f}, on {measured.tokens:,} tokens "
        f"of {text}"
    )


def _cache(facts: "Facts") -> str:
    window = ", and a fixed window" if facts.fixed_window else ""
    return facts.cache if facts.cache_reason is None else f"{facts.cache}{window}: {facts.cache_reason}"


def _states(facts: "Facts") -> list[str]:
    """What one sequence holds, by the line of the model's code that needs it."""
    groups: dict[tuple[str, str | None], list[State]] = {}
    for state in facts.states:
        groups.setdefault((state.kind, state.origin), []).append(state)
    lines = []
    for (kind, origin), states in groups.items():
        size = _bytes(sum(state.nbytes(1) for state in states))
        growth = f"grows by {size} a token" if states[0].grows else f"{kind}, fixed at {size}"
        lines.append(f"{growth} ({len(states)} tensor{'s' * (len(states) > 1)}{f', {origin}' if origin else ''})")
    if facts.unbounded:
        lines.append("none of it grows, so a text may go on past the context")
    return lines


def _bytes(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 1 << 20 else f"{count / 1024:,.1f} KiB"


def _fused(counts: dict[str, int]) -> str:
    fused, every = counts.get("attention", 0), counts.get("attention", 0) + counts.get("attention_unfused", 0)
    inside = f"{counts.get('packed_qkv', 0)} with packed QKV, {counts.get('rotary', 0)} with rotary"
    attention = [f"{fused} of {every} attentions ({inside})"] if every else []
    experts = [f"{counts['experts']} mixtures of experts"] if counts.get("experts") else []
    return ", ".join([*attention, *experts, *(f"{counts.get(kind, 0)} {kind}" for kind in ("norms", "activations"))])
