"""Explores data-dependent branches. The other side of each is run too, and the graph *forks* to hold both:

    if ids.max() > 9:                   %1 = Binary(kind=gt, a=..., b=9)
        x = layer(x)                    %2 = Where(condition=%1, chosen=<logits with layer>, other=<logits without>)

One side is enough if the other is a check that raises, or a shortcut, which gives the same result on every input that
takes it (`shortcuts.py`). A test whose outcome follows from its operators, such as one for NaN on finite values, is no
branch (`readback/conditions.py`).
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvport_exporter.capture.control_flow.shortcuts import are_equal_given
from kvport_exporter.capture.readback.reader import Answers, Branch, BranchId, ForcedAnswers
from kvport_exporter.capture.recorder import Run
from kvport_exporter.capture.symbolic.frames import Site, raises_at_once, was_raised_on_purpose
from kvport_exporter.capture.symbolic.value_numbering import ValueNumbering
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.ops import Where

MAX_FORKS, MAX_CHEAP_FORKS = 7, 63
"""How many times a run may fork. It is allowed more while all its sides together take few operations."""
_FEW_OPERATIONS = 30_000
MAX_OPERATIONS = 2_000_000
"""The budget of all the runs that explore the branches at one length."""
_GROUPS = 3
"""Of the many branches at one line, as for each expert, every third takes its other side in the same run."""


@dataclass
class BranchExplorer:
    """Explores the branches of one model, and keeps what its runs have shown about them."""

    numbering: ValueNumbering = field(default_factory=ValueNumbering)
    usual: dict[Site, bool] = field(default_factory=dict)
    """The answer to give first at a site whose other side has raised, or could not be taken."""
    checks: set[Site] = field(default_factory=set)
    """The sites whose other side raises whatever else holds."""
    shortcuts: set[str] = field(default_factory=set)
    never_taken: set[str] = field(default_factory=set)
    forks: dict[BranchId, str] = field(default_factory=dict)

    def explore(self, attempt: Callable[[Answers], Run]) -> Run:
        """Return a run whose logits hold for all token ids. Its guards are those of every side."""
        exploration = _Exploration(self, attempt)
        run = exploration.run({})
        run.explored_operations = exploration.operations
        return run


class _Exploration:
    """The runs that explore the branches at one length, within one budget."""

    def __init__(self, known: BranchExplorer, attempt: Callable[[Answers], Run]) -> None:
        self._known = known
        self._attempt = attempt
        self._forks = 0
        self.operations = 0

    def run(self, forced: ForcedAnswers) -> Run:
        """Run with these sides forced, and account for the other side of every other branch, earliest first."""
        run = self._past_checks(forced)
        waiting = [one for one in run.reader.branches.values() if one.branch_id not in forced] if run.logits else []
        by_site: dict[Site, list[Branch]] = defaultdict(list)
        for branch in waiting:
            by_site[branch.site].append(branch)
        proven: set[Site] = set()
        without_effect: list[Branch] = []
        for branch in waiting:
            site, asked = branch.site, by_site[branch.site]
            if site in self._known.checks or site in proven:
                continue
            if branch is asked[0] and len(asked) > 2 * _GROUPS and self._are_shortcuts(run, forced, asked):
                proven.add(site)
                continue
            # Keeping both sides is always right, so a proof that has failed for this branch is not tried again.
            if branch.branch_id in self._known.forks and (forked := self._fork(forced, branch)).logits:
                return forked
            other = self._other_side(run, forced, [branch])
            if other.error and was_raised_on_purpose(other.error):
                if raises_at_once(other.error, site):
                    self._known.usual[site] = branch.answer
                    self._known.checks.add(site)
            elif other.error:
                return other
            elif self._is_same(run, other):
                without_effect.append(branch)
            elif not self._is_shortcut(run, other, [branch]):
                return self._fork(forced, branch)
        if len(without_effect) > 1 and not self._is_same(run, self._other_side(run, forced, without_effect)):
            return self._fork(forced, without_effect[0])  # As for `a or b`, both read before.
        return run

    def _are_shortcuts(self, run: Run, forced: ForcedAnswers, branches: list[Branch]) -> bool:
        groups = [branches[first::_GROUPS] for first in range(_GROUPS)]
        return all(self._is_shortcut(run, self._other_side(run, forced, group), group) for group in groups)

    def _other_side(self, run: Run, forced: ForcedAnswers, branches: Iterable[Branch]) -> Run:
        """Run the other side of these branches, and explore those that only it meets, as after an `and`."""
        forced = forced | {branch.branch_id: not branch.answer for branch in branches}
        other = self._past_checks(forced)
        asked, asked_before = (Counter(one.site for one in side.reader.branches.values()) for side in (other, run))
        if other.error or not (new := asked - asked_before):
            return other
        forks = self._forks
        other = self.run(
            {one.branch_id: one.answer for one in other.reader.branches.values() if one.site not in new} | forced
        )
        self._forks = forks
        return other

    def _try(self, forced: ForcedAnswers) -> Run:
        run = self._attempt(Answers(self._known.numbering, forced, self._known.usual))
        self.operations += run.operations
        self._known.never_taken |= run.reader.never_taken
        if self.operations > MAX_OPERATIONS and run.reader.branches:
            *_, last = run.reader.branches.values()
            raise Unsupported(f"{last.line} branches on the tokens too often for every side to be tried")
        return run

    def _past_checks(self, forced: ForcedAnswers) -> Run:
        """Run the model. Where it raises right after a branch, take the other side and run it again."""
        run = self._try(forced)
        while run.error and was_raised_on_purpose(run.error) and run.reader.branches:
            *_, last = run.reader.branches.values()
            if last.branch_id in forced or last.site in self._known.usual:
                break
            self._known.usual[last.site] = not last.answer
            other = self._try(forced)
            if other.error and (other.operations, len(other.reader.branches)) == (
                run.operations,
                len(run.reader.branches),
            ):
                del self._known.usual[last.site]
                break
            if raises_at_once(run.error, last.site):
                self._known.checks.add(last.site)
            run = other
        return run

    def _is_same(self, run: Run, other: Run) -> bool:
        """Return whether the other side computes the very same, as one that only prints a warning does."""
        number = self._known.numbering
        if is_same := bool(run.logits and other.logits and number(run.logits) == number(other.logits)):
            _include(run, other)
        return is_same

    def _is_shortcut(self, run: Run, other: Run, branches: list[Branch]) -> bool:
        """Return whether this run's graph gives what the other's does, on every input that takes the other sides."""
        twins = [other.reader.branches.get(branch.branch_id) for branch in branches]
        answered = [
            (one, twin) for one, twin in zip(branches, twins, strict=True) if twin and twin.answer != one.answer
        ]
        if not (run.logits and other.logits) or len(answered) < len(branches):
            return False
        own = [(branch.condition, twin.answer) for branch, twin in answered]
        if not are_equal_given(run.logits, own, other.logits, [(twin.condition, twin.answer) for _, twin in answered]):
            return False
        self._known.shortcuts.add(branches[0].line)
        _include(run, other)
        return True

    def _fork(self, forced: ForcedAnswers, branch: Branch) -> Run:
        """Explore both sides of a branch, and join their logits by its condition."""
        self._forks += 1
        if self._forks > (MAX_CHEAP_FORKS if self.operations < _FEW_OPERATIONS else MAX_FORKS):
            raise Unsupported(f"{branch.line} branches on the tokens in more ways than {self._forks}")
        self._known.forks[branch.branch_id] = branch.line
        taken, other = (self.run(forced | {branch.branch_id: answer}) for answer in (True, False))
        if not (taken.logits and other.logits):
            return other if taken.logits else taken
        taken.logits = Where(branch.condition, taken.logits, other.logits).at(f"the branch at {branch.line}")
        _include(taken, other)
        taken.forks |= other.forks | {branch.line}
        return taken


def _include(run: Run, other: Run) -> None:
    run.guards.include(other.guards)
    run.looped |= other.looped
