"""In-memory copies of the variables that a training step changes."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_init_plus import keras_internals
from keras_init_plus.backends import backend
from keras_init_plus.introspection import optimizers
from keras_init_plus.introspection.paths import get_layer_paths

#: A checkpoint of more values is kept in host memory, where it takes none from training.
MAX_DEVICE_VALUE_COUNT = 2**22
#: Such a checkpoint stores no tensor of zeros, such as a new optimizer slot, of this size or more.
MIN_ZERO_TENSOR_SIZE = 2**14

_ZERO = np.zeros((), np.float32)


class Checkpoint:
    """Copies of variables' values.

    Args:
        variables: The variables.
        values: Their current values, if the variables do not hold them, as during a fit on JAX.
        on_host: Keep the copies as NumPy arrays, however small they are.
    """

    def __init__(
        self,
        variables: Sequence[keras.Variable],
        values: list | None = None,
        *,
        on_host: bool = False,
    ) -> None:
        self.variables = list(variables)
        values = [variable.value for variable in variables] if values is None else values
        if on_host:
            self._values = list(map(_copy_to_host, values))
        elif count_values(variables) > MAX_DEVICE_VALUE_COUNT:
            self._values = list(map(_copy_unless_zero, values))
        else:
            self._values = backend.copy_values(values)
        self._indices = {id(variable): index for index, variable in enumerate(variables)}

    @classmethod
    def capture(cls, model: keras.Model) -> Checkpoint:
        """Copy all that a training step changes: see `get_training_variables`."""
        return cls(get_training_variables(model))

    def restore(self) -> None:
        """Assign the values. The checkpoint stays valid, whatever training does to them."""
        for variable, value in zip(self.variables, self._values, strict=True):
            if not isinstance(value, np.ndarray):
                variable.assign(backend.copy_values([value])[0])
            elif value.base is _ZERO:
                variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
            else:  # only in host memory could the variable share its buffer with the array
                variable.assign(value.copy() if backend.is_on_host([variable.value]) else value)

    def select_variables(self, variables: Sequence[keras.Variable]) -> Checkpoint:
        """Return a checkpoint of those of `variables` that it holds, which shares its values."""
        selected = Checkpoint([])
        selected.variables = [each for each in variables if id(each) in self._indices]
        selected._values = list(map(self.get_value, selected.variables))
        selected._indices = {id(each): index for index, each in enumerate(selected.variables)}
        return selected

    def get_value(self, variable: keras.Variable) -> Any:
        """Return the stored value of `variable`, or None."""
        index = self._indices.get(id(variable))
        return None if index is None else self._values[index]

    def substitute_values(self, variables: list[keras.Variable], values: list) -> list:
        """Return `values`, those of `variables`, with the stored value wherever there is one."""
        substituted = list(values)
        for index, variable in enumerate(variables):
            if (value := self.get_value(variable)) is not None:
                if isinstance(value, np.ndarray):
                    value = keras.ops.convert_to_tensor(value, variable.dtype)
                substituted[index] = backend.make_differentiable(value, variable)
        return substituted


def get_mutable_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the model's variables, without the frozen parameters that no step can change.

    A custom `train_step` may assign to frozen parameters, as it does for a momentum encoder.
    """
    if optimizers.has_custom_step(model):
        return model.variables
    frozen_ids = get_frozen_ids(model)
    return [variable for variable in model.variables if id(variable) not in frozen_ids]


def get_frozen_ids(model: keras.Model) -> set[int]:
    """Return the ids of the model's frozen parameters."""
    return {
        id(variable)
        for layer in [model, *get_layer_paths(model).values()]
        for variable in (
            keras_internals.get_own_weights(layer)
            if getattr(layer, "quantization_mode", None) in ("int8", "int4")
            else keras_internals.get_parameters(layer)
        )
        if not variable.trainable
    }


def get_recurrent_states(layers: Iterable[keras.Layer]) -> list[keras.Variable]:
    """Return the states of the stateful RNNs among `layers`, which `model.variables` omits."""
    stateful = [layer for layer in layers if isinstance(layer, keras.layers.RNN) and layer.stateful]
    states = keras.tree.flatten([layer.states for layer in stateful])
    return [state for state in states if state is not None and state.value is not None]


def get_forward_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the mutable weights, batch-norm statistics, random seeds and RNN states."""
    states = get_recurrent_states(get_layer_paths(model).values())
    return _deduplicate(
        [*get_mutable_variables(model), *states, *keras_internals.get_global_seed_state()]
    )


def get_optimizer_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the slots, counters and learning rates of the optimizers that the step applies."""
    applied = optimizers.get_optimizers(model) + optimizers.get_all_inner_optimizers(model)
    return _deduplicate(variable for optimizer in applied for variable in optimizer.variables)


def get_training_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the forward variables, the optimizers' variables and the metrics' variables."""
    return _deduplicate(
        [*get_forward_variables(model), *get_optimizer_variables(model), *model.metrics_variables]
    )


def count_values(variables: Iterable[keras.Variable]) -> int:
    """Return the total element count of `variables`."""
    return sum(math.prod(variable.shape) for variable in variables)


def compute_fingerprint(variables: Iterable[keras.Variable]) -> int:
    """Return a checksum of the variables' current values."""
    checksum = 0
    for variable in variables:
        values = np.ascontiguousarray(backend.to_numpy(variable.value))
        checksum = zlib.crc32(values.reshape(-1).view(np.uint8), checksum)
    return checksum


def _copy_to_host(value: Any) -> np.ndarray:
    array = backend.to_numpy(value)
    return np.array(array) if backend.is_on_host([value]) else array


def _copy_unless_zero(value: Any) -> np.ndarray:
    if math.prod(value.shape) >= MIN_ZERO_TENSOR_SIZE and not keras.ops.any(value):
        return np.broadcast_to(_ZERO, value.shape)
    return _copy_to_host(value)


def _deduplicate(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    return list({id(variable): variable for variable in variables}.values())
