"""Branches on the ids. The other side of each is run, and both sides stay in the graph unless it is one of these:

- a check that raises;
- a shortcut, which gives the same result on every input that takes it (`shortcuts.py`).

A test whose answer follows from its operators, such as one for NaN on finite values, is no branch (`facts.py`).
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvport_exporter.capture.control_flow.shortcuts import are_equal_given
from kvport_exporter.capture.readback.reader import Answers, Question, Told, Turn
from kvport_exporter.capture.recorder import Run
from kvport_exporter.capture.symbolic.frames import Site, raises_at_once, was_raised_on_purpose
from kvport_exporter.capture.symbolic.value_numbering import Numbering
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.ops import Where

MAX_FORKS, MAX_CHEAP_FORKS = 7, 63
"""How many times a run may fork. It is allowed more while all its sides together take few operations."""
_FEW_OPERATIONS = 30_000
MAX_OPERATIONS = 2_000_000
"""The budget of all the runs that explore the branches at one length."""
_GROUPS = 3
"""Of the many questions that one line asks, as for each expert, every third takes its other side in the same run."""


@dataclass
class Branches:
    """What the runs of one model have shown about its branches."""

    numbering: Numbering = field(default_factory=Numbering)
    usual: dict[Site, bool] = field(default_factory=dict)
    """The answer to give first at a site whose other side has raised, or could not be taken."""
    checks: set[Site] = field(default_factory=set)
    """The sites whose other side raises whatever else holds."""
    shortcuts: set[str] = field(default_factory=set)
    never_taken: set[str] = field(default_factory=set)
    forks: dict[Turn, str] = field(default_factory=dict)

    def explore(self, attempt: Callable[[Answers], Run]) -> Run:
        """A run whose logits hold for all ids. Its guards are those of every side."""
        exploration = _Exploration(self, attempt)
        run = exploration.run({})
        run.explored_operations = exploration.operations
        return run


class _Exploration:
    def __init__(self, known: Branches, attempt: Callable[[Answers], Run]) -> None:
        self._known = known
        self._attempt = attempt
        self._forks = 0
        self.operations = 0

    def run(self, told: Told) -> Run:
        """Run with these answers, and account for the other side of every other question, earliest first."""
        run = self._past_checks(told)
        waiting = [one for one in run.reader.questions.values() if one.turn not in told] if run.logits else []
        by_site: dict[Site, list[Question]] = defaultdict(list)
        for question in waiting:
            by_site[question.site].append(question)
        proven: set[Site] = set()
        without_effect: list[Question] = []
        for question in waiting:
            site, asked = question.site, by_site[question.site]
            if site in self._known.checks or site in proven:
                continue
            if question is asked[0] and len(asked) > 2 * _GROUPS and self._are_shortcuts(run, told, asked):
                proven.add(site)
                continue
            # Keeping both sides is always right, so a proof that has failed for this branch is not tried again.
            if question.turn in self._known.forks and (forked := self._fork(told, question)).logits:
                return forked
            other = self._other_side(run, told, [question])
            if other.error and was_raised_on_purpose(other.error):
                if raises_at_once(other.error, site):
                    self._known.usual[site] = question.answer
                    self._known.checks.add(site)
            elif other.error:
                return other
            elif self._is_same(run, other):
                without_effect.append(question)
            elif not self._is_shortcut(run, other, [question]):
                return self._fork(told, question)
        if len(without_effect) > 1 and not self._is_same(run, self._other_side(run, told, without_effect)):
            return self._fork(told, without_effect[0])  # As for `a or b`, both read before.
        return run

    def _are_shortcuts(self, run: Run, told: Told, questions: list[Question]) -> bool:
        groups = [questions[first::_GROUPS] for first in range(_GROUPS)]
        return all(self._is_shortcut(run, self._other_side(run, told, group), group) for group in groups)

    def _other_side(self, run: Run, told: Told, questions: Iterable[Question]) -> Run:
        """It may ask questions of its own, as the second half of an `and` does. Those are explored too."""
        told = told | {question.turn: not question.answer for question in questions}
        other = self._past_checks(told)
        asked, asked_before = (Counter(one.site for one in side.reader.questions.values()) for side in (other, run))
        if other.error or not (new := asked - asked_before):
            return other
        forks = self._forks
        other = self.run(
            {one.turn: one.answer for one in other.reader.questions.values() if one.site not in new} | told
        )
        self._forks = forks
        return other

    def _try(self, told: Told) -> Run:
        run = self._attempt(Answers(self._known.numbering, told, self._known.usual))
        self.operations += run.operations
        self._known.never_taken |= run.reader.never_taken
        if self.operations > MAX_OPERATIONS and run.reader.questions:
            *_, last = run.reader.questions.values()
            raise Unsupported(f"{last.line} branches on the tokens too often for every side to be tried")
        return run

    def _past_checks(self, told: Told) -> Run:
        """Where the model raises right after an answer, give it the other."""
        run = self._try(told)
        while run.error and was_raised_on_purpose(run.error) and run.reader.questions:
            *_, last = run.reader.questions.values()
            if last.turn in told or last.site in self._known.usual:
                break
            self._known.usual[last.site] = not last.answer
            other = self._try(told)
            if other.error and (other.operations, len(other.reader.questions)) == (
                run.operations,
                len(run.reader.questions),
            ):
                del self._known.usual[last.site]
                break
            if raises_at_once(run.error, last.site):
                self._known.checks.add(last.site)
            run = other
        return run

    def _is_same(self, run: Run, other: Run) -> bool:
        """Whether the other side computes the very same, as one that only prints a warning does."""
        number = self._known.numbering
        if is_same := bool(run.logits and other.logits and number(run.logits) == number(other.logits)):
            _include(run, other)
        return is_same

    def _is_shortcut(self, run: Run, other: Run, questions: list[Question]) -> bool:
        """Whether this run's graph gives what the other's does, on every input that takes these other sides."""
        twins = [other.reader.questions.get(question.turn) for question in questions]
        answered = [
            (one, twin) for one, twin in zip(questions, twins, strict=True) if twin and twin.answer != one.answer
        ]
        if not (run.logits and other.logits) or len(answered) < len(questions):
            return False
        own = [(question.condition, twin.answer) for question, twin in answered]
        if not are_equal_given(run.logits, own, other.logits, [(twin.condition, twin.answer) for _, twin in answered]):
            return False
        self._known.shortcuts.add(questions[0].line)
        _include(run, other)
        return True

    def _fork(self, told: Told, question: Question) -> Run:
        self._forks += 1
        if self._forks > (MAX_CHEAP_FORKS if self.operations < _FEW_OPERATIONS else MAX_FORKS):
            raise Unsupported(f"{question.line} branches on the tokens in more ways than {self._forks}")
        self._known.forks[question.turn] = question.line
        taken, other = (self.run(told | {question.turn: answer}) for answer in (True, False))
        if not (taken.logits and other.logits):
            return other if taken.logits else taken
        taken.logits = Where(question.condition, taken.logits, other.logits).at(f"the branch at {question.line}")
        _include(taken, other)
        taken.forks |= other.forks | {question.line}
        return taken


def _include(run: Run, other: Run) -> None:
    run.guards.include(other.guards)
    run.looped |= other.looped
