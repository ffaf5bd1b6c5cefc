"""Formats the report that `export`, `inspect` and `check` print."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvport.format.manifest import Facts, Quality, State

_CACHES = {
    "kv": "attention's keys and values",
    "state": "recurrent or other state, as listed below",
    "none": "the whole text is run again for each token",
}


def aligned(rows: Iterable[tuple[str, str]]) -> str:
    """Format labelled rows as two columns."""
    return "".join(f"  {label:<11} {text}\n" for label, text in rows)


def under(label: str, lines: Iterable[str]) -> list[tuple[str, str]]:
    """Make a row of each line, with the label on the first."""
    return [("" if index else label, line) for index, line in enumerate(lines)]


def summary(facts: "Facts") -> str:
    """Format what an export found: the evidence for its choices first, then the model, its cache and its accuracy."""
    size = f"{facts.parameters:,} parameters, context {facts.context_length:,}, vocabulary {facts.vocab_size:,}"
    rows = [("Model", f"{facts.family}, {size}"), ("Precision", facts.precision), ("Cache", _cache(facts))]
    rows += under("State", _states(facts))
    rows.append(("Fused", _fused(facts.fused)))
    if parity := facts.parity:
        before = "" if facts.precision == "fp32" else ", before quantization"
        error = f"largest log-probability error {parity.error:.1e} (limit {parity.tolerance:.0e})"
        rows.append(("Parity", f"{error} up to {parity.verified_length:,} tokens{before}"))
    if facts.quality:
        rows.append(("Quality", quality(facts.quality, facts.max_kl)))
    rows += under("Proven", facts.proven) + under("Assumed", facts.assumed)
    rows += under("Notes", facts.notes)
    return aligned(under("Rests on", facts.evidence) + rows)


def quality(measured: "Quality", max_kl: float, text: str = "the model's own samples") -> str:
    """Say in one line how closely the file's predictions follow the original's on `text`."""
    return (
        f"KL {measured.kl:.2g} (limit {max_kl:g}), top-1 agreement {measured.top1_agreement:.1%}, perplexity "
        f"{measured.perplexity:.2f} (original {measured.original_perplexity:.2f}), on {measured.tokens:,} tokens "
        f"of {text}"
    )


def size_of(count: int) -> str:
    """Spell a number of bytes."""
    return f"{count / 2**20:,.1f} MiB" if count >= 1 << 20 else f"{count / 1024:,.1f} KiB"


def _cache(facts: "Facts") -> str:
    if facts.cache_reason is None:
        return f"{facts.cache} ({_CACHES[facts.cache]})"
    return f"{facts.cache}{', and a fixed window' if facts.fixed_window else ''}: {facts.cache_reason}"


def _states(facts: "Facts") -> list[str]:
    """Describe one sequence's state, grouped by the line of the model's code that needs it."""
    groups: dict[tuple[str, str | None], list[State]] = {}
    for state in facts.states:
        groups.setdefault((state.kind, state.origin), []).append(state)
    lines = []
    for (kind, origin), states in groups.items():
        size = size_of(sum(state.nbytes(1) for state in states))
        growth = f"grows by {size} per token" if states[0].grows else f"{kind}, fixed at {size}"
        lines.append(f"{growth} ({_count(len(states), 'tensor')}{f', {origin}' if origin else ''})")
    if facts.unbounded:
        lines.append("none of it grows, so a text may go on past the context")
    return lines


def _fused(counts: dict[str, int]) -> str:
    fused = counts.get("attention", 0)
    parts = []
    if every := fused + counts.get("attention_unfused", 0):
        details = f"{counts.get('packed_qkv', 0)} with packed QKV, {counts.get('rotary', 0)} with RoPE"
        parts.append(f"{fused} of {_count(every, 'attention layer')} ({details})")
    nouns = {"experts": "mixture-of-experts layer", "norms": "norm", "activations": "activation"}
    parts += [_count(counts[kind], noun) for kind, noun in nouns.items() if counts.get(kind)]
    return ", ".join(parts) or "nothing"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
