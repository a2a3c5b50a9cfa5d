"""Observe the batch and the loss of each training step, which Keras does not pass to callbacks.

`on_train_batch_end` would also synchronize with the device at every step. Instead, the model's
`train_function` is replaced for one step at a time. The monitor's hook and the guard of
`RollbackOnDivergence` share that replacement, so the order of the callbacks does not matter.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import keras

from keras_init_plus import keras_internals
from keras_init_plus.backends import backend
from keras_init_plus.state.checkpoint import Checkpoint


class VerifiedStep(NamedTuple):
    """One call of `train_function` that will not be undone."""

    #: The number of steps since, and the number in it.
    age: int
    step_count: int
    logs: Any
    #: Its first batch, or None if that has been released.
    batch: Any


class StepGuard(Protocol):
    """Runs the steps, and may undo those that it has not yet verified."""

    def call_train_function(self, function: Callable, inputs: tuple) -> Any:
        """Return `function(*inputs)` or, after a rollback, the result of a healthy step."""

    def verify_result(self, result: Any) -> Any:
        """Verify the state after `call_train_function`, and return its result or a healthy one."""

    def take_verified_steps(self) -> list[VerifiedStep]:
        """Return the executions that have been verified since the last call."""

    def get_checkpoint(self) -> Checkpoint | None:
        """Return the guard's checkpoint, if that is of the current state."""


class TrainStepHook:
    """Observes a model's `train_function`.

    `state` below is that of a JAX step, or None. `on_first_step` and `on_step_due` may be slow: if
    they are interrupted, the model keeps its weights.

    Args:
        model: The model.
        on_first_step: Called with `(batch, state)` before the first step.
        on_step: Called with `(logs, batch)` after each step.
        on_step_due: Called with `state` whenever `on_step` returns True. A guard verifies it first.
    """

    def __init__(
        self,
        model: keras.Model,
        on_first_step: Callable[[Any, Any], None],
        on_step: Callable[[Any, Any], bool],
        on_step_due: Callable[[Any], None],
    ) -> None:
        self.model, self.has_started = model, False
        #: The guard of the latest step, if any. It supplies the batches in place of `on_step`.
        self.guard: StepGuard | None = None
        self._on_first_step, self._on_step, self._on_step_due = on_first_step, on_step, on_step_due
        self._peeks_every_batch = getattr(model, "steps_per_execution", 1) == 1
        remove_hooks(model)

    def install(self) -> None:
        """Observe the next step."""
        if self not in (hooks := _replace_train_function(self.model).hooks):
            hooks.append(self)

    def observe_step(self, function: Callable, guard: StepGuard | None, *inputs: Any) -> Any:
        """Return `function(*inputs)`, which `guard` runs if there is one."""
        batch, self.guard = None, guard
        if (self._peeks_every_batch and guard is None) or not self.has_started:
            batch, inputs = backend.peek_batch(self.model, inputs)
        if not self.has_started and batch is not None:
            self.has_started = True
            self._on_first_step(batch, self._register_state(inputs[0]))
        result = function(*inputs)
        logs, state = result if backend.HAS_STATELESS_STEP else (result, None)
        if guard is not None:  # `on_step` then reads losses, which waits for the device
            self._register_state(state)
        if (self.has_started or batch is not None) and self._on_step(logs, batch):
            self._register_state(state)
            result = result if guard is None else guard.verify_result(result)
            self._on_step_due(result[1] if backend.HAS_STATELESS_STEP else None)
        return result

    def _register_state(self, state: Any) -> Any:
        """On JAX, register `state` for an interrupt and return it. Otherwise return None."""
        if not backend.HAS_STATELESS_STEP:
            return None
        keras_internals.set_jax_state(self.model, state)
        return state


class _HookedFunction:
    """Stands in for a model's `train_function` until its next call."""

    def __init__(self, model: keras.Model, original: Callable) -> None:
        self._model, self.original = model, original
        self.hooks: list[TrainStepHook] = []
        self.guard: StepGuard | None = None

    def __call__(self, *inputs: Any) -> Any:
        keras_internals.set_train_function(self._model, self.original)
        function = self.original if self.guard is None else self._call_guard
        for hook in self.hooks:
            function = functools.partial(hook.observe_step, function, self.guard)
        return function(*inputs)

    def _call_guard(self, *inputs: Any) -> Any:
        assert self.guard is not None
        return self.guard.call_train_function(self.original, inputs)


def install_guard(model: keras.Model, guard: StepGuard) -> None:
    """Let `guard` run the model's next step."""
    _replace_train_function(model).guard = guard


def remove_hooks(model: keras.Model) -> None:
    """Remove hooks that were installed but never called, as after another callback's exception."""
    if isinstance(function := keras_internals.get_train_function(model), _HookedFunction):
        keras_internals.set_train_function(model, function.original)


@contextlib.contextmanager
def suspend_hooks(model: keras.Model) -> Iterator[None]:
    """Give the block the plain `train_function`, which it may replace."""
    function = keras_internals.get_train_function(model)
    remove_hooks(model)
    yield
    if isinstance(function, _HookedFunction):
        function.original = keras_internals.get_train_function(model)
        keras_internals.set_train_function(model, function)


def _replace_train_function(model: keras.Model) -> _HookedFunction:
    function = keras_internals.get_train_function(model)
    if function is None:  # before the first `train_on_batch`
        model.make_train_function()
        function = keras_internals.get_train_function(model)
    if not isinstance(function, _HookedFunction):
        keras_internals.set_train_function(model, function := _HookedFunction(model, function))
    return function
