"""Identity and sparse kernels, and sinusoidal position tables."""

import math

import numpy as np

from keras_init_plus.numerics.distributions import sample_values
from keras_init_plus.numerics.geometry import Geometry
from keras_init_plus.numerics.orthogonal import make_single_tap_kernel

#: The ratio of the longest wavelength to the shortest, as in Vaswani et al. (2017).
_WAVELENGTH_RATIO = 1e4


def make_identity_kernel(geometry: Geometry, padding: str, dtype: str) -> np.ndarray:
    """Return the kernel that copies each block's inputs to its first outputs."""
    tap = tuple(
        {"same": (size - 1) // 2, "causal": size - 1}.get(padding, size // 2)
        for size in geometry.taps
    )
    eye = np.eye(geometry.inputs, geometry.outputs, dtype=dtype)
    return make_single_tap_kernel(
        geometry, np.broadcast_to(eye, (geometry.blocks, *eye.shape)), tap
    )


def sample_sparse_kernel(
    rng: np.random.Generator, geometry: Geometry, sparsity: float, stddev: float, dtype: str
) -> np.ndarray:
    """Return normal samples in which each input has ⌈sparsity · outputs⌉ zeros."""
    outputs = geometry.outputs
    values = sample_values(
        rng, (math.prod(geometry.shape) // outputs, outputs), stddev, dtype=dtype
    )
    zero_count, unit_zero_counts = math.ceil(sparsity * outputs - 1e-9), np.zeros(outputs)
    for row in values if zero_count else ():
        # The units with the fewest zeros so far get the next ones. Ties are broken at random.
        units = np.argpartition(unit_zero_counts + rng.random(outputs), zero_count - 1)[:zero_count]
        row[units] = 0
        unit_zero_counts[units] += 1
    return geometry.assemble(values)


def make_sinusoidal_table(position_count: int, width: int) -> np.ndarray:
    """Return a row of RMS 1 for each position, whose dot products depend only on the distance."""
    pair_indices, is_cosine = np.divmod(np.arange(width), 2)
    angles = np.outer(np.arange(position_count), _WAVELENGTH_RATIO ** (-2 * pair_indices / width))
    return math.sqrt(2) * np.sin(angles + is_cosine * math.pi / 2)
