"""The data types of a trial, and the runner that keeps trials within a budget of steps."""

import dataclasses
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import pandas as pd

from keras_init_plus.numerics.baselines import compute_gain
from keras_init_plus.types.score import Score

#: One loss is measurably lower by this fraction of the other, or by the second of the reference.
MARGIN_OF_LOSS, MARGIN_OF_REFERENCE = 0.1, 0.04
#: The least margin, as a fraction of the reference loss.
MIN_MARGIN = 0.002
#: The margins hold for trials of up to this many steps. Longer ones are less noisy.
MARGIN_STEP_COUNT = 40
#: A trial is scored in one forward pass for this many of its steps: a tenth of their time.
STEPS_PER_SCORING_PASS = 4


@dataclass(frozen=True)
class Candidate:
    """Fixes, and the peak learning rate; None for the optimizer's own."""

    fixes: tuple[Any, ...] = ()
    learning_rate: float | None = None


class TrialStatus(enum.StrEnum):
    """How a trial ended."""

    COMPLETED = "completed"
    #: The loss grew or was not finite, which is evidence against the candidate.
    DIVERGED = "diverged"
    #: An exception was raised, which says nothing about the learning rate.
    FAILED = "failed"


@dataclass(frozen=True)
class TrialResult:
    """The result of training a candidate for `step_count` steps. What is not known is NaN."""

    candidate: Candidate
    step_count: int
    status: TrialStatus
    #: On the validation data. Infinite unless the trial completed.
    loss: float = math.inf
    #: The loss of a constant prediction on the validation data.
    baseline_loss: float = math.nan
    #: The loss of not learning: `compute_baseline_loss`, or else that of the given model.
    reference_loss: float = math.nan
    #: The peak learning rate, and the factor for the optimizer's schedule if the trial kept that.
    learning_rate: float = math.nan
    schedule_factor: float | None = None
    #: The training loss of each step that ran.
    training_losses: tuple[float, ...] = ()
    #: As `loss`, if the moving averages did not lag behind the weights.
    loss_without_lag: float = math.nan
    #: The full score without that lag. None unless the trial completed.
    score: Score | None = None
    #: The median kernel's change, relative to its initial size.
    relative_weight_change: float = math.nan
    #: Whether the outputs have become the same for every example.
    has_collapsed: bool = False
    #: Whether the model beats a constant predictor in loss or in accuracy.
    beats_constant: bool = False
    #: Why it did not complete.
    note: str = ""
    error: Exception | None = None

    @property
    def gain(self) -> float:
        """0 for a model that has not learned, and 1 for a loss of zero."""
        return compute_gain(self.loss, self.reference_loss)


class Evaluator(Protocol):
    """Trains candidates. A longer trial of a candidate starts with the steps of a shorter one."""

    def evaluate(self, candidate: Candidate, step_count: int) -> TrialResult:
        """Return the result after `step_count` steps."""

    def get_resumable_step_count(self, candidate: Candidate) -> int:
        """Return how many steps of `candidate` the next `evaluate` need not repeat."""


class StepBudget:
    """The training steps that all trials together may take."""

    def __init__(self, max_steps: int, on_spend: Callable[[int], None] = lambda _: None) -> None:
        self.max_steps, self.remaining, self._on_spend = max_steps, max_steps, on_spend

    def spend(self, step_count: int) -> None:
        """Subtract `step_count`, and pass the total spent to `on_spend`."""
        self.remaining -= step_count
        self._on_spend(self.max_steps - self.remaining)


class TrialRunner:
    """Runs each trial once, and none that the budget does not cover."""

    def __init__(self, evaluator: Evaluator, budget: StepBudget) -> None:
        self._evaluator, self.budget = evaluator, budget
        self._results: dict[tuple[Candidate, int], TrialResult] = {}
        #: The trials that trained. A resumed one replaces its shorter predecessor.
        self.history: list[TrialResult] = []

    def get_results(self, step_count: int) -> list[TrialResult]:
        """Return the results so far of this length."""
        return [result for (_, count), result in self._results.items() if count == step_count]

    def get_cost(self, candidate: Candidate, step_count: int) -> int:
        """Return the most steps that `run` would spend."""
        if self.find_result(candidate, step_count) is not None:
            return 0
        resumable = self._evaluator.get_resumable_step_count(candidate)
        return step_count - (resumable if resumable <= step_count else 0)

    def find_result(self, candidate: Candidate, step_count: int) -> TrialResult | None:
        """Return a known result. A trial that did not complete would end the same if longer."""
        if (result := self._results.get((candidate, step_count))) is not None:
            return result
        for (other, count), result in self._results.items():
            is_incomplete = result.status is not TrialStatus.COMPLETED
            if other == candidate and 0 < count < step_count and is_incomplete:
                return dataclasses.replace(result, step_count=step_count)
        return None

    def run(self, candidate: Candidate, step_count: int, reserve: int = 0) -> TrialResult | None:
        """Return the result, or None if the trial would leave fewer than `reserve` steps."""
        if (result := self.find_result(candidate, step_count)) is not None:
            return result
        cost = self.get_cost(candidate, step_count)
        if cost and cost > self.budget.remaining - reserve:
            return None
        try:
            result = self._evaluator.evaluate(candidate, step_count)
        except Exception as error:
            note = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            result = TrialResult(candidate, step_count, TrialStatus.FAILED, note=note, error=error)
        self._results[candidate, step_count] = result
        if cost < step_count:
            self.history.pop()
        if step_count:
            self.history.append(result)
        if result.status is TrialStatus.DIVERGED:  # it stopped early
            cost = min(cost, max(1, len(result.training_losses) - (step_count - cost)))
        self.budget.spend(cost)
        return result

    def raise_if_all_failed(self) -> None:
        """Raise the first trial's exception if every trial raised one."""
        errors = [result.error for result in self.history]
        if errors and errors[0] is not None and None not in errors:
            raise errors[0]


def tabulate_trials(trials: list[TrialResult]) -> pd.DataFrame:
    """Return a frame with a row for each trial."""
    rows = [
        (
            "; ".join(fix.description for fix in trial.candidate.fixes),
            trial.candidate.learning_rate or trial.learning_rate,
            len(trial.training_losses),
            trial.loss,
            str(trial.status),
            trial.note,
        )
        for trial in trials
    ]
    return pd.DataFrame(rows, columns=["changes", "rate", "steps", "loss", "status", "note"])


def is_better(result: TrialResult, other: TrialResult) -> bool:
    """Return whether `result` has a measurably lower loss than `other`.

    Both must have the same length, or one must be a model that was not trained further.
    """
    if result.step_count != other.step_count and result.step_count and other.step_count:
        raise ValueError(
            f"Trials of {result.step_count} and {other.step_count} steps are not comparable."
        )
    if TrialStatus.FAILED in (result.status, other.status):
        return False
    if other.loss == math.inf:
        return result.loss < math.inf
    reference = abs(result.reference_loss) if math.isfinite(result.reference_loss) else 0.0
    margin = min(MARGIN_OF_LOSS * abs(other.loss), MARGIN_OF_REFERENCE * reference or math.inf)
    margin /= math.sqrt(max(1, min(result.step_count, other.step_count) / MARGIN_STEP_COUNT))
    return result.loss < other.loss - max(margin, MIN_MARGIN * reference)
