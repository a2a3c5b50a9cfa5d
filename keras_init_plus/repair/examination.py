"""Train the given model briefly and diagnose it, for `mend` and `assert_trainable`."""

import functools
import math

from keras_init_plus.diagnostics import progress
from keras_init_plus.diagnostics.rule import OUTCOMES
from keras_init_plus.measurement.scoring import ValidationScorer
from keras_init_plus.repair import experiments
from keras_init_plus.repair.advice import needs_user_edit
from keras_init_plus.repair.apply import apply_fix
from keras_init_plus.repair.diagnoser import BaselineDiagnoser, TrialDiagnoser
from keras_init_plus.repair.search import BASELINE, SearchConfig, has_regressed
from keras_init_plus.state.fit_record import get_fit_record
from keras_init_plus.state.snapshot import ModelSnapshot
from keras_init_plus.tuning.evaluator import TrialEvaluator
from keras_init_plus.tuning.trial_data import TrialData
from keras_init_plus.tuning.trials import (
    STEPS_PER_SCORING_PASS,
    StepBudget,
    TrialResult,
    TrialRunner,
    TrialStatus,
)
from keras_init_plus.types.finding import Finding
from keras_init_plus.types.fixes import MEND

#: `max_steps` covers this many short trials, and is at least `MIN_MAX_STEPS`.
SHORT_TRIAL_COUNT, MIN_MAX_STEPS = 15, 60
#: From this gain on, a model without findings learns.
MIN_GAIN = 0.1


class Examination:
    """Trains the given model until an error shows. That leaves the model to be restored.

    With `uses_whole_budget`, a model that learns slowly gets more steps.

    Attributes:
        baseline: The longest trial.
        findings: Its findings, and those of the model's last monitored fit that need an edit.
        located: The finding of the experiments, which run only if no rule explains a failure.
        is_learning: Whether it shows no error and gains enough over a constant predictor.
    """

    def __init__(
        self,
        snapshot: ModelSnapshot,
        data: TrialData,
        budget: StepBudget,
        *,
        uses_whole_budget: bool = False,
    ) -> None:
        record = get_fit_record(snapshot.model)
        self.fit_findings = record.findings if record is not None and record.is_current() else ()
        apply = functools.partial(apply_fix, x=data.x, y=data.y)
        self.evaluator = TrialEvaluator(snapshot, data, apply)
        self.diagnoser = TrialDiagnoser(self.evaluator, data)
        baseline_diagnoser = BaselineDiagnoser(self.diagnoser)
        self.initial_findings = self.diagnoser.diagnose_initial_state(BASELINE)
        short = budget.max_steps // SHORT_TRIAL_COUNT
        self.evaluator.scorer = ValidationScorer(
            self.evaluator.get_probe(),
            data.validation,
            is_unseen=data.is_split,
            replaces_losses=any(each.kind == "bad_targets" for each in self.initial_findings),
            max_pass_count=short // STEPS_PER_SCORING_PASS,
        )
        self.runner = TrialRunner(self.evaluator, budget)
        # Trials that are longer than the fit would favor what only pays after its end.
        third = max(
            self.evaluator.max_step_count / SearchConfig.long_trial_ratio, progress.MIN_STEP_COUNT
        )
        self.config = SearchConfig(math.ceil(min(short, third)))
        self.untrained = self.baseline = self._run_baseline(0)
        self.located: Finding | None = None
        self._trials: list[TrialResult] = []
        self.findings, self.is_learning = self.initial_findings, False
        self._train_baseline(baseline_diagnoser, uses_whole_budget)
        self._complete_findings(baseline_diagnoser)
        baseline_diagnoser.auditor.probe.clear_weight_history()

    def _train_baseline(self, diagnoser: BaselineDiagnoser, uses_whole_budget: bool) -> None:
        short, max_steps = self.config.short_step_count, self.runner.budget.max_steps
        step_counts, fit_length = list(self.config.step_counts), self.evaluator.max_step_count
        while step_counts and self._extend_baseline(diagnoser, step_counts.pop(0)):
            step_count = self.baseline.step_count + short
            # A fit that `max_steps` covers is followed to its end, where overfitting shows.
            is_due = fit_length <= max_steps if self.is_learning else uses_whole_budget
            if not step_counts and is_due and step_count <= min(fit_length, max_steps - short):
                step_counts.append(step_count)

    def _complete_findings(self, diagnoser: BaselineDiagnoser) -> None:
        """Add the last monitored fit's findings, and locate a failure that none explains."""
        kinds = {each.kind for each in self.findings}
        self.findings = self.findings + [
            each for each in self.fit_findings if needs_user_edit(each) and each.kind not in kinds
        ]
        is_explained = any(map(_explains_failure, self.findings))
        if not (self.is_learning or is_explained) and self.baseline.score is not None:
            self.located = experiments.locate_fault(
                self.diagnoser, diagnoser, self.runner, self.baseline, self.config.short_step_count
            )
            symptoms = ("not_learning", "generalization_gap", "label_mismatch")
            self.findings = [each for each in self.findings if each.kind not in symptoms]
            # Experiments that found only the symptom rank below a rule's more specific finding.
            index = len(self.findings) if self.located.kind == "not_learning" else 0
            self.findings.insert(index, self.located)

    def _run_baseline(self, step_count: int) -> TrialResult:
        trial = self.runner.run(BASELINE, step_count)
        assert trial is not None  # the budget covers it
        return trial

    def _extend_baseline(self, diagnoser: BaselineDiagnoser, step_count: int) -> bool:
        """Continue the trial. Return whether it has completed without an error."""
        self.baseline, self.is_learning = self._run_baseline(step_count), False
        self._trials.append(self.baseline)
        if self.baseline.status is not TrialStatus.FAILED:
            is_final = step_count >= self.config.step_counts[-1]
            self.findings = diagnoser.diagnose_trials(self._trials, is_final=is_final)
        if self.baseline.status is not TrialStatus.COMPLETED:
            return False
        if any(finding.severity == "error" for finding in self.findings):
            return False
        self.is_learning = self._has_learned(self.findings)
        return True

    def _has_learned(self, findings: list[Finding]) -> bool:
        trial, peak = self.baseline, min(self._trials, key=lambda each: each.loss)
        findings = [each for each in findings if not needs_user_edit(each)]
        if any(finding.kind == "class_imbalance" for finding in findings):
            return False
        if math.isnan(trial.baseline_loss):  # only the findings can tell
            has_learned = not findings
        elif findings:
            has_learned = peak.gain >= progress.HIGH_GAIN
        else:
            has_plain_losses = self.evaluator.scorer.has_plain_losses
            has_learned = peak.gain >= (MIN_GAIN if has_plain_losses else progress.MIN_GAIN)
        unlagged_decrease = trial.reference_loss - trial.loss_without_lag
        lags = trial.loss - trial.loss_without_lag > progress.LEARNING_GAIN * unlagged_decrease > 0
        return has_learned and not (lags or has_regressed(trial, peak, self.config))


def _explains_failure(finding: Finding) -> bool:
    """Return whether a finding names a cause of poor training, and not only its symptom."""
    if finding.kind in ("metric_mismatch", "generalization_gap"):
        return False
    is_symptom = finding.kind in (*OUTCOMES, "label_mismatch")
    has_own_fix = finding.kind == "not_learning" and finding.fix != MEND
    return finding.severity == "error" or has_own_fix or not is_symptom
