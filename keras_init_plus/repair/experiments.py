"""Locate a failure that no rule explains: in the data, the model, the optimizer or the evaluation.

The experiments are those of a person who debugs a network. Can the model overfit one batch? Does
it do better than with shuffled inputs? Does a simple model beat it? After which layer can the
targets no longer be predicted?
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_init_plus.data import batches, predictability
from keras_init_plus.diagnostics import outcome, progress
from keras_init_plus.diagnostics.rules import labels
from keras_init_plus.measurement.layer_outputs import LayerOutputReader
from keras_init_plus.monitoring.auditor import Auditor, skip_on_error
from keras_init_plus.numerics.baselines import compute_gain
from keras_init_plus.repair.diagnoser import BaselineDiagnoser, TrialDiagnoser
from keras_init_plus.repair.proposals import make_reference_candidate
from keras_init_plus.tuning.trials import TrialResult, TrialRunner
from keras_init_plus.types.audit import Predictability
from keras_init_plus.types.finding import Finding, Kind
from keras_init_plus.types.fixes import Advice, Fix

#: A model can overfit one batch if it gains this much on it. The second value is for targets
#: without a visible relation to the inputs, which a small model memorizes slowly.
MIN_BATCH_GAIN, MIN_UNRELATED_BATCH_GAIN = 0.15, 0.03
#: A layer has lost the targets if it and all later ones keep less than this fraction of the R².
MIN_RETAINED_R2_FRACTION = 1 / 3
#: Limits on the layers that are probed, and on the values per example that are kept of each.
MAX_PROBED_LAYER_COUNT, MAX_PROBED_VALUE_COUNT = 32, 1024


class LostTargets(NamedTuple):
    """The layer after which a probe can no longer predict the targets."""

    layer: str
    r2_before: float
    r2_after: float


@dataclasses.dataclass
class ExperimentResults:
    """What could not be measured is NaN or None."""

    step_count: int
    loss: float
    baseline_loss: float
    #: While training, and on the training data in inference mode.
    training_gain: float
    inference_gain: float
    #: On the validation data, with each batch's inputs in another order than its targets.
    shuffled_loss: float = math.nan
    #: The training loss on one repeated batch: a constant predictor's, and the model's lowest.
    batch_baseline_loss: float = math.nan
    batch_loss: float = math.nan
    data: Predictability | None = None
    lost_targets: LostTargets | None = None


def locate_fault(
    diagnoser: TrialDiagnoser,
    baseline_diagnoser: BaselineDiagnoser,
    runner: TrialRunner,
    baseline: TrialResult,
    step_count: int,
) -> Finding:
    """Run the experiments, one of which takes `step_count` steps. `baseline` must have run last."""
    evaluator, auditor = diagnoser.evaluator, baseline_diagnoser.auditor
    audit, probe, values = auditor.run.audit, evaluator.get_probe(), evaluator.get_trained_values()
    auditor.fit_simple_models()
    results = ExperimentResults(
        baseline.step_count,
        baseline.loss,
        baseline.reference_loss,
        outcome.get_training_gain(baseline_diagnoser.run),
        audit.training_score.gain if audit.training_score else math.nan,
        data=audit.training_predictability,
    )
    with skip_on_error(audit, "shuffled inputs"):
        results.shuffled_loss = evaluator.scorer.score_shuffled_inputs(probe, values)
    with skip_on_error(audit, "the probes of each layer"):
        results.lost_targets = _probe_layers(auditor, values)
    if runner.budget.remaining >= step_count:
        runner.budget.spend(step_count)
        with skip_on_error(audit, "overfitting one batch"):
            initial = diagnoser.measure_initial_state(baseline.candidate)
            diagnoser.restore_given_model()
            candidate = make_reference_candidate(probe.model, initial)
            loss = evaluator.overfit_batch(candidate, step_count)
            results.batch_loss = loss - initial.latest.penalty
            results.batch_baseline_loss = float(
                np.fmin(initial.latest.baseline_loss, initial.latest.loss)
            )
    return interpret_results(results)


def interpret_results(results: ExperimentResults) -> Finding:
    """Return the finding that names where the fault is, with the numbers of all experiments."""
    kind: Kind = "not_learning"
    fix: Fix
    layer, lost, is_unrelated = None, results.lost_targets, labels.is_unrelated(results.data)
    min_batch_gain = MIN_UNRELATED_BATCH_GAIN if is_unrelated else MIN_BATCH_GAIN
    if results.training_gain >= progress.LEARNING_GAIN:
        if results.inference_gain < outcome.MIN_RETAINED_GAIN_FRACTION * results.training_gain:
            location, kind = "the evaluation", "inference_gap"
            fix = Advice("Look for a layer that computes a different result with training=False.")
        else:
            location, kind = "the data", "generalization_gap"
            fix = Advice(
                "Check that the validation data is like the training data, or get more data."
            )
            if is_unrelated:
                kind, fix = "label_mismatch", labels.PAIR_LABELS
    elif lost is not None:
        location, kind, layer = "the model", "bottleneck", lost.layer
        fix = Advice("Check this layer's width, axis and activation: its output loses the targets.")
    elif compute_gain(results.batch_loss, results.batch_baseline_loss) < min_batch_gain:
        location = "the model"
        fix = Advice(
            "Check that the output can reach the targets, and that the loss is differentiable."
        )
    elif is_unrelated:
        location, kind, fix = "the data", "label_mismatch", labels.PAIR_LABELS
    else:
        location = "the optimizer or the length of training"
        fix = Advice("Train for longer, or try kip.find_learning_rate with a larger max_steps.")
    evidence = " ".join([f"Experiments point to {location}.", *_describe_results(results)])
    numbers = {
        "loss": results.loss,
        "shuffled_loss": results.shuffled_loss,
        "batch_loss": results.batch_loss,
    }
    return Finding(kind, "warning", layer, results.step_count, evidence, fix, numbers)


def _describe_results(results: ExperimentResults) -> Iterator[str]:
    shuffled = (
        ""
        if math.isnan(results.shuffled_loss)
        else f", {results.shuffled_loss:.3g} with shuffled inputs"
    )
    yield (
        f"The validation loss is {results.loss:.3g}{shuffled}, and {results.baseline_loss:.3g} "
        "without learning."
    )
    if results.training_gain >= progress.LEARNING_GAIN:
        yield (
            f"The training loss is {results.training_gain:.0%} below a constant predictor's, and "
            f"{results.inference_gain:.0%} with training=False."
        )
    if not math.isnan(results.batch_loss):
        yield (
            f"On one repeated batch, the loss goes from {results.batch_baseline_loss:.3g} to "
            f"{results.batch_loss:.3g}."
        )
    if (data := results.data) is not None:
        yield (
            f"From the inputs, a linear model explains {max(data.linear_r2, 0):.0%} of the "
            f"targets' variance, and a kernel model {max(data.r2, 0):.0%}."
        )
    if (lost := results.lost_targets) is not None:
        yield (
            f"A probe explains {lost.r2_before:.0%} before this layer, and "
            f"{max(lost.r2_after, 0):.0%} after it."
        )


def _probe_layers(auditor: Auditor, values: list) -> LostTargets | None:
    data, objectives = (
        auditor.run.audit.training_predictability,
        auditor.run.latest.model_spec.objectives,
    )
    if data is None or len(objectives[0].shape) > 1:  # pooled outputs cannot predict dense targets
        return None
    size = batches.count_examples(auditor.data.training[0])
    batch_list = [each for each in auditor.data.training if batches.count_examples(each) == size]
    batch_list = batch_list[: math.ceil(predictability.MAX_ROW_COUNT / size)]
    reader = LayerOutputReader(auditor.probe, _pool_output)
    outputs = [reader.read_outputs(batch[:1], values) for batch in batch_list]
    paths = [path for path, output in outputs[0].items() if len(output) == size]
    y = batches.concatenate_batches([batch[1] for batch in batch_list])

    def measure_r2(path: str) -> float:
        design = auditor.make_design((np.concatenate([each[path] for each in outputs]), y))
        return 0.0 if design is None else predictability.measure_predictability(design).r2

    stride = math.ceil(len(paths) / MAX_PROBED_LAYER_COUNT)
    r2 = {index: measure_r2(paths[index]) for index in range(len(paths) - 1, -1, -stride)}
    best = max(data.r2, *r2.values())
    last_kept = max((i for i in r2 if r2[i] >= MIN_RETAINED_R2_FRACTION * best), default=-1)
    # Any untrained network loses the targets in its output layer, and gradually before that.
    before = r2.get(last_kept, data.r2)
    for index in range(last_kept + 1, len(paths) - 1):
        if (after := r2.get(index) or measure_r2(paths[index])) < MIN_RETAINED_R2_FRACTION * best:
            is_sudden = (
                after < MIN_RETAINED_R2_FRACTION * before and best >= labels.MIN_PREDICTABLE_R2
            )
            is_hidden = any(
                outputs[0][p].shape[1] > outputs[0][paths[index]].shape[1] for p in paths[index:]
            )
            is_wide = outputs[0][paths[index]].shape[1] > math.prod(objectives[0].shape)
            return (
                LostTargets(paths[index], before, after)
                if is_sudden and (is_hidden or is_wide)
                else None
            )
        before = after
    return None


def _pool_output(output: Any) -> Any:
    """Return a row for each example, averaged over blocks of positions if it is long."""
    unit_count = output.shape[-1]
    output = ops.reshape(output, (output.shape[0], -1, unit_count))
    block_count = min(output.shape[1], max(1, MAX_PROBED_VALUE_COUNT // unit_count))
    block_size = output.shape[1] // block_count
    blocks = ops.reshape(
        output[:, : block_count * block_size], (-1, block_count, block_size, unit_count)
    )
    return keras.ops.reshape(ops.sum(blocks, 2), (output.shape[0], -1))
