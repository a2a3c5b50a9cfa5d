"""Diagnose a model, search for fixes in short trials, and apply those that help."""

import dataclasses
import math
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd

from keras_init_plus import arguments, terminal
from keras_init_plus.backends import backend
from keras_init_plus.measurement.batch_statistics import get_batch_norms
from keras_init_plus.repair import advice
from keras_init_plus.repair.apply import apply_fix
from keras_init_plus.repair.examination import MIN_GAIN, MIN_MAX_STEPS, Examination
from keras_init_plus.repair.proposals import ProposalContext, get_applicable_fixes, propose_fixes
from keras_init_plus.repair.result import Change, MendResult, MendStatus
from keras_init_plus.repair.search import (
    BASELINE,
    SearchResult,
    search_fixes,
)
from keras_init_plus.repair.update_model import has_stale_optimizer
from keras_init_plus.state import randomness
from keras_init_plus.tuning.evaluator import open_trials
from keras_init_plus.tuning.trial_data import FitArguments
from keras_init_plus.tuning.trials import (
    Candidate,
    TrialResult,
    TrialStatus,
    is_better,
    tabulate_trials,
)
from keras_init_plus.types import fixes
from keras_init_plus.types.finding import Finding
from keras_init_plus.types.fixes import Call, Initialize


def mend(
    model: keras.Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int | None = None,
    class_weight: dict | None = None,
    shuffle: bool = True,
    validation_data: Any = None,
    validation_split: float = 0.0,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    overwrite: bool = False,
    max_steps: int = 600,
    verbose: int = 1,
) -> MendResult:
    """Diagnose a model, try fixes in short trials, and keep the fewest that make it learn.

    A healthy model is left as it is, and so is one that nothing helped. Weights that were loaded or
    assigned, or that beat a constant predictor, are kept. The trials' own training is discarded.

    Args:
        model: A compiled model, before a fit or after one that failed.
        x: Anything that `fit` accepts. A generator loses the batches that are read.
        y: The targets, if `x` is arrays.
        sample_weight: As for `fit`.
        batch_size: As for `fit`. A new learning rate holds for this size.
        class_weight: As for `fit`.
        shuffle: As for `fit`.
        validation_data: What the trials are scored on. By default, a fifth of the data is held out.
        validation_split: As for `fit`.
        epochs: The length of your fit, by which schedules and moving averages are judged. No trial
            is much longer than the fit.
        steps_per_epoch: As for `fit`.
        overwrite: Allow new weights in place of loaded ones, if a trial shows that they help.
        max_steps: The weight updates of all the trials together. More resolve smaller differences.
        verbose: 1 shows a progress bar and prints the result; 0 nothing.

    Returns:
        The result, whose `model` is compiled and ready to fit.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(n, "relu") for n in (16, 1)])
        >>> model.compile(keras.optimizers.Adam(0.01), "mse")
        >>> x = np.random.normal(size=(512, 4))
        >>> result = kip.mend(model, x, x.sum(1), verbose=0)
        >>> result.model.layers[-1].activation.__name__
        'linear'
    """
    max_steps = arguments.validate_integer("max_steps", max_steps, MIN_MAX_STEPS)
    arguments.validate_choice("overwrite", overwrite, [False, True])
    arguments.validate_choice("verbose", verbose, [0, 1])
    options = {"seed": randomness.peek_seed()} | ({"overwrite": True} if overwrite else {})
    options |= (
        {}
        if batch_size is None
        else {"batch_size": arguments.validate_integer("batch_size", batch_size)}
    )
    initialize = Initialize(options, uses_targets=y is not None)
    fit = FitArguments(
        x,
        y,
        sample_weight,
        class_weight,
        batch_size,
        shuffle,
        validation_data,
        validation_split,
        epochs,
        steps_per_epoch,
    )
    with open_trials(model, fit, max_steps, verbose) as (snapshot, data, budget):
        required = (fixes.RECOMPILE,) if has_stale_optimizer(model) else ()
        outcome = _MendSession(model, Examination(snapshot, data, budget), initialize).run(required)
    mended = model
    if outcome.changes:
        snapshot.config.release_functions()
        try:
            with randomness.isolate_host_generators():
                for fix, _ in outcome.changes:
                    mended = apply_fix(mended, fix, data.x, data.y)
        except BaseException:
            snapshot.restore()
            raise
    result = MendResult(
        mended,
        outcome.status,
        pd.DataFrame([change for _, change in outcome.changes], columns=list(Change._fields)),
        outcome.advice + data.notes,
        tabulate_trials(outcome.trials),
        outcome.best.loss,
        outcome.best.baseline_loss,
        snapshot,
    )
    if verbose and backend.is_chief():
        terminal.print_message(repr(result))
    return result


class _Outcome(NamedTuple):
    status: MendStatus
    best: TrialResult
    trials: list[TrialResult]
    advice: list[str]
    #: In the order of application.
    changes: tuple[tuple[Call, Change], ...] = ()


class _MendSession:
    """The trials of one call of `mend`. They leave the model to be restored."""

    def __init__(
        self, model: keras.Model, examination: Examination, initialize: Initialize
    ) -> None:
        self._model, self._examination, self._initialize = model, examination, initialize
        self._runner, self._diagnoser = examination.runner, examination.diagnoser

    def run(self, required: tuple[Call, ...]) -> _Outcome:
        """Return the changes to make, which include those `required`, or why there are none."""
        examination, evaluator = self._examination, self._examination.evaluator
        baseline, findings = examination.baseline, examination.findings
        required += self._find_statistics_fixes()
        fit_errors = [each for each in examination.fit_findings if each.severity == "error"]
        if examination.is_learning and not (fit_errors or required):
            return self._report_learning(baseline, findings)
        context = ProposalContext(
            self._model,
            self._diagnoser,
            findings,
            fit_errors,
            required,
            self._initialize,
            examination.untrained.beats_constant,
            evaluator.scorer.has_plain_losses,
            evaluator.horizon,
            evaluator.max_step_count,
        )
        has_error = any(finding.severity == "error" for finding in findings)
        is_explained = has_error and baseline.status is TrialStatus.FAILED
        if any(self._blocks_trials(context, finding) for finding in findings):
            return self._report_unchanged(baseline, findings, MendStatus.NEEDS_EDIT)
        try:
            found = search_fixes(self._runner, propose_fixes(context), examination.config)
        except Exception as error:
            if not (is_explained and error is baseline.error):
                raise
            return self._report_unchanged(baseline, findings)
        if found.best.candidate != BASELINE:
            return self._report_changes(found, findings)
        if examination.is_learning and all(map(advice.needs_user_edit, findings)):
            return self._report_learning(baseline, findings)
        return self._report_unchanged(found.best, findings)

    def _report_learning(self, baseline: TrialResult, findings: list[Finding]) -> _Outcome:
        if edits := list(filter(advice.needs_user_edit, findings)):
            return self._report_unchanged(baseline, edits, MendStatus.NEEDS_EDIT)
        return _Outcome(MendStatus.HEALTHY, baseline, self._runner.history, [])

    def _find_statistics_fixes(self) -> tuple[Call, ...]:
        """Return the fix for trained weights whose batch-norm statistics are stale."""
        has_gap = any(
            finding.kind == "inference_gap" for finding in self._examination.initial_findings
        )
        if not (has_gap and get_batch_norms(self._model)):
            return ()
        refresh = fixes.REFRESH_STATISTICS
        if (batch_size := self._initialize.arguments.get("batch_size")) is not None:
            refresh = dataclasses.replace(
                refresh, arguments={**refresh.arguments, "batch_size": batch_size}
            )
        refreshed = self._runner.run(Candidate((refresh,)), 0)
        return (refresh,) if refreshed and is_better(refreshed, self._examination.untrained) else ()

    def _blocks_trials(self, context: ProposalContext, finding: Finding) -> bool:
        """Return whether a fault that only the user can correct invalidates every score."""
        data = self._diagnoser.measure_initial_state(BASELINE).data
        has_nan = any(np.any(part.nonfinite) for part in (*data.inputs, *data.targets) if part)
        is_in_data = finding.kind == "bad_targets" or (finding.kind == "non_finite" and has_nan)
        is_in_program = finding.kind == "output_mismatch" or finding.kind in advice.USER_EDIT_KINDS
        is_certain = (is_in_data or is_in_program) and finding.severity == "error"
        return is_certain and not get_applicable_fixes(context, finding, [])

    def _report_unchanged(
        self,
        baseline: TrialResult,
        findings: list[Finding],
        status: MendStatus = MendStatus.UNCHANGED,
    ) -> _Outcome:
        lines = list(advice.describe_findings(findings, self._runner.history)) or [
            f"No fault showed in {baseline.step_count} steps. If the fit fails later than that, "
            "kip.VarianceMonitor says where."
        ]
        return _Outcome(status, baseline, self._runner.history, lines)

    def _report_changes(self, found: SearchResult, findings: list[Finding]) -> _Outcome:
        best, changes = found.best, []
        for fix, without_change, with_change in found.ablations:
            description = fix.description if fix else f"a learning rate of {best.learning_rate:.2g}"
            if not fix and without_change.loss < with_change.loss:
                description += ", a safety margin for a fit that is longer than the trials"
            fix = fix or _make_learning_rate_fix(best)
            changes.append(
                (fix, Change(description, without_change.loss, with_change.loss, str(fix)))
            )
        remaining = self._diagnoser.diagnose_initial_state(best.candidate)
        has_learned = not math.isnan(best.baseline_loss) and best.gain >= MIN_GAIN
        if has_learned:  # which refutes what was only suspected of the data
            findings = [each for each in findings if each is not self._examination.located]
        remaining = advice.select_remaining_findings(findings, remaining)
        remaining += self._diagnoser.diagnose_outcome(best)
        if not has_learned:
            remaining += [
                f for f in findings if f is self._examination.located and f not in remaining
            ]
        lines = list(advice.describe_findings(remaining, self._runner.history))
        if not has_learned and not math.isnan(best.baseline_loss):
            lines.append(
                "In these trials it is at most slightly better than a constant prediction. A "
                "larger max_steps may find more."
            )
        is_mended = has_learned and found.beats_given_model
        is_mended &= not any(
            each.kind == "class_imbalance"
            or each.severity == "error"
            or advice.invalidates_result(each)
            for each in remaining
        )
        if has_learned and not found.beats_given_model:
            lines.append("In these trials it is not measurably better than the given model.")
        elif math.isnan(best.baseline_loss):
            lines.append("This loss has no constant predictor to compare the result with.")
        status = MendStatus.MENDED if is_mended else MendStatus.CHANGED
        changes.sort(key=lambda pair: pair[0].stage)
        return _Outcome(status, best, self._runner.history, lines, tuple(changes))


def _make_learning_rate_fix(trial: TrialResult) -> Call:
    if trial.schedule_factor is None:
        return fixes.set_learning_rate(trial.learning_rate)
    return fixes.scale_learning_rate(trial.schedule_factor)
