"""The tensor operations of a score: each output's loss, its predicted labels and its variance."""

import math
from typing import Any, NamedTuple

from keras import ops

from keras_init_plus import keras_internals
from keras_init_plus.data.labels import LabelFormat
from keras_init_plus.types.model_spec import REGRESSIONS, LossFamily, Objective

#: Probabilities are clipped here, so that a few confident errors do not outweigh all the rest.
MIN_PROBABILITY = 1e-4
#: The variance across examples is measured on about this many values of each example.
MAX_VARIANCE_VALUE_COUNT = 2**12


class ScoreTerm(NamedTuple):
    """One output's part of the score."""

    objective: Objective
    #: The loss that the model was compiled with.
    loss: Any
    #: The plain loss that replaces it, or None.
    family: LossFamily | None


def compute_term_loss(term: ScoreTerm, output: Any, y: Any, weights: Any, from_logits: bool) -> Any:
    """Return the mean loss of one output."""
    if term.family is None:
        return ops.mean(ops.cast(term.loss(y, output, weights), "float32"))
    mask = keras_internals.get_mask(output)
    output = ops.reshape(ops.cast(output, "float32"), (-1, _count_units(output)))
    y = ops.reshape(ops.cast(y, "float32"), (output.shape[0], -1))
    counted = ops.ones((output.shape[0],)) if mask is None else _broadcast_rows(mask, output)
    if term.objective.ignored_class is not None:
        counted = counted * ops.cast(y[:, 0] != term.objective.ignored_class, "float32")
    if term.family in REGRESSIONS:
        losses = ops.sum(ops.abs(output - y) ** (2 if term.family == "squared" else 1), 1)
        losses = losses / output.shape[1]
    else:
        losses = _compute_cross_entropy(term.family, output, y, from_logits)
    losses = ops.where(counted > 0, losses, 0.0)
    if weights is not None:
        losses = losses * _broadcast_rows(weights, output)
    return ops.sum(losses) / ops.maximum(ops.sum(counted), 1.0)


def _compute_cross_entropy(family: LossFamily, output: Any, y: Any, from_logits: bool) -> Any:
    """Return the cross-entropy of each row. For labels, it makes few tensors of `output`'s size."""
    units = output.shape[1]
    if family == "binary":
        probabilities = ops.where(_are_logits(output, from_logits), ops.sigmoid(output), output)
        probabilities = ops.clip(probabilities, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return -ops.sum(y * ops.log(probabilities) + (1 - y) * ops.log1p(-probabilities), 1) / units

    def select_targets(rows: Any) -> Any:
        if family != "sparse":
            return rows
        return ops.take_along_axis(rows, ops.cast(ops.clip(y, 0, units - 1), "int32"), axis=1)

    floor = MIN_PROBABILITY / units
    if from_logits:
        selected, totals = select_targets(output), ops.sum(output, 1, keepdims=True)
        logs = ops.where(
            _are_logits(output, from_logits),
            ops.maximum(selected - ops.logsumexp(output, 1, keepdims=True), math.log(floor)),
            ops.log((selected + floor) / (totals + MIN_PROBABILITY)),
        )
    else:
        clipped = ops.clip(output, floor, 1)
        logs = ops.log(select_targets(clipped) / ops.sum(clipped, 1, keepdims=True))
    return -ops.sum(logs if family == "sparse" else y * logs, 1)


def predict_labels(output: Any, label_format: LabelFormat, from_logits: bool) -> Any:
    """Return the most probable label of each row."""
    if label_format is not LabelFormat.BINARY:
        return ops.argmax(output, -1)
    output = ops.cast(output, "float32")
    return ops.cast(output > ops.where(_are_logits(output, from_logits), 0, 0.5), "int32")


def compute_output_variance(output: Any) -> Any:
    """Return the variance across examples. `ops.var` compiles for each shape on TensorFlow."""
    odd_stride = (math.prod(output.shape[1:]) // MAX_VARIANCE_VALUE_COUNT) | 1
    rows = ops.cast(ops.reshape(output, (output.shape[0], -1))[:, ::odd_stride], "float32")
    deviations = rows - ops.sum(rows, 0, keepdims=True) / rows.shape[0]
    return ops.sum(deviations * deviations) / math.prod(rows.shape)


def _are_logits(output: Any, from_logits: bool) -> Any:
    """Return a boolean tensor. Outputs from 0 to 1 are probabilities, whatever `from_logits` is."""
    return ops.logical_and(from_logits, ops.logical_or(ops.min(output) < 0, ops.max(output) > 1))


def _count_units(output: Any) -> int:
    return output.shape[-1] if len(output.shape) > 1 else 1


def _broadcast_rows(values: Any, output: Any) -> Any:
    """Return one value for each row of the flattened `output`."""
    values = ops.reshape(ops.cast(values, "float32"), (-1, 1))
    if values.shape[0] > output.shape[0]:  # one for each unit too
        return ops.mean(ops.reshape(values, (output.shape[0], -1)), 1)
    repeats = output.shape[0] // values.shape[0]
    return ops.reshape(ops.broadcast_to(values, (values.shape[0], repeats)), (-1,))
