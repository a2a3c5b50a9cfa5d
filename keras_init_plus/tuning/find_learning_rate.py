"""Find a learning rate by short trial runs."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import pandas as pd

from keras_init_plus import arguments
from keras_init_plus.data import batches
from keras_init_plus.introspection import optimizers
from keras_init_plus.measurement.scoring import ValidationScorer
from keras_init_plus.reporting import plots
from keras_init_plus.tuning.evaluator import TrialEvaluator, open_trials
from keras_init_plus.tuning.learning_rate_search import (
    LearningRateSearch,
    get_initial_learning_rate,
)
from keras_init_plus.tuning.trial_data import FitArguments
from keras_init_plus.tuning.trials import (
    STEPS_PER_SCORING_PASS,
    Candidate,
    TrialRunner,
    tabulate_trials,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: A trial has `max_steps` over this many steps.
MAX_TRIAL_COUNT = 5


@dataclass(repr=False)
class LearningRateResult:
    """The result of `kip.find_learning_rate`.

    Attributes:
        rate: The rate to train at, or to make the peak of a schedule. It is about half of the
            best trial's, since a short run favors too high a rate.
        trials: A frame of `rate steps loss status note`, by rate. `loss` is on held-out examples,
            and infinite unless `status` is "completed".
        baseline_loss: The loss of a constant prediction on those rows, or NaN.
        notes: Caveats, such as that no rate made the model learn.
    """

    rate: float
    trials: pd.DataFrame
    baseline_loss: float
    notes: list[str]
    _curves: dict[float, tuple[float, ...]]

    def plot(self) -> "Figure":
        """Draw each trial's final loss against its rate, and its training loss step by step."""
        figure, ((by_rate, by_step),) = plots.make_figure(1)
        completed = self.trials[np.isfinite(self.trials.loss)]
        by_rate.plot(completed.rate, completed.loss, "o-", label="held-out loss")
        if (unfinished := self.trials.rate[~np.isfinite(self.trials.loss)]).size:
            by_rate.plot(
                unfinished,
                [0.97] * unfinished.size,
                "x",
                color="C3",
                transform=by_rate.get_xaxis_transform(),
                label="diverged or failed",
            )
        if math.isfinite(self.baseline_loss):
            by_rate.axhline(self.baseline_loss, ls="--", color="0.5", label="constant prediction")
        by_rate.axvline(self.rate, ls=":", color="C2", label=f"found: {self.rate:.2g}")
        by_rate.set(xscale="log", xlabel="learning rate", title="Loss after each trial")
        for rate, losses in sorted(self._curves.items()):
            by_step.plot(range(1, len(losses) + 1), losses, label=f"{rate:.2g}")
        is_positive = all(not loss <= 0 for losses in self._curves.values() for loss in losses)
        by_step.set(yscale="log" if is_positive else "linear", xlabel="step", title="Training loss")
        by_rate.legend(fontsize=8)
        by_step.legend(fontsize=8)
        return plots.register_with_pyplot(figure)

    def __repr__(self) -> str:
        table = self.trials.to_string(index=False, float_format="{:.3g}".format)
        return "\n".join([f"Learning rate: {self.rate:.2g}", table, *self.notes])


def find_learning_rate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int | None = None,
    class_weight: dict | None = None,
    shuffle: bool = True,
    max_steps: int = 200,
    verbose: int = 1,
) -> LearningRateResult:
    """Compare learning rates in short trials from the current weights, which it leaves unchanged.

    Args:
        model: A compiled model. A schedule of its optimizer is not used in the trials.
        x: Anything that `fit` accepts. A generator loses the batches that are read.
        y: The targets, if `x` is arrays.
        sample_weight: As for `fit`.
        batch_size: As for `fit`. The rate holds for this size.
        class_weight: As for `fit`.
        shuffle: As for `fit`.
        max_steps: The training steps of all the trials together.
        verbose: 1 shows a progress bar; 0 nothing.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x = np.random.normal(size=(512, 4))
        >>> found = kip.find_learning_rate(model, x, x[:, 0], verbose=0)
        >>> model.optimizer.learning_rate = found.rate
        >>> 0.01 < found.rate < 0.5
        True
    """
    max_steps = arguments.validate_integer("max_steps", max_steps, 4 * MAX_TRIAL_COUNT)
    arguments.validate_choice("verbose", verbose, [0, 1])
    fit = FitArguments(x, y, sample_weight, class_weight, batch_size, shuffle)
    with open_trials(model, fit, max_steps, verbose) as (snapshot, data, budget):
        settings = optimizers.describe_optimizer(optimizers.get_primary_optimizer(model))
        evaluator = TrialEvaluator(snapshot, data, tunes_only=True)
        probe = evaluator.prepare(Candidate())
        probe.measure(batches.convert_to_tensors(data.first_batch))
        step_count, initial = max_steps // MAX_TRIAL_COUNT, get_initial_learning_rate(settings)
        evaluator.scorer = ValidationScorer(
            probe,
            data.validation,
            is_unseen=data.is_split,
            max_pass_count=step_count // STEPS_PER_SCORING_PASS,
        )
        runner = TrialRunner(evaluator, budget)
        search = LearningRateSearch(runner, (), step_count, initial).run(max_steps)
    runner.raise_if_all_failed()
    trials = tabulate_trials(runner.history).drop(columns="changes")
    if (best := search.best) is None:
        raise ValueError(
            f"No learning rate gave a finite loss, down to {trials.rate.min():.1g}: "
            f"{runner.history[-1].note}. kip.mend(model, x, y) looks for the cause."
        )
    notes = list(data.notes)
    if not best.gain > 0:
        notes.append(
            f"No learning rate beat the baseline loss within max_steps={max_steps}; the estimate "
            "is unreliable. Try kip.mend."
        )
    elif not search.is_bracketed:
        notes.append("The best learning rate was the lowest or highest tried: raise max_steps.")
    return LearningRateResult(
        search.recommend_learning_rate(),
        trials.sort_values("rate", ignore_index=True),
        best.baseline_loss,
        notes,
        {trial.learning_rate: trial.training_losses for trial in runner.history},
    )
