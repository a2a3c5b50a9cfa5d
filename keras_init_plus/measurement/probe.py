"""Measure a model on a batch, repeatedly and without side effects."""

import itertools
import logging
import math
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_init_plus import keras_internals
from keras_init_plus.backends import backend
from keras_init_plus.data import batches
from keras_init_plus.data.statistics import InputNames, compute_data_statistics
from keras_init_plus.introspection import calls, optimizers
from keras_init_plus.measurement.layer_settings import depends_on_mode
from keras_init_plus.measurement.losses import compute_total_loss
from keras_init_plus.measurement.pass_runner import Fallback, PassRunner
from keras_init_plus.measurement.passes import GradientSource
from keras_init_plus.measurement.programs import ProgramCache
from keras_init_plus.measurement.weight_changes import WeightHistory
from keras_init_plus.state.checkpoint import Checkpoint
from keras_init_plus.types.data_statistics import DatasetStatistics
from keras_init_plus.types.measurement import Measurement

logger = logging.getLogger(__name__)

#: A schedule's peaks are looked up if its learning rate is this many times below the typical one.
LOW_LEARNING_RATE_RATIO = 10
MAX_ERROR_MESSAGE_LENGTH = 200


class Probe:
    """Measures a built model without changing it.

    Args:
        model: The model.
        loss: A function of the targets and the predictions, in place of the compiled loss.
        input_names: How the user's code refers to the data.
        compiles: Whether to compile from the first measurement, not only once that is faster.
        measures_often: Whether a compiled measurement will run many times, as in a fit.
        tracks_updates: Whether to keep a copy of the weights, for the next update ratios.
        ignores_loss: Whether to back-propagate a random signal, whatever the compiled loss.
    """

    def __init__(
        self,
        model: keras.Model,
        loss: Any = None,
        input_names: InputNames | None = None,
        *,
        compiles: bool = False,
        measures_often: bool = False,
        tracks_updates: bool = False,
        ignores_loss: bool = False,
    ) -> None:
        self.model, self.loss, self.input_names = model, loss, input_names or InputNames()
        #: The loss's exception, if the measurements have no gradients because of it.
        self.loss_error: Exception | None = None
        #: The number of activations for one example, in the latest measurement.
        self.activations_per_example = 0.0
        self._runner = PassRunner(model, loss)
        self._programs = ProgramCache(self._runner, measures_often=measures_often)
        self._history = WeightHistory() if tracks_updates else None
        #: A list of `values` has an item for each of these.
        self.variables = self._runner.variables
        self.monitored_layers = self._runner.monitored_layers
        self._weights, self._optimizers = model.weights, optimizers.get_all_inner_optimizers(model)
        self._fingerprint = self._compute_fingerprint()
        self._remaining_eager_count: float = 0
        if not compiles:
            self._remaining_eager_count = backend.count_eager_measurements(self._weights)
        #: None until a measurement has succeeded.
        self._source: GradientSource | None = None
        self._ignores_loss = ignores_loss
        #: None unless a measurement has run out of memory.
        self._max_batch_size: int | None = None
        #: The last batch, and its statistics.
        self._cached_statistics: tuple[Any, DatasetStatistics] | None = None
        self._schedule_peaks: tuple[float, float] | None = None
        self._depends_on_mode = any(map(depends_on_mode, self._runner.monitored_layers.layers))

    def is_current(self) -> bool:
        """Return whether the model's optimizer, loss and trainable flags are unchanged."""
        return self._fingerprint == self._compute_fingerprint()

    def get_values(self, state: Any = None) -> list:
        """Return the variables' values: those in the `state` of a JAX step, or the current ones."""
        values = [value for group in state or () for value in group]
        return values + [variable.value for variable in self.variables[len(values) :]]

    def substitute_values(self, arrays: Mapping[int, np.ndarray]) -> list:
        """Return the variables' values, with `arrays` for the variables whose ids it holds."""

        def get_value(variable: keras.Variable) -> Any:
            if id(variable) not in arrays:
                return variable.value
            tensor = backend.convert_to_tensor_like(arrays[id(variable)], variable)
            return backend.make_differentiable(tensor, variable)

        return list(map(get_value, self.variables))

    def index_values(self, values: list) -> dict[int, Any]:
        """Return `values` by the id of their variable."""
        return dict(zip(map(id, self.variables), values, strict=True))

    def copy_to_host(self, variables: list[keras.Variable], values: list) -> Checkpoint:
        """Return a checkpoint of those of `variables` that have a value among `values`."""
        by_id = self.index_values(values)
        variables = [each for each in variables if id(each) in by_id]
        return Checkpoint(variables, [by_id[id(each)] for each in variables], on_host=True)

    def get_step_count(self, values: list) -> int:
        """Return the primary optimizer's step count in `values`."""
        if (optimizer := optimizers.get_primary_optimizer(self.model)) is None:
            return 0
        counter = keras_internals.get_step_counter(optimizer)
        if (value := self.index_values(values).get(id(counter))) is not None:
            return int(backend.to_numpy(value))
        return optimizers.get_step_count(optimizer)

    def clear_weight_history(self) -> None:
        """Discard the stored weights, so that the next measurement has no update ratios."""
        if self._history is not None:
            self._history.clear()

    def run_inference(self, function: Callable, batch: Any, values: list) -> Any:
        """Return `function(model, batch)`, run on `values` and without side effects."""
        return self._programs.run_inference(function, batch, values)

    def measure(self, batch: Any, values: list | None = None) -> Measurement:
        """Measure `batch`. The first call selects the best gradient source that works."""
        values = self.get_values() if values is None else values
        is_eager = self._remaining_eager_count > 0
        self._remaining_eager_count -= 1
        if self._source is None:
            return self._measure_with_fallbacks(batch, values, is_eager)
        return self._measure_batch(self._source, batch, values, is_eager)

    def replay(self, batch: Any, values: list) -> Measurement:
        """Measure `batch` with other values, without affecting later update ratios."""
        if self._source is None:
            return self.measure(batch, values)
        is_eager = not backend.HAS_STATELESS_STEP
        return self._measure_batch(self._source, batch, values, is_eager, is_replay=True)

    def measure_inference_loss(self, batch: Any, values: list) -> float:
        """Return the loss in inference mode, or NaN if the gradient source is not a loss."""
        if self._source not in (GradientSource.LOSS, GradientSource.LOSS_TO_WEIGHTS):
            return math.nan
        tensor = self.run_inference(
            self._compute_inference_loss, self._truncate_batch(batch), values
        )
        loss = float(backend.to_numpy(tensor))
        return loss if math.isfinite(loss) else math.inf

    def _compute_fingerprint(self) -> tuple:
        compiled = (getattr(self.model, name, None) for name in ("optimizer", "loss"))
        schedules = map(optimizers.get_schedule, self._optimizers)
        return *map(id, [*compiled, *schedules]), [weight.trainable for weight in self._weights]

    def _compute_inference_loss(self, model: keras.Model, batch: Any) -> Any:
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        predictions = calls.call_model(model, x, training=False)
        return compute_total_loss(model, self.loss, batch, predictions, False)

    def _measure_with_fallbacks(self, batch: Any, values: list, is_eager: bool) -> Measurement:
        """Try each gradient source in turn, and keep the first that succeeds."""
        first_error: Exception | None = None
        # An uncompiled model has no `run_eagerly` to say whether it can be traced.
        modes = [is_eager] if is_eager or self.model.compiled else [False, True]
        sources, notes = self._get_gradient_sources(batch), self._runner.fallback_notes
        for source, is_eager in itertools.product(sources, modes):
            if first_error is not None and source is not sources[0]:
                note = (
                    f"gradients: measured with {source.value}, after {_format_error(first_error)}"
                )
                notes[Fallback.GRADIENT_SOURCE] = note
            try:
                measurement = self._measure_batch(source, batch, values, is_eager)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold the pass's activations
                is_incompatible = isinstance(error, keras_internals.KerasCompatibilityError)
                if is_incompatible or _is_out_of_memory(error):
                    raise
                logger.info("A pass with %s failed (eager=%s)", source, is_eager, exc_info=True)
                first_error = first_error or error
            else:
                self._source = source
                if is_eager and len(modes) > 1:  # tracing failed
                    self._remaining_eager_count = math.inf
                if source is GradientSource.NONE and GradientSource.LOSS in sources:
                    self.loss_error = first_error
                return measurement
        notes.pop(Fallback.GRADIENT_SOURCE, None)
        assert first_error is not None
        raise first_error

    def _get_gradient_sources(self, batch: Any) -> list[GradientSource]:
        model, without_loss = self.model, [GradientSource.RANDOM_SIGNAL, GradientSource.NONE]
        if self._ignores_loss:
            return without_loss
        is_unlabeled = keras.utils.unpack_x_y_sample_weight(batch)[1] is None
        lacks_targets = is_unlabeled and getattr(model, "loss", None) is not None
        uses_custom_step = (
            self.loss is None and model.compiled and optimizers.has_custom_step(model)
        )
        if self.loss is None and (not model.compiled or lacks_targets):
            return [GradientSource.CUSTOM_STEP, *without_loss] if uses_custom_step else without_loss
        if uses_custom_step:
            return [GradientSource.CUSTOM_STEP, GradientSource.NONE]
        return [GradientSource.LOSS, GradientSource.LOSS_TO_WEIGHTS, GradientSource.NONE]

    def _truncate_batch(self, batch: Any) -> Any:
        if (size := self._max_batch_size) is None:
            return batch
        return keras.tree.map_structure(lambda part: part if part is None else part[:size], batch)

    def _measure_batch(
        self,
        source: GradientSource,
        batch: Any,
        values: list,
        is_eager: bool,
        *,
        is_replay: bool = False,
    ) -> Measurement:
        """Measure `batch`, halving it for as long as the pass runs out of memory."""
        while True:
            truncated = self._truncate_batch(batch)
            try:
                measurement, masks = self._programs.measure_batch(
                    source,
                    truncated,
                    values,
                    None if is_replay else self._history,
                    is_eager=is_eager,
                )
                break
            except Exception as error:
                if not _is_out_of_memory(error) or (size := batches.count_examples(truncated)) == 1:
                    raise
                traceback.clear_frames(error.__traceback__)
                logger.info("A pass with batch_size=%d ran out of memory", size, exc_info=True)
                self._max_batch_size = size // 2
                self._runner.fallback_notes[Fallback.BATCH_SIZE] = (
                    f"out of memory with batch_size={size}; measured with batch_size={size // 2}"
                )
        model_spec, cached = measurement.model_spec, self._cached_statistics
        if cached is None or cached[0] is not batch or self._max_batch_size:
            arrays = batches.take_examples(truncated, slice(None))
            data = compute_data_statistics(arrays, model_spec.objectives, self.input_names, masks)
            cached = self._cached_statistics = batch, data
        measurement.data = cached[1]
        if math.isnan(measurement.baseline_loss) and not math.isnan(measurement.loss):
            measurement.baseline_loss = measurement.data.baseline_loss
        if not self._depends_on_mode:
            measurement.inference_loss = measurement.loss
        activation_count = float(np.nansum(measurement.activations["count"]))
        self.activations_per_example = activation_count / model_spec.batch_size
        self._set_schedule_peaks(measurement, values)
        return measurement

    def _set_schedule_peaks(self, measurement: Measurement, values: list) -> None:
        """If the first learning rate is low, tell a warmup from a schedule that has decayed."""
        if (settings := measurement.model_spec.optimizer) is not None and not self._schedule_peaks:
            self._schedule_peaks = math.nan, math.nan
            threshold = settings.typical_learning_rate / LOW_LEARNING_RATE_RATIO
            if settings.is_scheduled and measurement.learning_rate < threshold:
                optimizer = optimizers.get_primary_optimizer(self.model)
                step_count = self.get_step_count(values)
                self._schedule_peaks = (
                    optimizers.get_peak_learning_rate(optimizer, step_count),
                    optimizers.get_peak_learning_rate(optimizer) if step_count else math.nan,
                )
        if (peaks := self._schedule_peaks) is not None:
            measurement.upcoming_learning_rate, measurement.peak_learning_rate = peaks


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or backend.is_out_of_memory(error)


def _format_error(error: Exception) -> str:
    first_line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first_line[:MAX_ERROR_MESSAGE_LENGTH]}"
