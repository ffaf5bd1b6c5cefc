"""Branches on the ids. Each is a check that raises, a shortcut that can be left out, or a fork with both sides kept."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from kvport_exporter.capture.facts import Numbering, facts, given
from kvport_exporter.capture.frames import was_raised_on_purpose
from kvport_exporter.capture.reading import Answers, Question
from kvport_exporter.capture.recorder import Run
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.graph import region
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Where, kind_of
from kvport_exporter.ir.real_parts import without_complex

MAX_FORKS = 7
MAX_TRIES = 32

Told = dict[int, bool]


@dataclass
class Branches:
    """What the runs of one model have shown about its branches."""

    numbering: Numbering = field(default_factory=Numbering)
    settled: dict[Hashable, bool] = field(default_factory=dict)
    """The answer to give at a site whose other side raises, or is for NaN."""
    shortcuts: set[str] = field(default_factory=set)
    sampled: set[str] = field(default_factory=set)
    """Lines that asked so often that only some of their questions were tried."""
    assumed_finite: set[str] = field(default_factory=set)
    assumed_inexact: set[str] = field(default_factory=set)
    forks: set[str] = field(default_factory=set)

    def explore(self, attempt: Callable[[Answers], Run]) -> Run:
        """A run whose logits hold for all ids. Its guards are those of every side."""
        return _Exploration(self, attempt).run({})


class _Exploration:
    def __init__(self, known: Branches, attempt: Callable[[Answers], Run]) -> None:
        self._known = known
        self._attempt = attempt
        self._forks = 0

    def run(self, told: Told) -> Run:
        run = self._past_checks(told)
        questions = [one for one in run.reader.questions.values() if self._is_open(one, told)]
        for question in self._to_try(questions) if run.logits else ():
            if question.site in self._known.settled:
                continue
            other = self._other_side(run, told | {question.key: not question.answer})
            if other.error and was_raised_on_purpose(other.error):
                self._known.settled[question.site] = question.answer
            elif other.error:
                return other
            elif self._is_shortcut(run, other, question):
                _include(run, other)
            elif (finite := _answer_if_finite(question.condition)) is not None:
                self._known.settled[question.site] = finite
                self._known.assumed_finite.add(question.line)
                return self.run(told)
            elif question.in_loop and _needs_exact_values(question):
                self._known.settled[question.site] = question.answer
                self._known.assumed_inexact.add(question.line)
            else:
                return self._fork(told, question)
        return run

    def _other_side(self, run: Run, told: Told) -> Run:
        """It may ask questions of its own, as the second half of an `and` does. Those are explored too."""
        other = self._past_checks(told)
        asked, asked_before = (Counter(one.site for one in side.reader.questions.values()) for side in (other, run))
        if other.error or not asked - asked_before:
            return other
        forks = self._forks
        other = self.run({key: one.answer for key, one in run.reader.questions.items()} | told)
        self._forks = forks
        return other

    def _to_try(self, questions: list[Question]) -> list[Question]:
        """Each try is a whole run. Of very many questions, a few from each line stand for the rest."""
        if len(questions) <= MAX_TRIES:
            return questions
        by_line = [[one for one in questions if one.line == line] for line in {one.line for one in questions}]
        self._known.sampled.update(asked[0].line for asked in by_line if len(asked) > 3)
        chosen = {asked[place].key for asked in by_line for place in (0, len(asked) // 2, -1)}
        return [one for one in questions if one.key in chosen]

    def _is_open(self, question: Question, told: Told) -> bool:
        return question.key not in told and question.site not in self._known.settled

    def _try(self, told: Told) -> Run:
        return self._attempt(Answers(self._known.numbering, told, self._known.settled))

    def _past_checks(self, told: Told) -> Run:
        """Where the model raises right after an answer, give it the other."""
        run = self._try(told)
        while run.error and was_raised_on_purpose(run.error) and run.reader.questions:
            *_, last = run.reader.questions.values()
            if not self._is_open(last, told):
                break
            self._known.settled[last.site] = not last.answer
            other = self._try(told)
            if (
                other.error
                and other.operations == run.operations
                and other.reader.questions.keys() == run.reader.questions.keys()
            ):
                del self._known.settled[last.site]
                break
            run = other
        return run

    def _is_shortcut(self, run: Run, other: Run, question: Question) -> bool:
        """Whether this run's graph gives what the other's does, on every input that takes the other side."""
        assert run.logits and other.logits
        number = self._known.numbering
        if number(run.logits) == number(other.logits):  # A warning, say.
            return True
        full = given(without_complex(run.logits), question.condition, not question.answer)
        short = given(
            without_complex(other.logits), other.reader.questions[question.key].condition, not question.answer
        )
        if is_shortcut := number(full) == number(short):
            self._known.shortcuts.add(question.line)
        return is_shortcut

    def _fork(self, told: Told, question: Question) -> Run:
        self._forks += 1
        if self._forks > MAX_FORKS:
            raise Unsupported(f"{question.line} branches on the tokens in more ways than {MAX_FORKS + 1}")
        self._known.forks.add(question.line)
        taken, other = (self.run(told | {question.key: answer}) for answer in (True, False))
        if not (taken.logits and other.logits):
            return other if taken.logits else taken
        condition = taken.reader.questions[question.key].condition
        taken.logits = Where(condition, taken.logits, other.logits).at(f"the branch at {question.line}")
        _include(taken, other)
        return taken


def _include(run: Run, other: Run) -> None:
    run.guards.holds &= other.guards.holds
    run.guards.exact &= other.guards.exact
    run.guards.lines += other.guards.lines
    run.guards.escapes |= other.guards.escapes
    run.looped |= other.looped


def _needs_exact_values(question: Question) -> bool:
    """Whether the other side is for floats that all equal one number, as a state's do before the first turn."""
    other = not question.answer
    return any(
        node.dtype.is_floating_point and low == high for node, low, high in facts(question.condition, other, other)
    )


def _answer_if_finite(condition: Node) -> bool | None:
    """For a condition that only looks for NaN and infinities."""
    tests = ("isnan", "isinf")
    _, sources = region(condition, lambda node: node.dependent and bool(node.inputs) and kind_of(node) not in tests)
    if not all(kind_of(source) in tests for source in sources if source.dependent):
        return None
    for answer in (False, True):
        if any(kind_of(fact.node) in tests and fact.high == 0 for fact in facts(condition, answer, answer)):
            return answer
    return None
