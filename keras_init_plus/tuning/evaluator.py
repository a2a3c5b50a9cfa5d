"""Apply a candidate to a model, train it briefly, and score it on validation data."""

import contextlib
import dataclasses
import functools
import gc
import math
from collections.abc import Callable, Iterator
from itertools import islice

import keras
import numpy as np

from keras_init_plus.backends import backend
from keras_init_plus.data import batches
from keras_init_plus.data.preprocessing import preprocess_data
from keras_init_plus.diagnostics.update_size import compute_median
from keras_init_plus.introspection import optimizers
from keras_init_plus.introspection.kernels import is_kernel
from keras_init_plus.introspection.paths import require_model
from keras_init_plus.measurement.batch_statistics import get_batch_norms, measure_batch_statistics
from keras_init_plus.measurement.building import build_model
from keras_init_plus.measurement.probe import Probe
from keras_init_plus.measurement.scoring import ValidationScorer
from keras_init_plus.monitoring.train_step_hook import remove_hooks
from keras_init_plus.numerics.distributions import compute_rms
from keras_init_plus.state import checkpoint, randomness
from keras_init_plus.state.checkpoint import Checkpoint
from keras_init_plus.state.fit_record import get_fit_record, set_fit_record
from keras_init_plus.state.optimizers import (
    copy_optimizer,
    replace_optimizers,
    reset_optimizer_state,
)
from keras_init_plus.state.snapshot import ConfigSnapshot, ModelSnapshot
from keras_init_plus.tuning import training
from keras_init_plus.tuning.schedule_plan import SchedulePlan
from keras_init_plus.tuning.trial_data import FitArguments, TrialData
from keras_init_plus.tuning.trials import Candidate, StepBudget, TrialResult, TrialStatus
from keras_init_plus.types.fixes import Call, FixStage
from keras_init_plus.types.score import Score

#: The length that is assumed for a fit: in epochs, or in batches if an epoch's length is unknown.
DEFAULT_EPOCHS, DEFAULT_HORIZON = 10, 100_000
#: Outputs have collapsed if this fraction of their variance across examples remains.
COLLAPSED_VARIANCE_FRACTION = 1e-3
#: Batch-norm statistics are measured on this many training batches.
STATISTICS_BATCH_COUNT = 8
#: A moving average that retains less of its initial value than this does not lag.
MIN_LAG = 1e-4
#: The relative weight change is the median over this many kernels, from this many values of each.
MAX_TRACKED_KERNELS, MAX_TRACKED_VALUE_COUNT = 9, 2**17
#: Idle variants keep their compiled steps, and so their optimizer slots, for this many weights.
MAX_IDLE_VALUE_COUNT = 2**21


@dataclasses.dataclass
class _Variant:
    """The model with some `FixStage.CONFIG` fixes, compiled once for all weights and rates."""

    model: keras.Model
    probe: Probe
    config: ConfigSnapshot
    #: For each inner optimizer that trials step, the one whose learning rate it stands in for.
    originals: dict[keras.Optimizer, keras.Optimizer]
    initial_state: Checkpoint


@dataclasses.dataclass
class _Trial:
    """A candidate that is applied to the model, and its progress."""

    candidate: Candidate
    variant: _Variant
    #: For each optimizer, the plan and the factor for it, or None and a constant learning rate.
    learning_rates: dict[keras.Optimizer, tuple[SchedulePlan | None, float]]
    initial_kernels: list[tuple[keras.Variable, np.ndarray]]
    #: Moving averages: the variable, its initial value, and the fraction of that left after a fit.
    lagging: list[tuple[keras.Variable, np.ndarray, float]]
    losses: list[float] = dataclasses.field(default_factory=list)
    step_count: int = 0
    #: The current batch-norm statistics, by the id of the moving statistic.
    statistics: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def open_trials(
    model: keras.Model, fit: FitArguments, max_steps: int, verbose: int
) -> Iterator[tuple[ModelSnapshot, TrialData, StepBudget]]:
    """Prepare the model and the data for trials. On exit, the model is as it was."""
    require_model(model)
    if (optimizer := optimizers.get_primary_optimizer(model)) is None:
        raise ValueError(f"Model '{model.name}' has no optimizer. Call model.compile(...) first.")
    x, y, sample_weight = preprocess_data(model, (fit.x, fit.y, fit.sample_weight))
    validation_data = preprocess_data(model, fit.validation_data)
    fit = fit._replace(x=x, y=y, sample_weight=sample_weight, validation_data=validation_data)
    remove_hooks(model)
    with randomness.isolate_host_generators(), backend.fork_generators():
        data = TrialData(model, fit, max_steps // 3 * (optimizer.gradient_accumulation_steps or 1))
    build_model(model, batch := batches.convert_to_tensors(data.first_batch))
    if optimizers.has_custom_step(model):
        Probe(model).measure(batch)  # records which optimizers the step applies
    snapshot = ModelSnapshot(model)
    bar = keras.utils.Progbar(max_steps) if verbose and backend.is_chief() else None
    budget = StepBudget(max_steps, lambda spent: bar and bar.update(spent, finalize=False))
    try:
        with randomness.isolate_host_generators():
            yield snapshot, data, budget
    finally:
        snapshot.restore()
        if bar is not None and budget.remaining < max_steps:
            bar.target = max_steps - budget.remaining
            bar.update(bar.target, finalize=True)


class TrialEvaluator:
    """An `Evaluator` that trains on the same batches, from the same state, in every trial.

    A step is one update of the weights, which takes several batches under gradient accumulation.

    Args:
        snapshot: The model as it was given.
        data: The data.
        apply_fix: Applies one fix to a model, and returns the model to continue with.
        tunes_only: Whether to ignore schedules, and the lag of moving averages.
    """

    def __init__(
        self,
        snapshot: ModelSnapshot,
        data: TrialData,
        apply_fix: Callable[[keras.Model, Call], keras.Model] = lambda model, _: model,
        *,
        tunes_only: bool = False,
    ) -> None:
        self._snapshot, self._data, self._apply_fix = snapshot, data, apply_fix
        self._tunes_only = tunes_only
        self.is_horizon_known = bool(data.epochs and data.epoch_length)
        #: The number of batches of the fit.
        self.horizon = (data.epochs or DEFAULT_EPOCHS) * (data.epoch_length or 0) or DEFAULT_HORIZON
        optimizer = optimizers.get_all_inner_optimizers(snapshot.model)[0]
        #: The number of its updates; infinite if it is not known.
        self.max_step_count = math.inf
        if self.is_horizon_known:
            self.max_step_count = self.horizon // (optimizer.gradient_accumulation_steps or 1)
        self._trained_variables = [
            *checkpoint.get_forward_variables(snapshot.model),
            *snapshot.model.metrics_variables,
        ]
        self._variants: dict[tuple, _Variant] = {}
        self._weights: tuple[tuple, Checkpoint] | None = None
        self._get_schedule_plan = functools.cache(SchedulePlan)
        self._initial_scores: dict[tuple, Score] = {}
        self._trial: _Trial | None = None
        #: Set it before the first trial.
        self.scorer: ValidationScorer

    def prepare(self, candidate: Candidate) -> Probe:
        """Apply `candidate` to the given model, and return a probe of the result."""
        self._trial = None
        variant = self._load_weights(candidate.fixes)
        model, learning_rates = variant.model, self._plan_learning_rates(variant, candidate)
        kernels = [weight for weight in model.trainable_weights if is_kernel(weight)]
        kernels = kernels[:: len(kernels) // MAX_TRACKED_KERNELS + 1]
        self._trial = _Trial(
            candidate,
            variant,
            learning_rates,
            [(kernel, _sample_values(kernel)) for kernel in kernels],
            [(v, _copy_value(v), lag) for v, lag in self._get_lags(model) if lag > MIN_LAG],
        )
        _assign_learning_rates(self._trial, None)
        return variant.probe

    def restore_given_model(self) -> None:
        """Undo the last candidate."""
        self._trial = None
        self._snapshot.restore()

    def get_probe(self) -> Probe:
        """Return a probe of the model as the last trial left it."""
        assert self._trial is not None
        return self._trial.variant.probe

    def get_trained_values(self) -> list:
        """Return the values for `get_probe`, with batch-norm statistics that do not lag."""
        assert self._trial is not None
        return self.get_probe().substitute_values(self._trial.statistics)

    def overfit_batch(self, candidate: Candidate, step_count: int) -> float:
        """Return the lowest training loss in `step_count` steps on the measurement batch."""
        self.prepare(candidate)
        assert self._trial is not None
        trial, self._trial = self._trial, None
        data = self._data.repeat_batch(self._data.get_measurement_batch())
        batch_count = step_count * _get_accumulation_steps(trial)
        training.train_batches(trial.variant.model, data, trial.losses, batch_count, math.inf, None)
        return float(np.nanmin(trial.losses))

    def get_resumable_step_count(self, candidate: Candidate) -> int:
        trial = self._trial
        return trial.step_count if trial is not None and trial.candidate == candidate else 0

    def evaluate(self, candidate: Candidate, step_count: int) -> TrialResult:
        if not 0 < self.get_resumable_step_count(candidate) <= step_count:
            self.prepare(candidate)
        assert self._trial is not None
        trial, self._trial = self._trial, None  # after an exception it cannot be resumed
        if candidate.fixes not in self._initial_scores:
            self._initial_scores[candidate.fixes] = self.scorer.score(trial.variant.probe)
        score = initial_score = self._initial_scores[candidate.fixes]
        given_score, unlagged = self._initial_scores.get((), score), score
        divergence = self._train(trial, step_count, given_score) if step_count else ""
        if step_count and not divergence:
            score, unlagged = self._score_trained_model(trial)
        if not divergence and score.loss == math.inf:
            divergence = "the validation loss was not finite"
        self._trial, trial.step_count = trial, 0 if divergence else step_count
        baseline_loss = float(np.fmin(given_score.baseline_loss, score.baseline_loss))
        plan, value = next(iter(trial.learning_rates.values()))
        result = TrialResult(
            candidate,
            step_count,
            TrialStatus.DIVERGED,
            baseline_loss=baseline_loss,
            reference_loss=given_score.loss if math.isnan(baseline_loss) else baseline_loss,
            learning_rate=candidate.learning_rate or (value if plan is None else plan.peak),
            schedule_factor=None if plan is None else value,
            training_losses=_average_over_updates(trial),
            note=divergence,
        )
        if divergence:
            return result
        return dataclasses.replace(
            result,
            status=TrialStatus.COMPLETED,
            loss=score.loss,
            loss_without_lag=unlagged.loss,
            score=unlagged._replace(baseline_loss=baseline_loss),
            relative_weight_change=_measure_weight_change(trial),
            has_collapsed=unlagged.output_variance
            < COLLAPSED_VARIANCE_FRACTION * initial_score.output_variance,
            beats_constant=score.beats_constant or unlagged.beats_constant,
        )

    def _load_variant(self, fixes: tuple[Call, ...], *, restores_weights: bool) -> _Variant:
        """Restore the given model, and apply `FixStage.CONFIG` fixes to it."""
        if (variant := self._variants.get(fixes)) is not None:
            # The given optimizers' slots are left out: no trial steps them.
            self._snapshot.restore(self._trained_variables if restores_weights else [])
            variant.config.restore()
            variant.initial_state.restore()
            return variant
        self._snapshot.restore()
        model = functools.reduce(self._apply_fix, fixes, self._snapshot.model)
        value_count = checkpoint.count_values(model.trainable_weights)
        if value_count * len(self._variants) > MAX_IDLE_VALUE_COUNT:
            self._variants.clear()
            gc.collect()  # Keras objects are in reference cycles
        self._weights = None
        originals = optimizers.get_all_inner_optimizers(model)
        # With a constant learning rate in a variable, one compiled step serves every rate.
        with backend.get_distribution_scope(model):
            copies = {
                each: copy_optimizer(each, learning_rate=optimizers.get_peak_learning_rate(each))
                for each in originals
            }
        replace_optimizers(model, copies)
        model.test_function = model.predict_function = None
        training.compile_train_function(model, self._data)
        stepped = dict(zip(optimizers.get_all_inner_optimizers(model), originals, strict=True))
        initial_state = Checkpoint(checkpoint.get_optimizer_variables(model))
        probe = Probe(
            model, input_names=self._data.input_names, tracks_updates=not self._tunes_only
        )
        variant = _Variant(model, probe, ConfigSnapshot(model), stepped, initial_state)
        return self._variants.setdefault(fixes, variant)

    def _load_weights(self, fixes: tuple[Call, ...]) -> _Variant:
        """Apply all of `fixes`. The result of the last that changed weights is cached."""
        variant = self._load_variant(
            tuple(fix for fix in fixes if fix.stage is FixStage.CONFIG),
            restores_weights=self._weights is None or self._weights[0] != fixes,
        )
        model = variant.model
        # A custom step builds its optimizers during the first trial.
        optimizer_variables = checkpoint.get_optimizer_variables(model)
        if len(optimizer_variables) != len(variant.initial_state.variables):
            reset_optimizer_state(model)
            variant.initial_state.restore()
            variant.initial_state, self._weights = Checkpoint(optimizer_variables), None
            return self._load_weights(fixes)
        weight_fixes = [fix for fix in fixes if fix.stage is not FixStage.CONFIG]
        if self._weights is not None and self._weights[0] == fixes:
            self._weights[1].restore()
        elif weight_fixes:
            self._weights = None
            set_fit_record(model, get_fit_record(self._snapshot.model))
            for fix in sorted(weight_fixes, key=lambda fix: fix.stage):
                self._apply_fix(model, fix)
            self._weights = fixes, Checkpoint.capture(model)
        return variant

    def _plan_learning_rates(
        self, variant: _Variant, candidate: Candidate
    ) -> dict[keras.Optimizer, tuple[SchedulePlan | None, float]]:
        plans = {
            stepped: self._get_schedule_plan(
                original, optimizers.get_step_count(stepped), self.horizon
            )
            for stepped, original in variant.originals.items()
        }
        primary, learning_rate = next(iter(plans.values())), candidate.learning_rate
        keeps_schedules = learning_rate is None or (primary.is_scalable and not self._tunes_only)
        factor = 1.0 if learning_rate is None else learning_rate / (primary.peak or math.nan)
        planned: dict[keras.Optimizer, tuple[SchedulePlan | None, float]] = {}
        for stepped, plan in plans.items():
            if plan.is_scheduled and keeps_schedules:
                planned[stepped] = plan, factor
            else:
                planned[stepped] = None, plan.peak * factor if factor > 0 else learning_rate or 0.0
        return planned

    def _get_lags(self, model: keras.Model) -> Iterator[tuple[keras.Variable, float]]:
        """Yield each moving average, with the fraction of its initial value left after a fit."""
        for norm in () if self._tunes_only else get_batch_norms(model):
            for variable in (norm.moving_mean, norm.moving_variance) if norm.built else ():
                yield variable, norm.momentum**self.horizon
        optimizer = optimizers.get_all_inner_optimizers(model)[0]
        if self.is_horizon_known and optimizer.use_ema and not optimizer.ema_overwrite_frequency:
            for variable in model.trainable_weights:
                yield variable, optimizer.ema_momentum**self.horizon

    def _train(self, trial: _Trial, step_count: int, given_score: Score) -> str:
        is_scheduled = any(plan for plan, _ in trial.learning_rates.values())
        return training.train_batches(
            trial.variant.model,
            self._data,
            trial.losses,
            step_count * _get_accumulation_steps(trial),
            given_score.baseline_loss,
            functools.partial(_assign_learning_rates, trial) if is_scheduled else None,
        )

    def _score_trained_model(self, trial: _Trial) -> tuple[Score, Score]:
        """Return the scores with and without the lag that moving averages have after a fit."""
        probe, current = trial.variant.probe, {}
        if not self.scorer.uses_custom_step:
            batch_list = list(islice(self._data.iterate_batches(), STATISTICS_BATCH_COUNT))
            current = measure_batch_statistics(probe, batch_list)
        trial.statistics = dict(current)
        unlagged = self.scorer.score(probe, probe.substitute_values(current))
        if math.isnan(unlagged.loss):  # the step reports a loss only after its own update
            recent = float(np.mean(trial.losses[-max(1, len(trial.losses) // 4) :]))
            unlagged = Score(recent if math.isfinite(recent) else math.inf)
        if not trial.lagging or self.scorer.uses_custom_step:
            return unlagged, unlagged
        for variable, initial, lag in trial.lagging:
            final = current[id(variable)] if id(variable) in current else _copy_value(variable)
            current[id(variable)] = lag * initial + (1 - lag) * final
        return self.scorer.score(probe, probe.substitute_values(current)), unlagged


def _assign_learning_rates(trial: _Trial, batch_index: int | None) -> None:
    """Assign the learning rates for one batch, or their peaks."""
    for optimizer, (plan, value) in trial.learning_rates.items():
        if plan is not None:
            value *= plan.peak if batch_index is None else plan.get_learning_rate(batch_index)
        if optimizers.get_schedule(optimizer) is None:  # one that cannot be replaced keeps its own
            optimizer.learning_rate = value


def _get_accumulation_steps(trial: _Trial) -> int:
    return next(iter(trial.learning_rates)).gradient_accumulation_steps or 1


def _average_over_updates(trial: _Trial) -> tuple[float, ...]:
    size = _get_accumulation_steps(trial)
    parts = (trial.losses[start : start + size] for start in range(0, len(trial.losses), size))
    return tuple(sum(part) / len(part) for part in parts)


def _copy_value(variable: keras.Variable) -> np.ndarray:
    return np.array(backend.to_numpy(variable.value))


def _sample_values(kernel: keras.Variable) -> np.ndarray:
    """Return a float64 copy of evenly spaced values. Only those leave the device."""
    values = kernel.value
    if (stride := math.prod(kernel.shape) // MAX_TRACKED_VALUE_COUNT) > 1:
        values = keras.ops.reshape(values, (-1,))[:: stride | 1]
    return backend.to_numpy(values).astype(np.float64)


@np.errstate(all="ignore")
def _measure_weight_change(trial: _Trial) -> float:
    changes = [
        compute_rms(_sample_values(kernel) - initial) / compute_rms(initial)
        for kernel, initial in trial.initial_kernels
        if initial.any()
    ]
    return compute_median(np.array(changes))
