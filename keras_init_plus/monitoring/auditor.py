"""Run the tests that need more than one batch or one pass, for the monitor, `check` and `mend`."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_init_plus.data import batches, evaluation, invariants, sampling
from keras_init_plus.data.labels import LabelFormat, convert_to_labels, find_label_format
from keras_init_plus.data.predictability import (
    Design,
    make_design,
    measure_predictability,
    measure_transfer,
)
from keras_init_plus.data.statistics import InputNames, compute_data_statistics
from keras_init_plus.diagnostics import outcome, progress
from keras_init_plus.keras_internals import KerasCompatibilityError
from keras_init_plus.measurement.batch_statistics import get_stored_variance
from keras_init_plus.measurement.invariants import InvariantTester
from keras_init_plus.measurement.metrics import MetricTester
from keras_init_plus.measurement.probe import Probe
from keras_init_plus.measurement.scoring import ValidationScorer
from keras_init_plus.types.audit import Audit
from keras_init_plus.types.model_spec import Objective
from keras_init_plus.types.run import Run

logger = logging.getLogger(__name__)

#: A model's scores are measured on about this many examples, and at least one batch.
MAX_SCORED_EXAMPLE_COUNT = 512
MAX_MESSAGE_LENGTH = 200
SPLIT_NAMES = ("training", "validation")


class AuditData(NamedTuple):
    """Samples of the data, as NumPy batches."""

    #: From all over one epoch, and from the validation data.
    training: Sequence[tuple]
    validation: Sequence[tuple] = ()
    #: These need no inputs: a larger sample of the validation data, and batches of one epoch as
    #: `fit` forms them, in its order.
    validation_targets: Sequence[tuple] = ()
    ordered: Sequence[tuple] = ()
    #: All training inputs, if they are arrays.
    x: Any = None
    is_split: bool = False

    def with_validation(self, validation_data: Any, batch_size: int) -> AuditData:
        """Return it with samples of `validation_data`, as `fit` takes that."""
        data = self._replace(validation=evaluation.draw_batches(validation_data, batch_size))
        if not isinstance(validation_data, tuple | list):
            return data
        _, y, sample_weight = keras.utils.unpack_x_y_sample_weight(tuple(validation_data))
        targets = None if y is None else sampling.subsample_examples(None, y, sample_weight)
        return data._replace(validation_targets=[targets] if targets else [])


class Auditor:
    """Fills in `run.audit`. A test that raises an exception is listed in `run.audit.skipped`."""

    def __init__(self, run: Run, probe: Probe, data: AuditData) -> None:
        self.run, self.probe, self.data = run, probe, data
        self._audit, self._objectives = run.audit, run.latest.model_spec.objectives
        self._skip_on_error = functools.partial(skip_on_error, run.audit)
        self._tester = InvariantTester(probe, data.training[0])

    def test_initial_state(self, values: list) -> None:
        """Run all the tests that need no training."""
        self.test_order()
        self.test_data()
        if not self._audit.has_tested_model:
            self.test_setup(values)
            self.test_model(values)

    def test_order(self) -> None:
        """Test whether the training batches are sorted by class, or all the same."""
        audit, data = self._audit, self.data
        with self._skip_on_error("the order of the data"):
            inputs = [batch[0] for batch in data.training]
            audit.repeats_one_batch = data.x is None and invariants.repeats_one_batch(inputs)
            labels = self._get_labels(data.ordered)
            if labels and labels[0].shape[1] == 1:
                labels = [each[:, 0] for each in labels]
                audit.batch_purity = invariants.measure_batch_purity(labels)
                audit.has_shuffled_order = invariants.has_shuffled_order(labels)

    def test_data(self) -> None:
        """Look for the target among the inputs, and compare the training and validation data."""
        self._audit.is_split, batch = self.data.is_split, _join_batches(self.data.training)
        if self._objectives:
            with self._skip_on_error("the target among the inputs"):
                y, inputs = self._get_targets(batch), self.run.data.inputs
                self._audit.leaked_column = invariants.find_leaked_column(batch[0], y, inputs)
        if self.data.validation:
            with self._skip_on_error("the validation data"):
                self._compare_with_validation(batch[0] if self.data.x is None else self.data.x)

    def test_model(self, values: list) -> None:
        """Test what the model's outputs depend on, with `values` for its variables."""
        audit, tester = self._audit, self._tester
        audit.has_tested_model = True
        with self._skip_on_error("the variables that the model reads"):
            audit.untracked_variables = tester.find_untracked_variables(values)
        with self._skip_on_error("the dependence of outputs on their batch"):
            audit.batch_dependence = tester.measure_batch_dependence(values)
        if self._objectives:
            with self._skip_on_error("the dependence of outputs on later tokens"):
                y = self._get_targets(tester.batch)
                audit.future_dependence = tester.measure_future_dependence(y, values)

    def test_setup(self, values: list) -> None:
        """Read the statistics of pretrained layers, and test the compiled metrics."""
        by_id = self.probe.index_values(values)
        with self._skip_on_error("the stored batch-norm statistics"):
            if not self.probe.get_step_count(values):  # later, the statistics may merely lag
                self._audit.stored_variance = get_stored_variance(self.probe.model, by_id)
        self.test_metrics()

    def test_metrics(self) -> None:
        """Test the compiled metrics of each output that has a loss."""
        audit = self._audit
        audit.metric_mismatches = ()
        for objective in self._objectives if self.probe.loss is None else ():
            with self._skip_on_error("the compiled metrics"):
                y, label_format = self._describe_targets(objective)
                tester = MetricTester(self.probe.model, objective, y, label_format)
                audit.metric_mismatches += tuple(tester.find_mismatches())
                audit.has_custom_threshold |= tester.has_custom_threshold

    def score_model(self, values: list, names: Sequence[str] = SPLIT_NAMES) -> None:
        """Score the model in inference mode on the training and the validation data."""
        with self._skip_on_error("the final loss"):
            for name in names:
                if batch_list := getattr(self.data, name):
                    size = batches.count_examples(batch_list[0])
                    stride = math.ceil(len(batch_list) * size / max(MAX_SCORED_EXAMPLE_COUNT, size))
                    scorer = ValidationScorer(self.probe, batch_list[::stride])
                    if not scorer.uses_custom_step:
                        setattr(self._audit, f"{name}_score", scorer.score(self.probe, values))

    def fit_simple_models(self) -> None:
        """Measure how well the inputs predict the targets, without the user's model."""
        audit = self._audit
        if not self._objectives or audit.training_predictability is not None:
            return
        with self._skip_on_error("a linear model of the data"):
            training, validation = (
                self.make_design(_join_batches(each)) if each else None
                for each in (self.data.training, self.data.validation)
            )
            if training is not None:
                audit.training_predictability = measure_predictability(training)
            if validation is not None:
                audit.validation_predictability = measure_predictability(validation)
            if training is not None and validation is not None:
                audit.transfer_score = measure_transfer(training, validation)

    def test_outcome(self, run: Run, values: list, names: Sequence[str] = SPLIT_NAMES) -> None:
        """Take the costly measurements that the losses of `run`, which shares the audit, need."""
        if progress.has_non_finite_state(run):
            return
        majority_fraction = math.nan
        with self._skip_on_error("the frequency of the classes"):
            if labels := self._get_labels([_join_batches(self.data.training)]):
                majority_fraction = (
                    np.unique(labels[0], return_counts=True)[1].max() / labels[0].size
                )
        if outcome.needs_scores(run, majority_fraction):
            self.score_model(values, names)
        if outcome.is_poor(run):
            self.fit_simple_models()

    def make_design(self, batch: tuple) -> Design | None:
        """Return the rows for a regression of the first objective's targets on `batch[0]`."""
        label_format = self._describe_targets(self._objectives[0])[1]
        return make_design(batch[0], self._get_targets(batch), label_format)

    def _compare_with_validation(self, training_inputs: Any) -> None:
        data, names = self.data, self.probe.input_names
        x, *rest = _join_batches(data.validation)
        targets = _join_batches(data.validation_targets or [(None, *rest)])
        has_targets = len(targets) > 1 and targets[1] is not None
        statistics = compute_data_statistics(
            targets, self._objectives if has_targets else (), names
        )
        inputs = compute_data_statistics((x,), (), names)
        self.run.validation = dataclasses.replace(
            statistics, inputs=inputs.inputs, example_count=inputs.example_count
        )
        self._audit.overlap_fraction = invariants.measure_overlap(training_inputs, x)
        training = self._get_labels(
            data.ordered if data.x is None and data.ordered else data.training
        )
        if training and has_targets and training[0].shape[1] == 1:
            self._audit.labels = invariants.compare_labels(
                np.concatenate(training)[:, 0], self._get_labels([targets])[0][:, 0]
            )

    def _describe_targets(self, objective: Objective) -> tuple[np.ndarray, LabelFormat | None]:
        y = _join_batches(
            [(keras.tree.flatten(b[1])[objective.target],) for b in self.data.training]
        )
        statistics = compute_data_statistics((None, y[0]), (), InputNames()).targets[0]
        return y[0], find_label_format(objective, statistics)

    def _get_targets(self, batch: tuple) -> np.ndarray:
        return keras.tree.flatten(batch[1])[self._objectives[0].target]

    def _get_labels(self, batch_list: Sequence[tuple]) -> list[np.ndarray]:
        label_format = self._describe_targets(self._objectives[0])[1] if self._objectives else None
        if label_format is None:
            return []
        return [convert_to_labels(self._get_targets(each), label_format) for each in batch_list]


@contextlib.contextmanager
def skip_on_error(audit: Audit, subject: str) -> Iterator[None]:
    """List `subject` in `audit.skipped` if the block raises an exception."""
    audit.skipped.pop(subject, None)
    try:
        with np.errstate(all="ignore"):
            yield
    except KerasCompatibilityError:
        raise
    except Exception as error:
        logger.info("The test of %s failed", subject, exc_info=True)
        message = " ".join(str(error).split())[:MAX_MESSAGE_LENGTH]
        audit.skipped[subject] = f"not tested: {subject} ({type(error).__name__}: {message})"


def _join_batches(batch_list: Sequence[tuple]) -> tuple:
    """Return the batches as one; only the first if their shapes differ."""
    return sampling.join_examples(batch_list) or batch_list[0]
