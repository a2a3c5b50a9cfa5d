"""Diagnose the candidates of `mend` with the rules that `check` and the monitor use."""

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence

import numpy as np

from keras_init_plus.data import batches
from keras_init_plus.diagnostics import engine
from keras_init_plus.keras_internals import KerasCompatibilityError
from keras_init_plus.monitoring.auditor import Auditor
from keras_init_plus.monitoring.initial_state import measure_initial_state
from keras_init_plus.state.provenance import find_loaded_layers
from keras_init_plus.tuning.evaluator import TrialEvaluator
from keras_init_plus.tuning.trial_data import TrialData
from keras_init_plus.tuning.trials import Candidate, TrialResult
from keras_init_plus.types.audit import Audit, EpochLoss
from keras_init_plus.types.finding import Finding
from keras_init_plus.types.run import LossWindow, NonFiniteLossEvent, Run

logger = logging.getLogger(__name__)

#: The training losses of a trial are averaged over this many steps.
WINDOW_STEP_COUNT = 8


class TrialDiagnoser:
    """Measures candidates before and after their trials. That costs no training step."""

    def __init__(self, evaluator: TrialEvaluator, data: TrialData) -> None:
        self.evaluator, self.data = evaluator, data
        self.batch = batches.convert_to_tensors(data.get_measurement_batch())
        self.measure_initial_state = functools.cache(self._measure_initial_state)

    def _measure_initial_state(self, candidate: Candidate) -> Run:
        """Return the run of one measurement of `candidate`, before any training."""
        probe = self.evaluator.prepare(candidate)
        probe.clear_weight_history()
        run = measure_initial_state(probe, self.batch, self.data.examples)
        if not candidate.fixes:
            run.loaded_layers = find_loaded_layers(probe.model)
        else:
            probe.clear_weight_history()
            run.loaded_layers = self.measure_initial_state(Candidate()).loaded_layers
        return run

    def restore_given_model(self) -> None:
        """Undo the candidate that the last measurement or trial applied."""
        self.evaluator.restore_given_model()

    def diagnose_initial_state(self, candidate: Candidate) -> list[Finding]:
        """Return the findings of `candidate` before any training."""
        run = self.measure_initial_state(candidate)
        audit = dataclasses.replace(run.audit, training_score=None, validation_score=None)
        return engine.diagnose_run(dataclasses.replace(run, audit=audit))

    def diagnose_outcome(self, trial: TrialResult) -> list[Finding]:
        """Return the findings of any completed trial that its validation score shows."""
        run = self.make_run(trial)
        run.audit = Audit(
            has_custom_threshold=run.audit.has_custom_threshold, validation_score=trial.score
        )
        return [each for each in engine.diagnose_run(run) if each.kind == "class_imbalance"]

    def make_run(self, trial: TrialResult) -> Run:
        """Return the candidate's initial state, followed by the trial's training losses."""
        initial, given = map(self.measure_initial_state, (trial.candidate, Candidate()))
        run = Run.from_measurement(initial.latest, initial.data)
        run.training_batch_size, run.loaded_layers = self.data.batch_size, initial.loaded_layers
        run.audit, run.validation = given.audit, given.validation
        losses, batches_per_step = trial.training_losses, _get_accumulation_steps(run)
        for start in range(0, len(losses), WINDOW_STEP_COUNT):
            window = losses[start : start + WINDOW_STEP_COUNT]
            if finite := [loss for loss in window if math.isfinite(loss)]:
                last_step, size = (
                    each * batches_per_step for each in (start + len(window), len(window))
                )
                run.add_loss_window(LossWindow(last_step, size, np.mean(finite)))
        if trial.note and losses and not math.isfinite(losses[-1]):
            previous_loss = losses[-2] if len(losses) > 1 else math.nan
            run.non_finite_event = NonFiniteLossEvent(len(losses) * batches_per_step, previous_loss)
        return run


class BaselineDiagnoser:
    """Follows the given model through its trials, as the monitor follows a fit.

    It keeps that model's probe, and so its optimizer's slots, in memory.
    """

    def __init__(self, diagnoser: TrialDiagnoser) -> None:
        self._diagnoser, self._evaluator, self._data = (
            diagnoser,
            diagnoser.evaluator,
            diagnoser.data,
        )
        self._weight_changes = np.zeros(0)
        #: As far as the model has been trained.
        self.run = diagnoser.measure_initial_state(Candidate())
        probe = self._evaluator.get_probe()
        #: Its audit holds for every candidate: no fix changes the data.
        self.auditor = Auditor(self.run, probe, self._data.make_audit_data())
        self.auditor.test_initial_state(probe.get_values())

    def diagnose_trials(self, trials: Sequence[TrialResult], *, is_final: bool) -> list[Finding]:
        """Return the findings of the given model after `trials`, whose longest must have run last.

        If `is_final`, they include those of its outcome.
        """
        trial, probe = trials[-1], self._evaluator.get_probe()
        if not trial.training_losses:
            return self._diagnoser.diagnose_initial_state(Candidate())
        self.run = run = self._diagnoser.make_run(trial)
        try:
            measurement = probe.measure(self._diagnoser.batch)
        except KerasCompatibilityError:
            raise
        except Exception:
            logger.info("The model could not be measured after its trial", exc_info=True)
            return engine.diagnose_run(run)
        measurement.step = len(trial.training_losses) * _get_accumulation_steps(run)
        run.relative_weight_changes = self._weight_changes
        run.add_measurement(measurement)
        self._weight_changes = run.relative_weight_changes.copy()
        if is_final and trial.score is not None:
            self._audit_outcome(run, trials)
        return engine.diagnose_run(run)

    def _audit_outcome(self, run: Run, trials: Sequence[TrialResult]) -> None:
        values, score = self._evaluator.get_trained_values(), trials[-1].score
        run.audit.validation_score = score
        if self._data.has_validation and self._evaluator.is_horizon_known:
            run.validation = dataclasses.replace(run.validation, baseline_loss=math.nan)
            for trial in trials:
                step = trial.step_count * _get_accumulation_steps(run)
                losses = np.mean(trial.training_losses[-WINDOW_STEP_COUNT:]), trial.loss_without_lag
                run.add_epoch(
                    EpochLoss(math.ceil(step / (self._data.epoch_length or 1)), step, *losses)
                )
        self.auditor.test_model(values)
        self.auditor.test_outcome(run, values, ["training"])


def _get_accumulation_steps(run: Run) -> int:
    optimizer = run.latest.model_spec.optimizer
    return optimizer.accumulation_steps if optimizer else 1
