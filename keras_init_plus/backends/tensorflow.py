"""The `Backend` for TensorFlow."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, override

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import random_seed

from keras_init_plus import keras_internals, patching
from keras_init_plus.backends.base import Backend, GeneratorUsage, RecordingStep
from keras_init_plus.backends.tensorflow_recording import TensorFlowRecordingStep

#: Tracing a measurement costs about as much as this many eager ones.
_EAGER_MEASUREMENT_COUNT = 12
_PRIVATE_GRAPH_SEED = 0x5EED


class TensorFlowBackend(Backend):
    CROSS_ENTROPY_USES_LOGITS = True
    SOFTMAX_FUNCTIONS = [(tf.nn, "softmax"), (tf.math, "softmax")]

    @override
    def count_eager_measurements(self, weights: list) -> int:
        return _EAGER_MEASUREMENT_COUNT

    @override
    def compile_program(
        self, program: Callable, model: keras.Model, values: list, *, runs_often: bool
    ) -> Callable | None:
        if model.compiled and model.run_eagerly:
            return None
        function = tf.function(
            lambda *arguments: program(values, *arguments),  # capture `values`: passing is slower
            autograph=False,
            jit_compile=bool(model.compiled and model.jit_compile),
        )
        return lambda _, *arguments: function(*arguments)

    @override
    def compute_gradients(self, loss: Callable[[list, Any], Any], values: list) -> list:
        # Keep variables: they are the only captured tensors that `keras.remat` differentiates.
        tensors = [v if isinstance(v, tf.Variable) else tf.convert_to_tensor(v) for v in values]
        anchor = tf.zeros(())
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([tensors, anchor])
            target = loss(tensors, anchor)
        return tape.gradient(target, [tensors, anchor])[0]

    @override
    def add_gradient_hook(
        self, tensor: Any, anchor: Any, on_gradient: Callable[[Any], None]
    ) -> Any:
        anchors = [] if anchor is None else [anchor]

        @tf.custom_gradient
        def apply_identity(value: Any, *_: Any) -> tuple[Any, Callable]:
            def compute_backward(gradient: Any) -> list:
                on_gradient(gradient)
                return [gradient] + [None] * len(anchors)

            return value, compute_backward

        hooked = apply_identity(tensor, *anchors)
        # Cross-entropy finds the logits by an annotation or by the producing op: preserve both.
        logits = keras_internals.get_logits(tensor)
        is_symbolic = tf.is_symbolic_tensor(tensor)
        if logits is None and is_symbolic and tensor.op.type in ("Softmax", "Sigmoid"):
            logits = tensor.op.inputs[0]
        keras_internals.annotate_tensor(hooked, logits=logits)
        return hooked

    @override
    def is_recording_gradients(self) -> bool:
        return record.could_possibly_record()

    @override
    def make_detacher(self) -> Callable[[Any], Any]:
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

        def detach_tensor(tensor: Any) -> Any:
            if isinstance(tensor, tf.IndexedSlices | tf.Variable):
                tensor = tf.convert_to_tensor(tensor)
            if not isinstance(tensor, tf.Tensor):
                return None
            return tensor if not tf.is_symbolic_tensor(tensor) or tensor.graph is graph else None

        return detach_tensor

    @override
    def compute_sums(self, tensor: Any, unit_count: int) -> tuple[Any, Any]:
        matrix = tf.reshape(tf.cast(tensor, tf.float32), (-1, unit_count))
        return tf.reduce_sum(matrix, 0), 2 * tf.nn.l2_loss(matrix)

    @override
    def concatenate_flat(self, tensors: list) -> Any:
        return tf.concat([tf.reshape(tf.cast(tensor, tf.float32), (-1,)) for tensor in tensors], 0)

    @override
    def is_on_host(self, tensors: Sequence[Any]) -> bool:
        return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())

    @override
    def to_numpy(self, tensor: Any) -> np.ndarray:
        if isinstance(tensor, tf.Variable):
            tensor = tensor.value()  # twice as fast as `convert_to_tensor`
        return np.asarray(tf.cast(tensor, tf.float32) if tensor.dtype is tf.bfloat16 else tensor)

    @override
    def copy_values(self, values: list) -> list:
        return [tf.raw_ops.DeepCopy(x=tf.convert_to_tensor(value)) for value in values]

    @override
    def make_differentiable(self, value: Any, variable: keras.Variable) -> Any:
        return self.call_unreplicated(lambda: tf.Variable(value)) if variable.trainable else value

    @override
    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    @override
    @contextlib.contextmanager
    def preserve_state(self, layers: list, weights: list) -> Iterator[None]:
        variables = [weight.value for weight in weights]
        for value in itertools.chain.from_iterable(vars(layer).values() for layer in layers):
            if isinstance(value, tf.Variable | tf.random.Generator):
                variables.append(value if isinstance(value, tf.Variable) else value.state)
        saved = self.copy_values(variables)
        try:
            yield
        finally:
            for variable, value in zip(variables, saved, strict=True):
                variable.assign(value)

    @override
    def isolate_generators(self, usage: GeneratorUsage) -> contextlib.AbstractContextManager[None]:
        def get_private_seed(original: Callable, seed: Any) -> Any:
            if not tf.executing_eagerly():
                return original(seed)  # a traced operation has its own state
            usage.call_count += 1
            return _PRIVATE_GRAPH_SEED, usage.call_count

        return patching.patch_functions([(random_seed, "get_seed", get_private_seed)])

    @override
    def fork_generators(self) -> contextlib.AbstractContextManager[None]:
        return self.isolate_generators(GeneratorUsage())

    @override
    def isolate_dataset(self, source: Any) -> contextlib.AbstractContextManager[Any]:
        # Each iteration of a shuffled dataset advances its seed. A copy has a separate seed.
        if isinstance(source, tf.data.Dataset):
            with contextlib.suppress(tf.errors.OpError):  # a resource cannot be serialized
                source = _copy_dataset(source)
        return contextlib.nullcontext(source)

    @override
    def make_fit_input(self, iterate_batches: Callable[[], Iterator], examples: list) -> Any:
        # From a generator, `fit` rejects lists, strings, and shapes not in the first two batches.
        def get_type_spec(*parts: Any) -> tf.TypeSpec:
            first, *others = map(tf.type_spec_from_value, parts)
            return first.most_specific_common_supertype(others)

        convert_lists = keras.tree.lists_to_tuples
        return tf.data.Dataset.from_generator(
            lambda: map(convert_lists, iterate_batches()),
            output_signature=tf.nest.map_structure(get_type_spec, *map(convert_lists, examples)),
        )

    @override
    def peek_batch(self, model: keras.Model, arguments: tuple) -> tuple[Any, tuple]:
        (iterator,) = arguments
        if (batch := next(iterator, None)) is None:
            return None, arguments  # let Keras end the epoch; it may count that as a step
        return batch, (itertools.chain([batch], iterator),)

    @override
    def make_recording_step(self, model: keras.Model) -> RecordingStep:
        return TensorFlowRecordingStep(model)

    @override
    def pack_batch(self, model: keras.Model, batch: Any) -> Any:
        return iter([batch])

    @override
    def get_native_variables(self, layer: keras.Layer) -> list[tuple[str, Any]]:
        attributes = vars(layer).items()
        return [(k, v) for k, v in attributes if isinstance(v, tf.Variable) and v.trainable]

    @override
    def join_replicas(self, model: keras.Model, batch: Any) -> Any:
        def join_part(part: Any) -> Any:
            if isinstance(part, tf.distribute.DistributedValues):
                return tf.concat(model.distribute_strategy.experimental_local_results(part), axis=0)
            return None if isinstance(part, tf.experimental.Optional) else part

        return keras.tree.map_structure(join_part, batch)

    @override
    def get_distribution_scope(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        is_distributed = model.distribute_strategy is not tf.distribute.get_strategy()
        return model.distribute_strategy.scope() if is_distributed else contextlib.nullcontext()

    @override
    def call_unreplicated(self, function: Callable[[], Any]) -> Any:
        if not tf.distribute.has_strategy():
            return function()
        with ThreadPoolExecutor(1) as pool:  # a strategy's scope is local to its thread
            return pool.submit(function).result()


def _copy_dataset(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Return a copy of `dataset` in which each shuffle has a new seed generator."""
    variant = tf.data.experimental.to_variant(dataset)
    serialized = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    for shuffle in [node for node in graph.node if node.op == "ShuffleDatasetV3"]:
        seed_generator = graph.node.add(name=f"{shuffle.name}_seeds", op="DummySeedGenerator")
        shuffle.input[-1] = seed_generator.name
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, dataset.element_spec)
