"""An assertion for a user's own tests."""

from typing import Any

import keras

from keras_init_plus import arguments
from keras_init_plus.repair.advice import invalidates_result
from keras_init_plus.repair.examination import MIN_MAX_STEPS, Examination
from keras_init_plus.reporting.text import escape_control_characters
from keras_init_plus.tuning.evaluator import open_trials
from keras_init_plus.tuning.trial_data import FitArguments
from keras_init_plus.tuning.trials import TrialStatus


def assert_trainable(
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
    max_steps: int = 600,
) -> None:
    """Train a model briefly, and raise `AssertionError` with the findings unless it learns.

    It runs the diagnosis of `kip.mend`, whose arguments it takes, and leaves the model as it was.
    A leak or a wrong metric fails it too; overfitting does not. It takes a fifth of `max_steps`
    for a model that learns at once, and up to all of them for a slow one.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.Adam(0.01), "mse")
        >>> x = np.random.normal(size=(512, 4))
        >>> kip.assert_trainable(model, x, x.sum(1))
    """
    __tracebackhide__ = True  # for pytest
    max_steps = arguments.validate_integer("max_steps", max_steps, MIN_MAX_STEPS)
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
    with open_trials(model, fit, max_steps, verbose=0) as (snapshot, data, budget):
        examination = Examination(snapshot, data, budget, uses_whole_budget=True)
    trial, findings = examination.baseline, examination.findings
    if trial.error is not None and not any(each.severity == "error" for each in findings):
        raise trial.error
    if examination.is_learning and not any(map(invalidates_result, findings)):
        return
    result, step_count = trial.note, len(trial.training_losses)
    if trial.status is TrialStatus.COMPLETED:
        result = f"its validation loss is {trial.loss:.3g}, against {trial.reference_loss:.3g}"
        result += " without learning"
    lines = [f"Model {model.name!r} is not trainable as it is. After {step_count} steps, {result}."]
    lines += [line for finding in findings for line in str(finding).split("\n")]
    raise AssertionError("\n".join(map(escape_control_characters, lines)))
