"""The `Backend` for JAX."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, override

import jax
import keras
import numpy as np
from jax import numpy as jnp
from jax.experimental import multihost_utils

from keras_init_plus import keras_internals
from keras_init_plus.backends.base import Backend, RecordingStep

#: One eager measurement is allowed for this many weights per distinct weight shape.
_WEIGHTS_PER_EAGER_MEASUREMENT = 100
#: On a CPU, this halves the compile time, and the program takes 1.2 to 2.6 times as long.
_FAST_COMPILATION = {"xla_backend_optimization_level": 0}


class JaxBackend(Backend):
    HAS_STATELESS_STEP = True
    CAN_READ_WITHOUT_SYNC = True
    SOFTMAX_FUNCTIONS = [(jax.nn, "softmax")]

    @override
    def count_eager_measurements(self, weights: list) -> int:
        # Eager JAX compiles each operation once per shape, so it is faster only if few shapes are
        # repeated very often: 1,000 layers of one width take 4.5 s eagerly, and 11 s to compile.
        shape_count = len({weight.shape for weight in weights}) or 1
        return len(weights) // (_WEIGHTS_PER_EAGER_MEASUREMENT * shape_count)

    @override
    def compile_program(
        self, program: Callable, model: keras.Model, values: list, *, runs_often: bool
    ) -> Callable | None:
        if model.compiled and (model.run_eagerly or not model.jit_compile):
            return None
        mesh = next((v.sharding.mesh for v in values if len(v.sharding.device_set) > 1), None)
        if mesh is None:
            is_optimized = runs_often or not self.is_on_host(values)
            return jax.jit(program, compiler_options=None if is_optimized else _FAST_COMPILATION)
        # Every process reads the result.
        return jax.jit(program, out_shardings=jax.NamedSharding(mesh, jax.sharding.PartitionSpec()))

    @override
    def compute_gradients(self, loss: Callable[[list, Any], Any], values: list) -> list:
        return jax.grad(loss, argnums=(0, 1))(values, np.float32(0))[0]

    @override
    def add_gradient_hook(
        self, tensor: Any, anchor: Any, on_gradient: Callable[[Any], None]
    ) -> Any:
        def compute_backward(_: None, gradient: Any) -> tuple[Any, None]:
            on_gradient(gradient)
            return gradient, None

        identity = jax.custom_vjp(lambda value, _: value)
        identity.defvjp(lambda value, _: (value, None), compute_backward)
        return identity(tensor, anchor)

    @override
    def make_detacher(self) -> Callable[[Any], Any]:
        # Under `jax.grad`, a stopped value belongs to the enclosing trace, so it does not leak.
        trace = getattr(jax.lax.stop_gradient(jax.lax.iota("float32", 1)), "_trace", None)

        def is_inner_tracer(tensor: Any) -> bool:
            return isinstance(tensor, jax.core.Tracer) and tensor._trace is not trace

        def detach_tensor(tensor: Any) -> Any:
            if not isinstance(tensor, jax.Array | np.ndarray):
                return None
            if is_inner_tracer(tensor):
                tensor = jax.lax.stop_gradient(tensor)
            return None if is_inner_tracer(tensor) else tensor

        return detach_tensor

    @override
    def compute_sums(self, tensor: Any, unit_count: int) -> tuple[Any, Any]:
        matrix = tensor.astype("float32").reshape(-1, unit_count)
        return matrix.sum(0), jnp.square(matrix).sum()

    @override
    def concatenate_flat(self, tensors: list) -> Any:
        return jnp.concatenate([jnp.ravel(tensor).astype("float32") for tensor in tensors])

    @override
    def is_on_host(self, tensors: Sequence[Any]) -> bool:
        arrays = (tensor for tensor in tensors if isinstance(tensor, jax.Array))
        devices = {device for array in arrays for device in array.devices()}
        return len(devices) <= 1 and (*devices, *jax.devices())[0].platform == "cpu"

    @override
    def to_numpy(self, tensor: Any) -> np.ndarray:
        if isinstance(tensor, jax.Array) and not tensor.is_fully_addressable:
            return multihost_utils.process_allgather(tensor, tiled=True)
        return np.asarray(tensor)

    @override
    def copy_values(self, values: list) -> list:
        # The training step donates the buffers of `values`.
        return jax.device_put(values, list(map(_get_placement, values)), may_alias=False)

    @override
    def convert_to_tensor_like(self, array: np.ndarray, variable: keras.Variable) -> Any:
        return jax.device_put(array.astype(variable.value.dtype), _get_placement(variable.value))

    @override
    def get_spare_device_bytes(self, tensor: Any) -> int:
        statistics = [each.memory_stats() or {} for each in tensor.sharding.addressable_devices]
        spare = min(s.get("bytes_limit", 0) - s.get("peak_bytes_in_use", 0) for s in statistics)
        return max(0, int(-self.reduce_max([-spare])[0]))  # all processes must decide alike

    @override
    def is_out_of_memory(self, error: BaseException) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)

    @override
    def peek_batch(self, model: keras.Model, arguments: tuple) -> tuple[Any, tuple]:
        state, iterator = arguments
        item = next(iterator)
        batch = keras_internals.get_first_jax_batch(model, item)
        return batch, (state, itertools.chain([item], iterator))

    @override
    def make_recording_step(self, model: keras.Model) -> RecordingStep:
        def run_and_record(function: Callable, arguments: tuple) -> tuple[Any, Sequence[Any]]:
            state, iterator = arguments
            item = next(iterator)
            return function(state, iter((item,))), keras_internals.split_jax_batches(model, item)

        return run_and_record

    @override
    def pack_batch(self, model: keras.Model, batch: Any) -> Any:
        return iter([keras_internals.pack_jax_batch(model, batch)])

    @override
    def reduce_max(self, values: list[float]) -> list[float]:
        if jax.process_count() == 1:
            return values
        return multihost_utils.process_allgather(np.array(values, "float32")).max(0).tolist()

    @override
    def count_processes(self) -> int:
        return jax.process_count()

    @override
    def get_process_index(self) -> int:
        return jax.process_index()


def _get_placement(array: jax.Array) -> Any:
    """Return where to put a copy. If only the copy were committed, `jit` would compile again."""
    return array.sharding if array.committed else None
