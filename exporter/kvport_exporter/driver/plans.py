"""The ways to export a model, fastest first. Slower is allowed, and wrong is not."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from kvport.format.manifest import Findings
from kvport_exporter.capture.reference.original import Original
from kvport_exporter.capture.reference.probe import probe
from kvport_exporter.capture.trace import Trace
from kvport_exporter.capture.tracer import Tracer
from kvport_exporter.driver.candidate import Candidate, Method
from kvport_exporter.errors import LooksAhead, PathDiffers, Unsupported
from kvport_exporter.ir.analysis.length import MIN_CONTEXT, invariant_until
from kvport_exporter.ir.analysis.ranges import Ranges
from kvport_exporter.ir.analysis.reads import is_causal, of_tokens, reads_of
from kvport_exporter.ir.analysis.thresholds import rounds_activations
from kvport_exporter.ir.graph import walk, walk_outside_bodies
from kvport_exporter.ir.ops import InputIds
from kvport_exporter.ir.sizes import BATCH
from kvport_exporter.passes.cache.kv_cache import add_kv_cache
from kvport_exporter.passes.cache.mixing import first_mixer, flow_of, is_pair
from kvport_exporter.passes.cache.states import NoStateFound, add_states
from kvport_exporter.verify.inputs import chosen_tokens, coverage

MAX_WINDOW = 4096
_CACHED: tuple[Method, ...] = ("with a cache", "with steps that run again")


@dataclass(frozen=True)
class Plan:
    """One way to export: a trace of the model, and what is done with it."""

    method: Method
    traced: Callable[[], Trace]
    batched: bool = True
    path: int = 0
    """Which of the tracer's traces this is. Batched or not, the same number stands for the same path of the code."""
    context: int | None = None
    """A shorter one than the model's own."""

    def __str__(self) -> str:
        alone = "" if self.batched else ", one sequence at a time"
        return f"{self.method}{alone}" + (f", up to {self.context} tokens" if self.context else "")


class Planner:
    """Lists the plans, and builds the graph of each. The caller tries them in order, and notes each failure."""

    def __init__(self, original: Original, special: list[int], wants_cache: bool) -> None:
        self._original = original
        self._special = special
        self._wants_cache = wants_cache
        self._changes = probe(original)
        kinds = (True, False) if self._changes.alone is not None else (False,)
        self._tracers = {batched: Tracer(original.module, original.context, batched) for batched in kinds}
        self.failures: dict[Plan, Exception] = {}

    def plans(self) -> Iterator[Plan]:
        """Yield every plan, fastest first. It is a generator only so that nothing is traced before it is needed."""
        yield from self._for_context(None)
        if self._original.context <= MAX_WINDOW:
            yield Plan("as a fixed window", self._tracers[False].fixed_window)
        for context in self._shorter_contexts():
            yield from self._for_context(context)

    def is_promising(self, plan: Plan) -> bool:
        """Whether the plan may still work, given how the earlier ones failed."""
        wrong_paths = {(one.path, one.context) for one in self.failures if self._has_wrong_path(one)}
        if plan.method == "as a fixed window":
            return not wrong_paths and not self._looks_ahead
        if plan.method == "with steps that run again":
            return isinstance(self.failures.get(replace(plan, method="with a cache")), NoStateFound)
        return (plan.path, plan.context) not in wrong_paths

    def build(self, plan: Plan) -> Candidate:
        """Trace the model as the plan says. Raises Unsupported if its method cannot be right for this model."""
        candidate = self._traced(plan)
        if plan.method == "without a cache":
            return self._without_cache(candidate)
        _require_incremental(candidate.findings, candidate.trace)
        if plan.method == "as a fixed window":
            _require_causal(candidate.trace)
        return candidate

    def _for_context(self, context: int | None) -> Iterator[Plan]:
        methods: tuple[Method, ...] = (*_CACHED, "without a cache") if self._wants_cache else ("without a cache",)
        for method in methods:
            for batched, tracer in self._tracers.items():
                for path, traced in enumerate(tracer.traces()[: 1 if context else None]):
                    yield Plan(method, traced, batched, path, context)

    @property
    def _looks_ahead(self) -> bool:
        return any(isinstance(failure, LooksAhead) for failure in self.failures.values())

    def _has_wrong_path(self, plan: Plan) -> bool:
        """Whether the plan failed because another path of the code gives other logits, which no method mends."""
        if not isinstance(self.failures[plan], PathDiffers) or plan.method not in ("with a cache", "without a cache"):
            return False
        return not plan.traced().looped

    def _shorter_contexts(self) -> list[int]:
        """Each ends before a path that the graph of short prompts does not hold: the last two, and the first."""
        for tracer in self._tracers.values():
            with suppress(Unsupported):
                trace = tracer.traces()[0]()
                ends = {
                    int(np.argmax(path.lengths)) - 1 for path in trace.others if path.lengths[MIN_CONTEXT + 1 :].any()
                }
                longest = coverage(trace, trace.context).context
                usable = sorted(
                    (end for end in {*ends, longest} if MIN_CONTEXT <= end <= longest and end < self._original.context),
                    reverse=True,
                )
                return list(dict.fromkeys(usable[:2] + usable[-1:]))
        return []

    def _without_cache(self, candidate: Candidate) -> Candidate:
        """The runtime scores and pads a text in one pass only if it is proven that a cache would be legal."""
        trace, findings = candidate.trace, candidate.findings
        is_proven = findings.incremental and not self._wants_cache and self._could_have_a_cache(trace.context)
        findings = findings.model_copy(
            update={"causal": findings.causal and not self._looks_ahead, "length_independent": is_proven}
        )
        return replace(
            candidate, findings=findings, batched=candidate.batched and trace.logits not in flow_of(trace.logits).across
        )

    def _could_have_a_cache(self, context: int) -> bool:
        for traced in (traced for tracer in self._tracers.values() for traced in tracer.traces()):
            with suppress(Unsupported):
                trace = replace(traced(), context=context)
                add_kv_cache(add_states(trace.logits, trace, rerun=True)[0], context)
                return not trace.forks
        return False

    def _traced(self, plan: Plan) -> Candidate:
        trace = plan.traced()
        context, number = plan.context or trace.context, None
        if plan.method in _CACHED:
            context, number = invariant_until(trace.logits, context)
        covered = coverage(trace, context)
        if covered.cut_at:
            raise Unsupported(
                f"{covered.cut_at} takes another path past {covered.context:,} tokens, which cannot be verified"
            )
        chosen = replace(chosen_tokens(trace.logits, self._special, self._original.vocab_size), lengths=covered.lengths)
        changes = self._changes
        largest = max(changes.later_tokens_removed, changes.alone or 0)
        findings = changes.findings(self._original.tolerance_for(largest, rounds_activations(trace.logits)))
        if plan.method in _CACHED:  # The passes prove it, or name the line that reads the length.
            findings = findings.model_copy(update={"length_independent": True})
        notes, proven = [], covered.proven + trace.proven
        is_whole = covered.context == self._original.context
        if not is_whole:
            places = "".join(f" ({path.location})" for path in trace.others if path.lengths[covered.context + 1])
            places = f" ({number.location})" if number and covered.context == context else places
            change = f"The model computes differently past {covered.context:,} tokens{places}"
            notes.append(f"{change}, so that is this file's context.")
            if number and covered.context == context:
                notes.append(f"With --cache none, the file takes all {plan.context or trace.context:,} tokens.")
        return Candidate(
            trace.logits,
            replace(trace, context=covered.context),
            plan.method,
            findings,
            chosen,
            batched=trace.logits.shape[0] == BATCH and findings.row_independent,
            unbounded=is_whole and plan.method in _CACHED,
            notes=notes,
            proven=proven,
            assumed=trace.assumed,
        )


def _require_causal(trace: Trace) -> None:
    """A fixed window pads the text, which must not change the logits of its tokens."""
    given = {
        node: of_tokens(trace.context, 2, Ranges()(node)) for node in walk(trace.logits) if isinstance(node, InputIds)
    }
    if not is_causal(reads_of(trace.logits, trace.context, given), trace.context):  # type: ignore[arg-type]
        raise Unsupported("it could not be proven that later tokens do not change earlier logits")


def _require_incremental(findings: Findings, trace: Trace) -> None:
    """Rules out early what cannot have a cache. For the rest, the passes that add it must prove it legal."""
    if trace.forks:
        raise Unsupported(f"{', '.join(trace.forks)} branches on the tokens, so a later one may change earlier logits")
    if not findings.incremental:
        reason = (
            "its logits depend on the length"
            if findings.causal
            else "it is not causal: later tokens change earlier logits"
        )
        inside = flow_of(trace.logits).inside
        mixers = [
            node
            for node in walk_outside_bodies(trace.logits)
            if node in inside and not any(map(is_pair, (node, *node.inputs)))
        ]
        raise Unsupported(f"{reason}; positions first meet at {first_mixer(mixers).location}" if mixers else reason)
