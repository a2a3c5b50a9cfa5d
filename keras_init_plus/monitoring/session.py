"""Measure one model during one fit or training loop, and keep its run up to date."""

import logging
import math
from typing import Any, NamedTuple

import keras

from keras_init_plus.backends import backend
from keras_init_plus.data.sampling import count_elements
from keras_init_plus.data.statistics import InputNames
from keras_init_plus.introspection import optimizers
from keras_init_plus.monitoring.batch_buffer import BatchBuffer
from keras_init_plus.monitoring.late_failures import LateFailureTracker
from keras_init_plus.monitoring.probe_cache import ProbeCache, make_monitor_probe
from keras_init_plus.monitoring.replay import MIN_BATCH_SIZE, MergedBatchReplay
from keras_init_plus.monitoring.resume import start_run
from keras_init_plus.monitoring.run_log import RunLog
from keras_init_plus.state.checkpoint import Checkpoint, get_mutable_variables
from keras_init_plus.state.fit_record import FitRecord, set_fit_record
from keras_init_plus.state.provenance import find_loaded_layers
from keras_init_plus.types.audit import EpochLoss
from keras_init_plus.types.data_statistics import DatasetStatistics
from keras_init_plus.types.measurement import Measurement
from keras_init_plus.types.run import LossWindow

logger = logging.getLogger(__name__)

#: On a CPU, the measurement of a batch of more values is compiled from the start. An eager pass
#: runs on other threads than training, whose freed memory it cannot reuse.
MAX_EAGER_VALUE_COUNT = 2**18
#: The data's statistics are computed again each time the number of batches seen grows this much.
STATISTICS_GROWTH_RATIO = 4


class TrainingPosition(NamedTuple):
    """A point in training."""

    epoch: int
    step: int
    #: The state of a JAX step, or None if the variables hold their current values.
    state: Any = None
    #: At the end of an epoch, its losses.
    epoch_loss: EpochLoss | None = None
    #: A checkpoint of this state that `RollbackOnDivergence` holds.
    checkpoint: Checkpoint | None = None


class SessionOptions(NamedTuple):
    """What a session knows of the training besides its model."""

    input_names: InputNames
    #: Replaces the compiled loss.
    loss: Any = None
    #: Whether many measurements will follow, so that compiling pays from the start.
    is_frequent: bool = False


class MonitorSession:
    """One period of training of a built model. Constructing it takes the first measurement.

    Args:
        log: Receives the run and the measurements.
        probes: The monitor's probe cache.
        model: The model.
        batch: The batch for the first measurement.
        position: Where training stands.
        options: What else is known.
    """

    def __init__(
        self,
        log: RunLog,
        probes: ProbeCache,
        model: keras.Model,
        batch: Any,
        position: TrainingPosition,
        options: SessionOptions,
    ) -> None:
        self._log, self.model, self.options = log, model, options
        if is_new_model := probes.holds_other_model(model):
            log.run = None
            log.writer.start_run()
        log.writer.is_chief = backend.is_chief()
        is_large = count_elements(batch) > MAX_EAGER_VALUE_COUNT
        self._compiles = options.is_frequent or (
            is_large and backend.is_on_host(keras.tree.flatten(batch))
        )
        self.probe = probes.get_probe(
            model, options.loss, options.input_names, compiles=self._compiles
        )
        may_continue = self.probe.is_current()
        measurement, values = self._measure(batch, position)
        # A later fit starts where the last one ended, which the frames already hold.
        entries = log.writer.history.entries
        if is_new_model or not (entries and entries[-1].step == position.step):
            log.writer.add_sample(measurement)
        log.run = self.run = start_run(log, measurement, may_continue=may_continue)
        self.run.validation, self.run.can_rewind = DatasetStatistics(), True
        record = self._create_fit_record(position.step, values)
        self.failures = LateFailureTracker(model, self.run, record)
        #: Set it when steps give no loss window.
        self.has_missing_windows = False
        log.find_loaded_layers = self._find_loaded_layers
        self.buffer, self._described_batch_count = BatchBuffer(model, batch), 0
        self._merged = MergedBatchReplay(self.buffer, record.initial_weights, position.step)

    @property
    def uses_weight_average(self) -> bool:
        """Whether `fit` replaces the weights by their moving average after its last epoch."""
        return any(each.use_ema for each in optimizers.get_all_inner_optimizers(self.model))

    def add_measurement(self, batch: Any, position: TrainingPosition, *, is_logged: bool) -> None:
        """Measure `batch` for the verdict and, if `is_logged`, for the frames."""
        measurement, values = self._measure(batch, position)
        if is_logged:
            self._log.writer.add_sample(measurement)
        self.run.add_measurement(measurement)
        self._fill_loss_gap(measurement)
        self.failures.add_sample(self.probe, values, position.checkpoint)
        if self.buffer.count >= STATISTICS_GROWTH_RATIO * max(self._described_batch_count, 2):
            self.update_data_statistics()
        self._merged.update_run(self.run, self.probe, values)

    def add_loss_window(self, window: LossWindow) -> None:
        """Add the mean training loss of some steps."""
        self.run.add_loss_window(window)
        self._log.invalidate_verdict()

    def update_data_statistics(self) -> None:
        """Compute the run's data statistics from the batches seen so far."""
        if self.buffer.count > self._described_batch_count:
            objectives = self.run.latest.model_spec.objectives
            self.run.data = self.buffer.compute_statistics(objectives, self.options.input_names)
            self._described_batch_count = self.buffer.count
            self._log.invalidate_verdict()

    def measure_inference_loss(self, batch: Any, state: Any) -> None:
        """Add the loss in inference mode to the latest measurement, unless it has one."""
        latest = self.run.latest
        if self.run.is_stale or not math.isnan(latest.inference_loss):
            return
        is_merged = (
            self._merged.batch is not None and latest.model_spec.batch_size >= MIN_BATCH_SIZE
        )
        batch = self._merged.batch if is_merged else batch
        latest.inference_loss = self.probe.measure_inference_loss(
            batch, self.probe.get_values(state)
        )
        if not is_merged:
            self._log.writer.amend_sample(latest.step, inference_loss=latest.inference_loss)
        self._log.invalidate_verdict()

    def store_fit_record(self) -> None:
        """Keep the initial weights for `kip.rewind` if the current weights have findings."""
        findings = self._log.verdict.findings
        set_fit_record(self.model, self.failures.record.finish(findings) if findings else None)

    def close(self) -> None:
        """Release the writers and the copies of the weights."""
        if self.uses_weight_average:
            self.store_fit_record()  # `fit` has assigned the averaged weights since the last step
        self._log.find_loaded_layers = None
        self._log.writer.close()
        self.probe.clear_weight_history()

    def _measure(self, batch: Any, position: TrainingPosition) -> tuple[Measurement, list]:
        if not self.probe.is_current():  # a callback has frozen a layer, or compiled again
            self.probe = make_monitor_probe(self.model, self.options.loss, compiles=self._compiles)
            self.probe.input_names = self.options.input_names
        values = self.probe.get_values(position.state)
        measurement = self.probe.measure(batch, values)
        measurement.epoch, measurement.step = position.epoch, position.step
        if (loss := position.epoch_loss) is not None:
            measurement.training_loss = loss.training_loss
            measurement.validation_loss = loss.validation_loss
        return measurement, values

    def _fill_loss_gap(self, measurement: Measurement) -> None:
        """Let a sample stand for the steps whose losses a huge one hides in the running mean."""
        windows, step = self.run.loss_windows, measurement.step
        if self.has_missing_windows and windows and math.isfinite(measurement.loss):
            if (length := step - windows[-1].last_step) > 0:
                self.add_loss_window(LossWindow(step, length, measurement.loss))
        self.has_missing_windows = False

    def _create_fit_record(self, step: int, values: list) -> FitRecord:
        checkpoint = self.probe.copy_to_host(get_mutable_variables(self.model), values)
        return FitRecord(checkpoint, self.probe.get_step_count(values), step)

    def _find_loaded_layers(self) -> frozenset[str]:
        initial = self.failures.record.initial_weights
        values = initial.substitute_values(initial.variables, initial.variables)
        try:
            return find_loaded_layers(
                self.model, dict(zip(map(id, initial.variables), values, strict=True))
            )
        except Exception:
            logger.info("The origin of the weights could not be determined", exc_info=True)
            return frozenset()
