"""Keep the weights of a fit's last healthy sample, and trace a later failure to its batch."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_init_plus.backends import backend
from keras_init_plus.data import bad_examples
from keras_init_plus.measurement.errors import suppress_and_log
from keras_init_plus.measurement.probe import Probe
from keras_init_plus.monitoring.loss_tracker import JUMP_RATIO, TrackedStep
from keras_init_plus.monitoring.replay import replay_steps
from keras_init_plus.state.checkpoint import Checkpoint
from keras_init_plus.state.checkpoint_schedule import MIN_INTERVAL, CheckpointSchedule
from keras_init_plus.state.fit_record import FitRecord, RestorePoint, set_fit_record
from keras_init_plus.types.run import CorruptBatch, NonFiniteLossEvent, Run, has_non_finite_values

#: A sample is worth keeping if its loss is below an untrained model's by this fraction, and if it
#: has lost at most this fraction of the best sample's gain.
MIN_GAIN, MAX_LOST_FRACTION = 0.1, 0.25
#: Momentum goes on doing damage for up to this many steps after a corrupt batch.
SETTLING_STEP_COUNT = 64
#: In one session, at most this many jumps of the loss are traced.
MAX_TRACED_JUMP_COUNT = 8


class LateFailureTracker:
    """Holds the `FitRecord` of one session.

    Args:
        model: The model.
        run: The session's run.
        record: Has the initial weights.
    """

    def __init__(self, model: keras.Model, run: Run, record: FitRecord) -> None:
        self._model, self._run, self.record = model, run, record
        #: The `x` and `y` of the fit, in which offending examples are looked up.
        self.arrays: tuple[Any, Any] = None, None
        self._best_loss, self._traced_count = run.latest.loss, 0
        self._schedule = CheckpointSchedule(record.initial_step)
        self._schedule.set_capacity(MIN_INTERVAL)
        run.healthy_step = None  # an earlier session's weights are gone
        set_fit_record(model, record)

    def add_sample(self, probe: Probe, values: list, shared: Checkpoint | None) -> None:
        """Keep the weights among `values` if the run's latest measurement is healthy.

        `shared` is a checkpoint of the same state, if another callback has one.
        """
        run, step = self._run, self._run.latest.step
        self._schedule.is_on_host = backend.is_on_host(values[:1])
        if not ((shared is not None or self._schedule.is_due(step)) and self._is_healthy()):
            return
        variables = self.record.initial_weights.variables
        if shared is not None:
            weights = shared.select_variables(variables)
        else:
            try:
                with self._schedule.measure_cost():
                    weights = probe.copy_to_host(variables, values)
            except MemoryError:
                return  # the older weights stay
        self._schedule.mark_checkpoint(step)
        point = RestorePoint(step, weights, probe.get_step_count(values))
        self.record = dataclasses.replace(self.record, last_healthy=point)
        run.healthy_step, run.corrupt_batch = step, None
        self._best_loss = min(self._best_loss, self._get_current_loss())
        set_fit_record(self._model, self.record)

    def trace_non_finite_loss(self, probe: Probe, steps: Sequence[TrackedStep], state: Any) -> None:
        """Record that the last of `steps` is the first with a non-finite loss, and replay them."""
        run = self._run
        previous_loss = run.loss_windows[-1].loss if run.loss_windows else run.initial_state.loss
        run.non_finite_event = event = NonFiniteLossEvent(steps[-1].number, previous_loss)
        event.replays += replay_steps(probe, steps, self.record.initial_weights, state)
        # A ReLU can hide NaN inputs from the loss, so that the next step's is the first.
        for step, replay in zip(steps, event.replays, strict=False):
            if has_non_finite_values(replay) and not event.examples:
                event.examples = self._describe_examples(step, None, needs_non_finite=True)

    def trace_jump(self, probe: Probe, steps: Sequence[TrackedStep], state: Any) -> bool:
        """Return whether the loss of the second of `steps` jumped because its batch is corrupt."""
        if self._traced_count >= MAX_TRACED_JUMP_COUNT:
            return False
        self._traced_count += 1
        replays = replay_steps(probe, steps, self.record.restore_points[-1].weights, state)
        if len(replays) < 2 or not math.isfinite(usual_loss := replays[0].loss):
            return False
        if not replays[1].loss > JUMP_RATIO * max(abs(usual_loss), replays[0].baseline_loss):
            return False
        if self._run.corrupt_batch is None:
            examples = self._describe_examples(steps[1], steps[0])
            batch = CorruptBatch(steps[1].number, replays[1].loss, usual_loss, examples)
            self._run.corrupt_batch = batch
        return True

    def _get_current_loss(self) -> float:
        """Diverged weights may still fit one small batch, so the training loss counts too."""
        return max(self._run.latest.loss, self._run.recent_loss)

    def _is_healthy(self) -> bool:
        run, latest = self._run, self._run.latest
        untrained_loss = latest.baseline_loss + latest.penalty
        untrained_loss = run.initial_state.loss if math.isnan(untrained_loss) else untrained_loss
        gain = untrained_loss - self._get_current_loss()
        corrupt = run.corrupt_batch
        return (
            (corrupt is None or latest.step >= corrupt.step + SETTLING_STEP_COUNT)
            and not has_non_finite_values(latest)
            and gain > MIN_GAIN * abs(untrained_loss)
            and gain >= (1 - MAX_LOST_FRACTION) * (untrained_loss - self._best_loss)
        )

    def _describe_examples(
        self, step: TrackedStep, healthy: TrackedStep | None, *, needs_non_finite: bool = False
    ) -> str:
        with suppress_and_log(f"The batch of step {step.number} could not be examined"):
            batch = bad_examples.read_batch(self._model, step.batch)
            reference = healthy and bad_examples.read_batch(self._model, healthy.batch)
            found = bad_examples.find_bad_values(batch, reference or None)
            if found is not None and (found.is_non_finite or not needs_non_finite):
                return str(found.locate_in_arrays(batch, *self.arrays))
        return ""
