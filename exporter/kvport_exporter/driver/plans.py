"""Lists the ways to export a model, fastest first, and builds the starting graph of each.

1. At the full context: with a cache, with a cache and some ops recomputed, and without a cache. Each is tried with
   every trace of the model, first for a batch and then for one sequence at a time.
2. As a fixed window: every loop unrolled for the whole context, and the text padded to it.
3. The ways of step 1 at a shorter context, which ends where the model's code takes another path.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from kvport.format.manifest import Findings
from kvport_common.errors import Remedy
from kvport_exporter.capture.control_flow.merge import Diverges
from kvport_exporter.capture.reference.original import Original
from kvport_exporter.capture.reference.probe import probe
from kvport_exporter.capture.trace import OtherPath, Trace
from kvport_exporter.capture.tracer import Tracer
from kvport_exporter.driver.candidate import CACHED, Candidate, Method
from kvport_exporter.errors import (
    ExportError,
    InternalError,
    LooksAhead,
    ParityError,
    PathDiffers,
    Unsupported,
    reporting_internal_errors,
)
from kvport_exporter.ir.analysis.length import MIN_CONTEXT, invariant_until
from kvport_exporter.ir.analysis.ranges import Ranges
from kvport_exporter.ir.analysis.reads import is_causal, of_tokens, reads_of
from kvport_exporter.ir.analysis.thresholds import rounds_activations
from kvport_exporter.ir.graph import walk, walk_outside_bodies
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Concat, InputIds, Narrow
from kvport_exporter.ir.sizes import BATCH
from kvport_exporter.passes.cache.kv_cache import add_kv_cache
from kvport_exporter.passes.cache.mixing import first_mixer, flow_of, is_pairwise, works_along_tokens
from kvport_exporter.passes.cache.states import NoStateFound, add_states
from kvport_exporter.verify.inputs import chosen_tokens, coverage

MAX_WINDOW = 4096
"""The longest context that is exported as a fixed window."""


@dataclass(frozen=True)
class Plan:
    """One way to export: a trace of the model, and what is done with it."""

    method: Method
    batched: bool = True
    path: int | None = 0
    """Which of the tracer's traces is used, or None for the one with unrolled loops."""
    context: int | None = None
    """A context that is shorter than the model's own."""

    def __str__(self) -> str:
        alone = "" if self.batched or self.path is None else ", one sequence at a time"
        return f"{self.method}{alone}" + (f", up to {self.context} tokens" if self.context else "")


class _RuledOut(Unsupported):
    """The model's own behaviour rules the plan out, before any pass has run."""


class Planner:
    """Lists the plans and builds the graph of each. The caller tries them in order, and records each failure."""

    def __init__(self, original: Original, special: list[int], wants_cache: bool) -> None:
        self._original = original
        self._special = special
        self._wants_cache = wants_cache
        self._changes = probe(original)
        kinds = (True, False) if self._changes.alone is not None else (False,)
        cuts: set[Hashable] = set()
        self._tracers = {batched: Tracer(original.module, original.context, batched, cuts) for batched in kinds}
        self._traces: dict[tuple[bool, int | None], Trace | ExportError] = {}
        self.failures: dict[Plan, Exception] = {}

    def plans(self) -> Iterator[Plan]:
        """Yield every plan, fastest first. It is a generator only so that nothing is traced before it is needed."""
        yield from self._for_context(None)
        if self._original.context <= MAX_WINDOW:
            yield Plan("as a fixed window", batched=False, path=None)
        for context in self._shorter_contexts():
            yield from self._for_context(context)

    def is_promising(self, plan: Plan) -> bool:
        """Return whether the plan may still work, given how the earlier ones failed."""
        wrong_paths = {(one.path, one.context) for one in self.failures if self._has_wrong_path(one)}
        if plan.method == "as a fixed window":
            return not wrong_paths and self._may_be_causal
        if plan.method == "with a partial cache":
            return isinstance(self.failures.get(replace(plan, method="with a cache")), NoStateFound)
        if (plan.path, plan.context) in wrong_paths:
            return False
        batched = replace(plan, batched=True)
        if isinstance(self.failures.get(batched), Diverges):  # Then the first trace decides for this one too.
            batched = replace(batched, path=0)
        if isinstance(self.failures.get(batched), _RuledOut) and self._trace(batched).looped:
            return False  # Tracing a long loop again takes seconds, and the batch was not the obstacle.
        if plan.context:
            trace = self._trace_or_none(plan)
            return trace is not None and bool(trace.lengths[: plan.context + 1].any())
        return True

    def build(self, plan: Plan) -> Candidate:
        """Trace the model as the plan says. Raise Unsupported if its method cannot be right for this model."""
        candidate = self._candidate(plan)
        if plan.method == "without a cache":
            _require_all_iterations(candidate.trace)
            return self._without_cache(candidate)
        if candidate.cached and (forks := ", ".join(candidate.trace.forks)):
            raise _RuledOut(f"{forks} branches on the tokens, so a later one may change earlier logits")
        _require_incremental(candidate.findings, candidate.trace)
        if plan.method == "as a fixed window":
            _require_causal(candidate.trace)
        return candidate

    def why_not_faster(self, plan: Plan) -> Exception | None:
        """Return the failure of the fastest plan that had the same context."""
        return next((error for other, error in self.failures.items() if other.context == plan.context), None)

    def remedy(self) -> Remedy | None:
        """Return the change of options that may get past the failures of all plans, if there is one."""
        errors = self.failures.values()
        if own := next((error.remedy for error in errors if isinstance(error, ExportError) and error.remedy), None):
            return own
        has_loop = any(
            isinstance(trace, Diverges) or getattr(trace, "looped", False) for trace in self._traces.values()
        )
        if has_loop and self._may_be_causal and self._original.context > MAX_WINDOW:
            return Remedy(context=MAX_WINDOW)
        return Remedy(context="N") if has_loop or any(isinstance(error, ParityError) for error in errors) else None

    def _for_context(self, context: int | None) -> Iterator[Plan]:
        methods: tuple[Method, ...] = (*CACHED, "without a cache") if self._wants_cache else ("without a cache",)
        for method in methods:
            yield from self._for_each_trace(method, context)

    def _for_each_trace(self, method: Method, context: int | None = None) -> Iterator[Plan]:
        for batched, tracer in self._tracers.items():
            for path in range(len(tracer.traces())):
                yield Plan(method, batched, path, context)

    def _trace(self, plan: Plan) -> Trace:
        """Return the plan's trace. Each is made once, and so is each failure to make one."""
        if (key := (plan.batched, plan.path)) not in self._traces:
            tracer = self._tracers[plan.batched]
            try:
                with reporting_internal_errors():
                    self._traces[key] = tracer.fixed_window() if plan.path is None else tracer.traces()[plan.path]()
            except (Unsupported, InternalError) as error:
                self._traces[key] = error
        if isinstance(found := self._traces[key], ExportError):
            raise found
        return found

    def _trace_or_none(self, plan: Plan) -> Trace | None:
        with suppress(Unsupported, InternalError):
            return self._trace(plan)
        return None

    @property
    def _may_be_causal(self) -> bool:
        """Whether neither the probe nor a pass has found that later tokens can change earlier logits."""
        looks_ahead = any(isinstance(failure, LooksAhead) for failure in self.failures.values())
        return self._changes.findings(tolerance=0).causal and not looks_ahead

    def _has_wrong_path(self, plan: Plan) -> bool:
        """Whether the plan failed because another path of the code gives other logits, which no method mends."""
        if not isinstance(self.failures[plan], PathDiffers) or plan.method not in ("with a cache", "without a cache"):
            return False
        return not self._trace(plan).looped

    def _shorter_contexts(self) -> list[int]:
        """Choose contexts that end just before a path that some graph does not hold: the last two, and the first."""
        ends: set[int] = set()
        for trace in (trace for trace in self._traces.values() if isinstance(trace, Trace)):
            longest = coverage(trace, trace.context).context
            ends |= {longest, *(end for path in trace.others if (end := _end_before(path)) <= longest)}
        usable = sorted((end for end in ends if MIN_CONTEXT <= end < self._original.context), reverse=True)
        return list(dict.fromkeys(usable[:2] + usable[-1:]))

    def _without_cache(self, candidate: Candidate) -> Candidate:
        """Record what is proven of a graph with no cache.

        The runtime pads a text, and scores it in one pass, only if it is proven that a cache would be legal.
        """
        trace, findings = candidate.trace, candidate.findings
        is_proven = findings.incremental and not self._wants_cache and self._could_have_a_cache(trace.context)
        findings = findings.model_copy(update={"causal": self._may_be_causal, "length_independent": is_proven})
        mixes_sequences = trace.logits in flow_of(trace.logits).across
        return replace(candidate, findings=findings, batched=candidate.batched and not mixes_sequences)

    def _could_have_a_cache(self, context: int) -> bool:
        """Whether the passes prove a cache legal on some trace that stands for every length up to `context`."""
        for trace in filter(None, map(self._trace_or_none, self._for_each_trace("with a cache"))):
            if trace.lengths[: context + 1].any() and not coverage(trace, context).cut_at:
                with suppress(Unsupported):
                    add_kv_cache(add_states(trace.logits, replace(trace, context=context), rerun=True)[0], context)
                    return not trace.forks
        return False

    def _candidate(self, plan: Plan) -> Candidate:
        trace = self._trace(plan)
        wanted = plan.context or trace.context
        context, scalar = invariant_until(trace.logits, wanted) if plan.method in CACHED else (wanted, None)
        covered = coverage(trace, context)
        if covered.cut_at:
            raise _RuledOut(
                f"{covered.cut_at} takes another path past {covered.context:,} tokens, which cannot be verified"
            )
        chosen = replace(chosen_tokens(trace.logits, self._special, self._original.vocab_size), lengths=covered.lengths)
        largest = max(self._changes.later_tokens_removed, self._changes.alone or 0)
        findings = self._changes.findings(self._original.tolerance_for(largest, rounds_activations(trace.logits)))
        if plan.method in CACHED:  # The passes prove it, or name the line that reads the length.
            findings = findings.model_copy(update={"length_independent": True})
        is_whole = context == self._original.context
        return Candidate(
            trace.logits,
            replace(trace, context=context),
            plan.method,
            findings,
            chosen,
            batched=trace.logits.shape[0] == BATCH and findings.row_independent,
            unbounded=is_whole and plan.method in CACHED,
            notes=[] if is_whole else _notes_on_context(trace, context, wanted, scalar),
            proven=covered.proven + trace.proven,
            assumed=trace.assumed,
        )


def _end_before(path: OtherPath) -> int:
    """Return the last length before the path starts. If it stops after the shortest texts, its next start counts."""
    lengths = np.flatnonzero(path.lengths)
    later = lengths[lengths > MIN_CONTEXT]
    if not len(later):
        return 0
    return int(lengths[0] if path.more_iterations or later[0] == MIN_CONTEXT + 1 else later[0]) - 1


def _notes_on_context(trace: Trace, context: int, wanted: int, scalar: Node | None) -> list[str]:
    """Say why the context is shorter than the model's. `scalar` follows the length, and changes past `context`."""
    paths = [path.location for path in trace.others if path.lengths[context + 1]]
    where = "".join(f" ({location})" for location in dict.fromkeys([scalar.location] if scalar else paths))
    notes = [f"The model computes differently past {context:,} tokens{where}, so that is this file's context."]
    return [*notes, f"With --cache none, the file takes all {wanted:,} tokens."] if scalar else notes


def _require_all_iterations(trace: Trace) -> None:
    """Rule out a graph whose unrolled loop shifts or cuts the text, if a longer text takes more iterations.

    With a cache, a recurrence replaces that loop. Without one, samples on which it forgets quickly would not miss them.
    """
    longer = slice(trace.length_near(trace.context) + 1, trace.context + 1)
    if any(path.more_iterations and path.lengths[longer].any() for path in trace.others):
        for node in walk_outside_bodies(trace.logits):
            is_looped = node.data_dependent and node.loop is not None
            if is_looped and isinstance(node, Concat | Narrow) and works_along_tokens(node):
                raise Unsupported(f"the loop around {node.location} takes more iterations for a longer text")


def _require_causal(trace: Trace) -> None:
    """Require that no position reads a later one, since a fixed window pads the text."""
    ids = [node for node in walk(trace.logits) if isinstance(node, InputIds)]
    given = {node: of_tokens(trace.context, 2, Ranges()(node)) for node in ids}
    if not is_causal(reads_of(trace.logits, trace.context, given), trace.context):  # type: ignore[arg-type]
        raise Unsupported("it could not be proven that later tokens do not change earlier logits")


def _require_incremental(findings: Findings, trace: Trace) -> None:
    """Rule out a model that the probe saw reading later tokens or the length. The passes must prove the others."""
    if findings.incremental:
        return
    reason = (
        "its logits depend on the length" if findings.causal else "it is not causal: later tokens change earlier logits"
    )
    inside = flow_of(trace.logits).inside
    nodes = [node for node in walk_outside_bodies(trace.logits) if node in inside]
    mixers = [node for node in nodes if not any(map(is_pairwise, (node, *node.inputs)))]
    raise _RuledOut(f"{reason}; positions first meet at {first_mixer(mixers).location}" if mixers else reason)
