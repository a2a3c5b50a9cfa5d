"""The operations that differ between TensorFlow, JAX and PyTorch."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

RecordingStep = Callable[[Callable, tuple], tuple[Any, Sequence[Any]]]


@dataclasses.dataclass(eq=False)
class NativeBuffer:
    """A tensor that Keras does not track, with enough of a variable's interface to be copied."""

    layer: keras.Layer
    name: str
    value: Any
    shape: tuple[int, ...]
    dtype: str
    assign: Callable[[Any], Any]
    trainable: bool = False


@dataclasses.dataclass
class GeneratorUsage:
    """Counts the calls that were redirected from global random generators to private ones."""

    call_count: int = 0


class Backend(abc.ABC):
    """The interface of a backend. A concrete method is the default, for backends that need none."""

    #: Whether `train_step` takes the model's state and returns the updated state.
    HAS_STATELESS_STEP = False
    #: Whether reading an earlier step's result does not wait for the steps queued on the device.
    CAN_READ_WITHOUT_SYNC = False
    #: Whether cross-entropy losses use the logits of a softmax or sigmoid, not its output.
    CROSS_ENTROPY_USES_LOGITS = False
    #: The module and name of each native softmax function.
    SOFTMAX_FUNCTIONS: list[tuple[Any, str]]
    #: The native random generator classes that have `get_state` and `set_state`.
    GENERATOR_CLASSES: tuple[Any, ...] = ()

    def count_eager_measurements(self, weights: list) -> int:
        """Return how many eager measurements of a model with `weights` cost one compilation."""
        return 0

    def compile_program(
        self, program: Callable, model: keras.Model, values: list, *, runs_often: bool
    ) -> Callable | None:
        """Compile `program(values, *arguments)`. Return None if `model` does not allow it.

        Unless it `runs_often`, a short compilation matters more than a fast program.
        """
        return None

    @abc.abstractmethod
    def compute_gradients(self, loss: Callable[[list, Any], Any], values: list) -> list:
        """Return the gradient of `loss(values, anchor)` for each value; None or zeros if unused.

        `anchor` is a differentiable zero. A tensor whose gradient hook was added with it receives
        a gradient even if it depends on none of `values`.
        """

    @abc.abstractmethod
    def add_gradient_hook(
        self, tensor: Any, anchor: Any, on_gradient: Callable[[Any], None]
    ) -> Any:
        """Return an identity of `tensor` whose backward pass calls `on_gradient(gradient)`."""

    def disable_gradients(self) -> AbstractContextManager[Any]:
        """Return a context in which results keep no activations alive for a backward pass."""
        return contextlib.nullcontext()

    def is_recording_gradients(self) -> bool:
        """Return whether operations are recorded for differentiation. False under `keras.remat`."""
        return True

    def copy_if_mutable(self, tensor: Any) -> Any:
        """Return a copy of `tensor` if the backend has in-place operations, or else `tensor`."""
        return tensor

    def get_version(self, tensor: Any) -> int:
        """Return the number of in-place modifications of `tensor`."""
        return 0

    @abc.abstractmethod
    def make_detacher(self) -> Callable[[Any], Any]:
        """Return a function that detaches a tensor from differentiation.

        That function returns None for a tensor that is not dense, or that exists only inside a
        loop, branch or other trace entered after this call.
        """

    @abc.abstractmethod
    def compute_sums(self, tensor: Any, unit_count: int) -> tuple[Any, Any]:
        """Return the sum for each of the last axis's units, and the total sum of squares."""

    @abc.abstractmethod
    def concatenate_flat(self, tensors: list) -> Any:
        """Return `tensors` flattened and concatenated, in float32."""

    @abc.abstractmethod
    def is_on_host(self, tensors: Sequence[Any]) -> bool:
        """Return whether operations on `tensors` run in this process's host memory."""

    @abc.abstractmethod
    def to_numpy(self, tensor: Any) -> np.ndarray:
        """Return the values of `tensor`, with no copy if it is in host memory."""

    @abc.abstractmethod
    def copy_values(self, values: list) -> list:
        """Return copies of variables' values that training will not change."""

    def get_native_variables(self, layer: keras.Layer) -> list[tuple[str, Any]]:
        """Return the attributes of `layer` that are the backend's trainable variables, by name."""
        return []

    def make_differentiable(self, value: Any, variable: keras.Variable) -> Any:
        """Return `value` in a form that receives a gradient when it replaces `variable`."""
        return value

    def convert_to_tensor_like(self, array: np.ndarray, variable: keras.Variable) -> Any:
        """Return `array` as a tensor with the variable's dtype, on the variable's devices."""
        return keras.ops.convert_to_tensor(array, variable.dtype)

    def get_spare_device_bytes(self, tensor: Any) -> int:
        """Return the memory of the device of `tensor` less its peak use so far; 0 if unknown."""
        return 0

    @abc.abstractmethod
    def is_out_of_memory(self, error: BaseException) -> bool:
        """Return whether `error` is the backend's out-of-memory error."""

    def preserve_state(self, layers: list, weights: list) -> AbstractContextManager[None]:
        """Restore on exit the native state of `layers`, and `weights` that were written directly.

        `keras.StatelessScope` intercepts neither.
        """
        return contextlib.nullcontext()

    def check_ranges(self) -> AbstractContextManager[None]:
        """Raise in this thread on an out-of-range label or index, before a device asserts on it."""
        return contextlib.nullcontext()

    def isolate_generators(self, usage: GeneratorUsage) -> AbstractContextManager[None]:
        """Redirect this thread from the global random generators, counting calls in `usage`."""
        return contextlib.nullcontext()

    def fork_generators(self) -> AbstractContextManager[None]:
        """Restore the global random generators on exit. Unsafe while a loader thread runs."""
        return contextlib.nullcontext()

    def isolate_dataset(self, source: Any) -> AbstractContextManager[Any]:
        """Yield a version of `source` that can be read without changing its shuffle order."""
        return contextlib.nullcontext(source)

    def make_fit_input(self, iterate_batches: Callable[[], Iterator], examples: list) -> Any:
        """Return NumPy batches as an input for `fit`. `examples` has a batch of each shape."""
        return iterate_batches()

    @abc.abstractmethod
    def peek_batch(self, model: keras.Model, arguments: tuple) -> tuple[Any, tuple]:
        """Return the first batch in the `arguments` of `train_function`, and unconsumed ones."""

    @abc.abstractmethod
    def make_recording_step(self, model: keras.Model) -> RecordingStep:
        """Return a function of `train_function` and its arguments, which calls it.

        That function returns the result of `train_function` and the batches that it consumed.
        """

    @abc.abstractmethod
    def pack_batch(self, model: keras.Model, batch: Any) -> Any:
        """Return the data argument with which `train_function` takes one step, on `batch`."""

    def get_native_buffers(self, layers: list) -> list[NativeBuffer]:
        """Return the state of `layers` that a training step changes but Keras does not track."""
        return []

    def join_replicas(self, model: keras.Model, batch: Any) -> Any:
        """Concatenate the per-replica parts of a batch from `peek_batch`."""
        return batch

    def get_distribution_scope(self, model: keras.Model) -> AbstractContextManager[Any]:
        """Return the scope in which new variables for `model` must be created."""
        return contextlib.nullcontext()

    def call_unreplicated(self, function: Callable[[], Any]) -> Any:
        """Call `function` outside any scope in which Keras divides losses among replicas."""
        return function()

    def gather_first_message(self, message: str) -> str:
        """Return the first non-empty `message` among the processes of a distributed fit."""
        return message

    def reduce_max(self, values: list[float]) -> list[float]:
        """Return each value's maximum over the processes of a distributed fit. None may be NaN."""
        return values

    def reduce_any(self, condition: bool) -> bool:
        """Return whether `condition` holds in any of the processes of a distributed fit."""
        return bool(self.reduce_max([float(condition)])[0])

    def count_processes(self) -> int:
        """Return the number of processes that train together."""
        return 1

    def get_process_index(self) -> int:
        """Return the index of this process among those that train together."""
        return 0

    def is_chief(self) -> bool:
        """Return whether this process is the one that prints and writes."""
        return self.get_process_index() == 0


class ForeignOptimizerError(Exception):
    """A training step was aborted before it applied an optimizer that is not a Keras optimizer."""
