"""The plan's entry for one weight, and the initializers that only plans use."""

import enum
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_init_plus.initializers import Orthogonal, Xavier
from keras_init_plus.initializers.base import Initializer
from keras_init_plus.numerics.geometry import Geometry
from keras_init_plus.numerics.orthogonal import sample_orthogonal_kernel
from keras_init_plus.numerics.patterns import make_identity_kernel, make_sinusoidal_table


class PreservationReason(enum.Enum):
    """Why a weight keeps its values, or returns to earlier ones. The value is the plan's text."""

    FROZEN = "frozen"
    NOT_SELECTED = "outside `layers`"
    UNKNOWN_ROLE = "its role is not known"
    LOADED = "loaded or assigned"
    UNKNOWN_ORIGIN = "loaded, or from an unknown initializer"
    TRAINED = "trained, with no failure detected"
    EXPLICIT_INITIALIZER = "explicit initializer"
    NOT_CALLED = "never called by the model"
    LORA_BASE = "base weight of a LoRA layer"
    RESTORED = "restored to its values before the monitored fit"


class CalibrationTarget(NamedTuple):
    """A standard deviation for pre-activations, and the limits on the factor that reaches it."""

    stddev: float = 1.0
    min_factor: float = 0.0
    max_factor: float = math.inf


@dataclass(frozen=True)
class InitializerSpec:
    """How to initialize a weight, and why."""

    scheme: str
    reason: str
    #: None leaves the weight unchanged.
    initializer: Initializer | None = None
    #: Overrides the geometry that the weight's layer and shape imply.
    geometry: Geometry | None = None
    #: Multiplies the initializer's values.
    factor: float = 1.0
    #: If set, the kernel is rescaled so that its pre-activations on the data reach this target.
    target: CalibrationTarget | None = None
    #: If set, the kernel is rescaled when the RMS of its input is outside this range.
    input_rms_range: tuple[float, float] | None = None
    #: Whether the layer reads the model's input, whose scale synthetic data does not show.
    reads_model_input: bool = False
    bias_stddev: float = 0.0
    #: The mean of the layer's input, which its bias is set to cancel.
    input_mean: float = 0.0
    #: The spec of a separable convolution's depthwise kernel; by default, LeCun with gain 1.
    depthwise: InitializerSpec | None = None
    #: Set if the weight keeps its values or returns to earlier ones, instead of getting new ones.
    preservation: PreservationReason | None = None


def make_untouched_spec(reason: PreservationReason) -> InitializerSpec:
    """Return the spec that leaves a weight unchanged."""
    return InitializerSpec("untouched", reason.value, preservation=reason)


def make_restoring_spec(
    values: np.ndarray, reason: PreservationReason, scheme: str
) -> InitializerSpec:
    """Return the spec that resets a weight to the `values` that it held earlier."""
    return InitializerSpec(scheme, reason.value, ConstantFill(values), preservation=reason)


def make_constant_spec(value: Any, reason: str, scheme: str | None = None) -> InitializerSpec:
    """Return the spec that fills a weight with a scalar or an array."""
    return InitializerSpec(scheme or {0: "zeros", 1: "ones"}[value], reason, ConstantFill(value))


def make_calibrated_spec(reason: str) -> InitializerSpec:
    """Return the LSUV spec: orthogonal blocks, rescaled on the data."""
    return InitializerSpec("lsuv", reason, Orthogonal(), target=CalibrationTarget())


class ConstantFill(Initializer):
    """Fills a weight with `values`."""

    def __init__(self, values: Any) -> None:
        super().__init__()
        self.values = values

    def sample_array(self, rng: np.random.Generator, geometry: Geometry, dtype: str) -> np.ndarray:
        return np.full(geometry.shape, self.values, dtype)


class FullOrthogonal(Orthogonal):
    """Orthogonal over all taps, and scaled up in a widening layer to preserve the variance."""

    def sample_array(self, rng: np.random.Generator, geometry: Geometry, dtype: str) -> np.ndarray:
        return sample_orthogonal_kernel(
            rng, geometry, self.compute_gain(geometry), keep_variance=True, dtype=dtype
        )


class XavierOrthogonal(Xavier):
    """An orthogonal kernel with Xavier's variance, which scales all directions equally."""

    def sample_array(self, rng: np.random.Generator, geometry: Geometry, dtype: str) -> np.ndarray:
        if geometry.blocks > 1:  # many small blocks, for which it makes no difference
            return super().sample_array(rng, geometry, dtype)
        max_dimension = max(math.prod(geometry.taps) * geometry.inputs, geometry.outputs)
        return sample_orthogonal_kernel(
            rng, geometry, self.compute_stddev(geometry) * math.sqrt(max_dimension), dtype=dtype
        )


class PassThrough(Initializer):
    """A depthwise kernel that copies each channel, or averages it if the layer is strided."""

    def sample_array(self, rng: np.random.Generator, geometry: Geometry, dtype: str) -> np.ndarray:
        if geometry.stride > 1:
            return np.full(geometry.shape, 1 / math.prod(geometry.taps), dtype)
        return make_identity_kernel(geometry, "same", dtype)


class Sinusoidal(Initializer):
    """A position table of this `rms`, in which nearby positions have similar rows."""

    def __init__(self, rms: float) -> None:
        super().__init__()
        self.rms = rms

    def sample_array(self, rng: np.random.Generator, geometry: Geometry, dtype: str) -> np.ndarray:
        return (self.rms * make_sinusoidal_table(*geometry.shape)).astype(dtype)
