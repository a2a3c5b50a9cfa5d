"""Score a model on validation batches, by a loss that no fix can change."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_init_plus import keras_internals
from keras_init_plus.backends import backend
from keras_init_plus.data import batches, sampling
from keras_init_plus.data.labels import (
    LabelFormat,
    convert_to_labels,
    find_label_format,
    score_labels,
)
from keras_init_plus.data.statistics import InputNames, compute_data_statistics
from keras_init_plus.introspection import calls
from keras_init_plus.introspection.objectives import get_objectives, has_custom_loss
from keras_init_plus.introspection.optimizers import has_custom_step
from keras_init_plus.introspection.paths import get_layer_paths
from keras_init_plus.keras_internals import KerasCompatibilityError
from keras_init_plus.measurement import passes
from keras_init_plus.measurement.probe import Probe
from keras_init_plus.measurement.score_terms import (
    ScoreTerm,
    compute_output_variance,
    compute_term_loss,
    predict_labels,
)
from keras_init_plus.types.data_statistics import TargetStatistics
from keras_init_plus.types.model_spec import CROSS_ENTROPIES, LossFamily, Objective
from keras_init_plus.types.score import ClassificationScore, Score

#: Batches are merged while a pass holds fewer activations than this.
MAX_ACTIVATION_COUNT = 2**21
#: Merging leaves out at most this fraction of the batches.
MAX_OMITTED_FRACTION = 0.05
#: A score takes at most this many passes, unless it needs more to cover the lesser of these
#: numbers of examples and of target values.
DEFAULT_PASS_COUNT, MIN_EXAMPLE_COUNT, MIN_TARGET_COUNT = 12, 512, 2048
#: Among this many examples, one more hardly changes the best constant.
LARGE_EXAMPLE_COUNT = 256
#: A custom `train_step` is run on at most this many batches.
MAX_CUSTOM_STEP_BATCHES = 8


class ValidationScorer:
    """Computes the loss in inference mode, under the first model's `loss_weights`.

    A cross-entropy is computed from the outputs and the labels alone, so it is comparable between
    output activations and `from_logits`. Any other loss is the first model's. `add_loss` terms
    count, and regularizers do not. A model with a loss only in its `train_step` is scored by that.

    Args:
        probe: Of the model as it was given. It must have taken a sample.
        validation: Batches in NumPy.
        is_unseen: False if the model trains on these batches too.
        replaces_losses: Whether to use a plain loss that suits the targets for every output.
        max_pass_count: A larger model is scored on an evenly spaced subset of the batches.
    """

    def __init__(
        self,
        probe: Probe,
        validation: Sequence[tuple],
        *,
        is_unseen: bool = True,
        replaces_losses: bool = False,
        max_pass_count: int = DEFAULT_PASS_COUNT,
    ) -> None:
        group_size = _count_mergeable_batches(validation[0], probe)
        validation = _select_batches(validation, max_pass_count * group_size)
        self._batches = _merge_batches(validation, group_size)
        self._replaces_losses = replaces_losses
        self._validation, self._is_unseen = validation, is_unseen
        self._terms: list[ScoreTerm] | None = None
        self._baseline_loss: float | None = None
        model, has_targets = probe.model, len(validation[0]) > 1 and validation[0][1] is not None
        is_callable = type(model).call is not keras.Model.call
        #: Whether the loss comes from the model's own `train_step`.
        self.uses_custom_step = has_custom_step(model) and not (
            is_callable and has_targets and model.loss is not None
        )

    @property
    def has_plain_losses(self) -> bool:
        """Whether the score is the same whatever loss the model is compiled with."""
        return bool(self._terms) and all(term.family for term in self._terms or ())

    def score(self, probe: Probe, values: list | None = None) -> Score:
        """Return the score of the probe's model, with `values` in place of its variables'."""
        values = probe.get_values() if values is None else values
        while not self.uses_custom_step:
            try:
                return self._score_outputs(probe, values)
            except FloatingPointError:  # a range check met NaN
                return Score(math.inf)
            except Exception as error:
                if self._baseline_loss is not None or isinstance(error, KerasCompatibilityError):
                    raise
                if len(self._batches) < len(self._validation):  # a layer may fix the batch size
                    self._batches = list(self._validation)
                elif has_custom_step(probe.model):  # it may use `call` and the loss differently
                    self.uses_custom_step = True
                else:
                    raise
        # The step may log a running mean, which must not include earlier batches.
        metric_ids = set(map(id, probe.model.metrics_variables))
        values = [
            ops.zeros_like(value) if id(variable) in metric_ids else value
            for variable, value in zip(probe.variables, values, strict=True)
        ]
        tensors = map(batches.convert_to_tensors, self._validation[:MAX_CUSTOM_STEP_BATCHES])
        return Score(float(np.mean([probe.replay(batch, values).loss for batch in tensors])))

    def score_shuffled_inputs(self, probe: Probe, values: list) -> float:
        """Return the loss when each batch's inputs are in a random order, and its targets not."""
        rng, shuffled = np.random.default_rng(0), copy.copy(self)

        def shuffle_inputs(batch: tuple) -> tuple:
            order = rng.permutation(batches.count_examples(batch))
            return keras.tree.map_structure(lambda part: part[order], batch[0]), *batch[1:]

        shuffled._batches = list(map(shuffle_inputs, self._batches))
        shuffled._validation = list(map(shuffle_inputs, self._validation))
        return shuffled.score(probe, values).loss

    @np.errstate(all="ignore")
    def _score_outputs(self, probe: Probe, values: list) -> Score:
        def read_results(batch: tuple) -> Any:
            results = probe.run_inference(
                self._evaluate_batch, batches.convert_to_tensors(batch), values
            )
            # Copies, since small tensors that outlive large ones fragment the heap on a CPU.
            return [[v if v is None else np.array(backend.to_numpy(v)) for v in r] for r in results]

        numbers, masks, predictions = map(list, zip(*map(read_results, self._batches), strict=True))
        sizes = list(map(batches.count_examples, self._batches))
        loss, baseline_loss, variance = np.average(np.array(numbers, float), 0, sizes).tolist()
        if self._baseline_loss is None:
            self._baseline_loss = self._compute_baseline_loss(masks)
        if self.has_plain_losses:
            baseline_loss = self._baseline_loss
        elif not self._terms and math.isclose(baseline_loss, loss, rel_tol=1e-6):
            baseline_loss = math.nan  # `compute_loss` ignores the predictions that it is given
        labels = self._score_labels(predictions, masks) if predictions[0] else None
        return Score(loss if math.isfinite(loss) else math.inf, baseline_loss, variance, labels)

    def _score_labels(
        self, predictions: list[list], masks: list[list]
    ) -> ClassificationScore | None:
        """Score the first term's labels, except those that are masked, ignored or of weight 0."""
        assert self._terms and self._label_format
        objective, pairs = self._terms[0].objective, []
        for batch, (predicted,), (mask, *_) in zip(self._batches, predictions, masks, strict=True):
            _, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
            targets, weights = keras.tree.flatten(y), keras.tree.flatten(sample_weight)
            labels = convert_to_labels(targets[objective.target], self._label_format).ravel()
            is_counted = labels != objective.ignored_class
            for factor in (mask, weights[objective.target if len(weights) == len(targets) else 0]):
                if factor is not None and not labels.size % factor.size:
                    is_counted &= factor.ravel().repeat(labels.size // factor.size) != 0
            if predicted.size == labels.size:
                pairs.append(np.stack([labels, predicted.ravel()])[:, is_counted])
        joined = np.concatenate([np.zeros((2, 0), int), *pairs], 1)
        return score_labels(*joined) if joined.size else None

    def _evaluate_batch(self, model: keras.Model, batch: Any) -> tuple[list, list, list]:
        """Return the loss, baseline loss and output variance; the masks; any predicted labels."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        predictions = calls.call_model(model, x, training=False)
        objectives = get_objectives(model, y, predictions, lambda _: -1)
        if self._terms is None:
            self._terms = [ScoreTerm(*pair, self._select_family(pair[0])) for pair in objectives]
        outputs, targets = keras.tree.flatten(predictions), keras.tree.flatten(y)
        weights = keras.tree.flatten(sample_weight)

        def compute_loss(predictions: Any) -> Any:
            if not self._terms:
                return passes.compute_total_loss(model, None, batch, predictions, False)
            return sum(
                term.objective.weight
                * compute_term_loss(
                    term,
                    keras.tree.flatten(predictions)[term.objective.output],
                    targets[term.objective.target],
                    weights[term.objective.target if len(weights) == len(targets) else 0],
                    current.from_logits,
                )
                for term, (current, _) in zip(self._terms, objectives, strict=True)
            )

        loss, unknown = compute_loss(predictions), ops.convert_to_tensor(math.nan)
        if self._terms:
            loss += sum(ops.sum(ops.cast(term, "float32")) for term in _get_model_terms(model))
        baseline_loss = unknown
        if not self.has_plain_losses and (y is not None or has_custom_loss(model)):
            by_output = {t.objective.output: targets[t.objective.target] for t in self._terms}
            baseline_loss = passes.compute_constant_loss(compute_loss, predictions, by_output)
        first = next(filter(calls.is_float, calls.flatten_tensors(predictions)), unknown)
        variance = compute_output_variance(first) if len(first.shape) else unknown
        labels = []
        if self._terms and self._label_format:
            output, from_logits = (
                outputs[self._terms[0].objective.output],
                objectives[0][0].from_logits,
            )
            labels.append(predict_labels(output, self._label_format, from_logits))
        masks = [keras_internals.get_mask(outputs[term.objective.output]) for term in self._terms]
        return [loss, baseline_loss, variance], masks, labels

    def _select_family(self, objective: Objective) -> LossFamily | None:
        """Return the plain loss that suits the targets, even where the model's own does not."""
        y, units = self._targets[objective.target], (objective.shape or (1,))[-1]
        if y is None or y.nonfinite or objective.family == "other":
            return None
        has_label_shape = math.prod(y.shape) * units == math.prod(objective.shape)
        if units > 1 and has_label_shape and not y.non_integer_fraction:
            is_in_range = 0 <= y.low <= y.high < units or objective.ignored_class is not None
            return "sparse" if is_in_range else None
        if math.prod(y.shape) != math.prod(objective.shape):
            return None
        if objective.family in CROSS_ENTROPIES:
            if not 0 <= y.low <= y.high <= 1:
                return "squared"
            return "categorical" if units > 1 and y.unnormalized_fraction < 0.01 else "binary"
        if objective.family == "regression":
            return "absolute" if self._replaces_losses else None
        return objective.family

    @functools.cached_property
    def _targets(self) -> Sequence[TargetStatistics | None]:
        labeled = [(None, batch[1]) for batch in self._batches]
        return compute_data_statistics(
            sampling.join_examples(labeled) or labeled[0], (), InputNames()
        ).targets

    @functools.cached_property
    def _label_format(self) -> LabelFormat | None:
        assert self._terms
        objective = self._terms[0].objective
        return find_label_format(objective, self._targets[objective.target])

    def _compute_baseline_loss(self, masks: list[list]) -> float:
        """Return the best constant's loss in closed form, given each batch's masks."""
        if not self.has_plain_losses:
            return math.nan
        parts = [
            ((None, *batch[1:]), each) for batch, each in zip(self._batches, masks, strict=True)
        ]
        # The constant for an example comes from the others. One that the model saw counts too.
        example_count = sum(map(batches.count_examples, self._batches))
        repeats = 1 if self._is_unseen else math.ceil(LARGE_EXAMPLE_COUNT / example_count)
        if (joined := sampling.join_examples(parts * repeats)) is not None:
            parts = [joined]
        losses = []
        for batch, batch_masks in parts:
            objectives = [_make_plain_objective(term, batch[1]) for term in self._terms or ()]
            losses.append(
                compute_data_statistics(batch, objectives, InputNames(), batch_masks).baseline_loss
            )
        return float(np.mean(losses))


def _count_mergeable_batches(batch: tuple, probe: Probe) -> int:
    """Return how many batches like `batch` the memory of one pass allows."""
    if batches.get_fixed_batch_size(probe.model, None):
        return 1
    activation_count = probe.activations_per_example * batches.count_examples(batch)
    return max(1, int(MAX_ACTIVATION_COUNT // max(activation_count, 1)))


def _select_batches(validation: Sequence[tuple], max_count: int) -> list[tuple]:
    """Return `max_count` evenly spaced batches, or as many more as a reliable score needs."""
    min_count = min(
        MIN_EXAMPLE_COUNT / batches.count_examples(validation[0]),
        MIN_TARGET_COUNT / (sampling.count_elements(validation[0][1:2]) or 1),
    )
    count = min(len(validation), max(max_count, math.ceil(min_count)))
    return [validation[index * len(validation) // count] for index in range(count)]


def _merge_batches(validation: Sequence[tuple], max_group_size: int) -> list[tuple]:
    """Merge consecutive batches, since fewer passes take less time.

    All groups have one size, so that JAX compiles once. A small remainder is left out for that.
    """
    count = len(validation)
    sizes = range(min(max_group_size, count), 0, -1)
    size = next(size for size in sizes if count % size <= MAX_OMITTED_FRACTION * count)
    groups = [validation[end - size : end] for end in range(size, count + 1, size)]
    merged = [sampling.join_examples(group) for group in groups]
    return list(validation) if None in merged else merged


def _make_plain_objective(term: ScoreTerm, y: Any) -> Objective:
    """Return the term's objective with its plain loss, and the sequence length of `y`."""
    assert term.family is not None
    objective, target = term.objective, keras.tree.flatten(y)[term.objective.target]
    units = (objective.shape or (1,))[-1]
    positions = target[0].size // (1 if term.family == "sparse" else units)
    return objective._replace(family=term.family, is_plain=True, shape=(positions, units))


def _get_model_terms(model: keras.Model) -> list:
    """Return the `add_loss` terms of custom layers. Built-in layers add only regularizers."""
    custom = calls.select_custom_layers([model, *get_layer_paths(model).values()])
    return [term for layer in custom for term in keras_internals.get_added_losses(layer)]
