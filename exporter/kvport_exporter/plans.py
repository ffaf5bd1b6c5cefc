"""The ways to export a model, fastest first. Slower is allowed, and wrong is not."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from kvport.format.manifest import Findings
from kvport_exporter.candidate import Candidate, with_cache, without_cache
from kvport_exporter.capture.agreement import ROUNDED_TOLERANCE, TOLERANCE
from kvport_exporter.capture.original import Original, OriginalFails
from kvport_exporter.capture.probe import Changes, probe
from kvport_exporter.capture.trace import Trace
from kvport_exporter.capture.tracer import Tracer
from kvport_exporter.errors import LooksAhead, Unsupported
from kvport_exporter.ir.graph import walk_outside_bodies
from kvport_exporter.ir.sizes import BATCH
from kvport_exporter.ir.thresholds import rounds
from kvport_exporter.passes.cache.mixing import first_mixer, flow_of, is_pair
from kvport_exporter.passes.cache.regions import Unrecognised
from kvport_exporter.verify.inputs import chosen_tokens, coverage
from kvport_exporter.verify.parity import PathDiffers

MAX_WINDOW = 4096
MIN_CONTEXT = 16
"""A shorter context than this is not offered in place of the model's own."""

Traced = Callable[[], Trace]


@dataclass
class Plan:
    name: str
    build: Callable[[], Candidate]
    failure: Exception | None = None
    """Set by whoever tries the plan. It decides which plans follow."""


class Planner:
    def __init__(self, original: Original, special: list[int], wants_cache: bool) -> None:
        self._original = original
        self._special = special
        self._wants_cache = wants_cache
        self._changes = probe(original)
        kinds = (True, False) if self._changes.alone is not None else (False,)
        self._tracers = {batched: Tracer(original.module, original.context, batched) for batched in kinds}
        self._wrong_paths: set[tuple[int, int | None]] = set()
        """With a context at which another path of the code is known to give other logits."""
        self._looks_ahead = False
        self._probed = cache(self._probe_with)

    def plans(self) -> Iterator[Plan]:
        yield from self._for_context(None)
        if self._original.context <= MAX_WINDOW and not (self._wrong_paths or self._looks_ahead):
            yield Plan("as a fixed window", self._fixed_window)
        for context in self._shorter_contexts():
            yield from self._for_context(context)

    def _for_context(self, context: int | None) -> Iterator[Plan]:
        """With no `context`, the model's whole one."""
        unrecognised = []
        for path, how, traced in self._traces(context) if self._wants_cache else ():
            failure = yield from self._fused_or_not(f"with a cache{how}", partial(self._cached, traced, context, False))
            if isinstance(failure, Unrecognised):
                unrecognised.append((how, traced))
            if isinstance(failure, PathDiffers) and not (traced().looped or any(x.in_table for x in traced().others)):
                self._wrong_paths.add((path, context))
        for how, traced in unrecognised:
            build = partial(self._cached, traced, context, True)
            yield from self._fused_or_not(f"with steps that run again{how}", build)
        for path, how, traced in self._traces(context):
            failure = yield from self._fused_or_not(f"without a cache{how}", partial(self._uncached, traced, context))
            if isinstance(failure, PathDiffers) and not traced().looped:
                self._wrong_paths.add((path, context))

    def _fused_or_not(self, name: str, build: Callable[[bool], Candidate]) -> Generator[Plan, None, Exception | None]:
        yield (plan := Plan(name, partial(build, True)))
        self._looks_ahead |= isinstance(plan.failure, LooksAhead)
        if not isinstance(plan.failure, Unsupported | PathDiffers):
            yield Plan(f"{name}, unfused", partial(build, False))
        return plan.failure

    def _traces(self, context: int | None) -> Iterator[tuple[int, str, Traced]]:
        for batched, tracer in self._tracers.items():
            how = ", one sequence at a time" * (not batched) + f", up to {context} tokens" * bool(context)
            for path, traced in enumerate(tracer.traces()[: 1 if context else None]):
                if (path, context) not in self._wrong_paths:
                    yield path, how, traced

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

    def _cached(self, traced: Traced, context: int | None, rerun: bool, fuse: bool) -> Candidate:
        trace, plain = self._plain(traced(), context)
        _require_incremental(plain.findings, trace)
        return with_cache(plain, trace, rerun, fuse)

    def _uncached(self, traced: Traced, context: int | None, fuse: bool) -> Candidate:
        trace, plain = self._plain(traced(), context)
        flow = flow_of(trace.logits)
        sees_whole_text = flow.whole_text_test(
            [node for node in walk_outside_bodies(trace.logits) if node in flow.inside]
        )
        if self._looks_ahead:
            plain = replace(plain, findings=plain.findings.model_copy(update={"causal": False}))
        if sees_whole_text or any(path.in_table for path in trace.others):  # No probe could show that it never matters.
            plain = replace(plain, findings=plain.findings.model_copy(update={"length_independent": False}))
        return without_cache(replace(plain, batched=plain.batched and trace.logits not in flow.across), fuse)

    def _fixed_window(self) -> Candidate:
        trace, plain = self._plain(self._tracers[False].fixed_window(), None)
        _require_incremental(plain.findings, trace)
        return replace(without_cache(plain, fuse=True), fixed_window=True)

    def _plain(self, trace: Trace, context: int | None) -> tuple[Trace, Candidate]:
        covered = coverage(trace, context or trace.context)
        if covered.cut_at:
            raise Unsupported(
                f"{covered.cut_at} takes another path past {covered.context:,} tokens, which cannot be verified"
            )
        chosen = replace(chosen_tokens(trace.logits, self._special, self._original.vocab_size), lengths=covered.lengths)
        tolerance = ROUNDED_TOLERANCE if rounds(trace.logits) else TOLERANCE
        findings = self._probed(chosen.compared).findings(tolerance)
        notes, proven = [], list(trace.proven)
        if covered.context < self._original.context:
            places = "".join(f" ({path.place})" for path in trace.others if path.lengths[covered.context + 1])
            change = f"The model computes differently past {covered.context:,} tokens{places}"
            notes.append(f"{change}, so that is this file's context.")
        if not covered.assumed:
            proven.insert(0, f"The model's code takes the graph's steps at every length up to {covered.context:,}.")
        batched = trace.logits.shape[0] == BATCH and findings.row_independent
        plain = Candidate(trace.logits, covered.context, findings, tolerance, chosen, batched)
        plain = replace(plain, notes=notes, proven=proven, assumed=covered.assumed + trace.assumed)
        return replace(trace, context=covered.context), plain

    def _probe_with(self, compared: tuple[int, ...]) -> Changes:
        with suppress(OriginalFails):
            if compared:
                return self._changes.worst(probe(self._original, compared))
        return self._changes


def _require_incremental(findings: Findings, trace: Trace) -> None:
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
        raise Unsupported(f"{reason}; positions first meet at {first_mixer(mixers).place}" if mixers else reason)
