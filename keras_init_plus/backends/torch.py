"""The `Backend` for PyTorch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

import keras
import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from keras_init_plus import keras_internals
from keras_init_plus.backends import torch_ranges
from keras_init_plus.backends.base import (
    Backend,
    ForeignOptimizerError,
    GeneratorUsage,
    NativeBuffer,
    RecordingStep,
)

#: The random functions with a `generator` parameter, and those without one.
_FUNCTIONS_WITH_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"),
    *("uniform_", "normal_", "bernoulli_", "exponential_", "random_", "cauchy_", "geometric_"),
    "log_normal_",
}
_FUNCTIONS_WITHOUT_GENERATOR = {
    *("rand_like", "randn_like", "randint_like", "rrelu", "gumbel_softmax"),
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"),
    *("_standard_gamma", "_sample_dirichlet", "multi_head_attention_forward"),
}
#: The CPU allocator raises a plain `RuntimeError`, which only its message identifies.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory")


class TorchBackend(Backend):
    GENERATOR_CLASSES = (torch.Generator,)
    SOFTMAX_FUNCTIONS = [(torch.nn.functional, "softmax"), (torch, "softmax")]

    @override
    def compute_gradients(self, loss: Callable[[list, Any], Any], values: list) -> list:
        anchor = torch.zeros((), requires_grad=True)
        with torch.enable_grad():
            target = loss(values, anchor)
        if not target.requires_grad:
            return [None] * len(values)
        return list(torch.autograd.grad(target, [*values, anchor], allow_unused=True)[:-1])

    @override
    def add_gradient_hook(
        self, tensor: Any, anchor: Any, on_gradient: Callable[[Any], None]
    ) -> Any:
        hooked = (
            tensor.view_as(tensor) if tensor.requires_grad or anchor is None else tensor + anchor
        )
        if hooked.requires_grad:
            hooked.register_hook(on_gradient)
        return hooked

    @override
    def disable_gradients(self) -> contextlib.AbstractContextManager[Any]:
        return torch.no_grad()

    @override
    def copy_if_mutable(self, tensor: Any) -> Any:
        return tensor.clone() if isinstance(tensor, torch.Tensor) else tensor

    @override
    def get_version(self, tensor: Any) -> int:
        return getattr(tensor, "_version", 0)

    @override
    def make_detacher(self) -> Callable[[Any], Any]:
        def detach_tensor(tensor: Any) -> Any:
            is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
            return tensor.detach() if is_dense else None

        return detach_tensor

    @override
    def compute_sums(self, tensor: Any, unit_count: int) -> tuple[Any, Any]:
        flat = tensor.float().reshape(-1)
        return flat.view(-1, unit_count).sum(0), torch.dot(flat, flat)

    @override
    def concatenate_flat(self, tensors: list) -> Any:
        return torch.cat([tensor.reshape(-1).float() for tensor in tensors])

    @override
    def is_on_host(self, tensors: Sequence[Any]) -> bool:
        return all(tensor.is_cpu for tensor in tensors if isinstance(tensor, torch.Tensor))

    @override
    def to_numpy(self, tensor: Any) -> np.ndarray:
        if not isinstance(tensor, torch.Tensor):
            return np.asarray(tensor)
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    @override
    def copy_values(self, values: list) -> list:
        return [value.detach().clone() for value in values]

    @override
    def make_differentiable(self, value: Any, variable: keras.Variable) -> Any:
        return value.detach().requires_grad_(variable.trainable and value.is_floating_point())

    @override
    def get_spare_device_bytes(self, tensor: Any) -> int:
        if not tensor.is_cuda:
            return 0
        cuda, device = torch.cuda, tensor.device
        limit = cuda.mem_get_info(device)[0] + cuda.memory_reserved(device)
        return max(0, limit - cuda.max_memory_allocated(device))

    @override
    def is_out_of_memory(self, error: BaseException) -> bool:
        has_message = any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
        return has_message or isinstance(error, torch.cuda.OutOfMemoryError)

    @override
    @contextlib.contextmanager
    def preserve_state(self, layers: list, weights: list) -> Iterator[None]:
        def abort_step(*_: Any) -> None:
            raise ForeignOptimizerError

        wrapped = [layer for layer in layers if isinstance(layer, keras.layers.TorchModuleWrapper)]
        parameters = [weight.value for weight in weights]
        tensors = [*parameters, *(buffer for layer in wrapped for buffer in layer.module.buffers())]
        saved = [tensor.detach().clone() for tensor in tensors]
        grads = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        try:
            with register_optimizer_step_pre_hook(abort_step):
                yield
        finally:
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.data.copy_(value)
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad

    @override
    def isolate_generators(self, usage: GeneratorUsage) -> contextlib.AbstractContextManager[None]:
        return _PrivateGeneratorMode(usage)

    @override
    @contextlib.contextmanager
    def isolate_dataset(self, source: Any) -> Iterator[Any]:
        generator = getattr(source, "generator", None)  # a DataLoader's
        state = generator.get_state() if isinstance(generator, torch.Generator) else None
        try:
            yield source
        finally:
            if generator is not None and state is not None:
                generator.set_state(state)

    @override
    def peek_batch(self, model: keras.Model, arguments: tuple) -> tuple[Any, tuple]:
        return arguments[0][0], arguments

    @override
    def make_recording_step(self, model: keras.Model) -> RecordingStep:
        return lambda function, arguments: (function(*arguments), arguments[0])

    @override
    def pack_batch(self, model: keras.Model, batch: Any) -> Any:
        return [batch]

    @override
    def get_native_buffers(self, layers: list) -> list[NativeBuffer]:
        return [
            NativeBuffer(
                layer,
                name,
                buffer,
                tuple(buffer.shape),
                keras.backend.standardize_dtype(buffer.dtype),
                lambda value, data=buffer.data: data.copy_(torch.as_tensor(value)),  # type: ignore[misc]
            )
            for layer in layers
            if isinstance(layer, keras.layers.TorchModuleWrapper)
            for name, buffer in layer.module.named_buffers()
        ]

    @override
    def get_native_variables(self, layer: keras.Layer) -> list[tuple[str, Any]]:
        return [pair for pair in layer.named_parameters(recurse=False) if pair[1].requires_grad]

    @override
    def gather_first_message(self, message: str) -> str:
        if not torch.distributed.is_initialized():
            return message
        messages = [""] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(messages, message)
        return next(filter(None, messages), "")

    @override
    def reduce_max(self, values: list[float]) -> list[float]:
        if not torch.distributed.is_initialized():
            return values
        gathered = [values] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(gathered, values)
        return np.max(gathered, axis=0).tolist()

    @override
    def count_processes(self) -> int:
        return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1

    @override
    def get_process_index(self) -> int:
        return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0

    @override
    def fork_generators(self) -> contextlib.AbstractContextManager[None]:
        return _fork_generators()

    @override
    def check_ranges(self) -> contextlib.AbstractContextManager[None]:
        return torch_ranges.check_ranges()


class _PrivateGeneratorMode(torch.overrides.TorchFunctionMode):
    """Passes a private generator to each random function. A mode affects only its thread."""

    def __init__(self, usage: GeneratorUsage) -> None:
        super().__init__()
        self._usage = usage
        self._generators: dict[str, torch.Generator] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _FUNCTIONS_WITH_GENERATOR and kwargs.get("generator") is None:
            tensors = [value for value in args if isinstance(value, torch.Tensor)]
            device = tensors[0].device if tensors else kwargs.get("device") or "cpu"
            return function(*args, **{**kwargs, "generator": self._get_generator(device)})
        if function is torch.nn.functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            x, keep_probability = args[0], 1 - kwargs["p"]
            generator = self._get_generator(x.device)
            mask = torch.empty_like(x).bernoulli_(keep_probability, generator=generator)
            return x * mask.div_(keep_probability)
        if name in _FUNCTIONS_WITHOUT_GENERATOR or kwargs.get("dropout_p"):
            self._usage.call_count += 1
            with _fork_generators():  # for this call only
                torch.default_generator.manual_seed(self._usage.call_count)
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def _get_generator(self, device: Any) -> torch.Generator | None:
        if str(device) == "meta":
            return None
        self._usage.call_count += 1
        if str(device) not in self._generators:
            self._generators[str(device)] = torch.Generator(device).manual_seed(0)
        return self._generators[str(device)]


def _fork_generators() -> contextlib.AbstractContextManager[None]:
    device = torch.device(keras_internals.get_torch_device())
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)
