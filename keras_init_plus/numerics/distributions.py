"""Random arrays of a given variance. They are sampled in NumPy, so all backends agree."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np

Distribution = Literal["normal", "uniform", "truncated_normal"]

_TRUNCATED_STDDEV = 0.87962566103423978  # of a standard normal truncated at two standard deviations
_CHUNK_SIZE = 2**16  # fits in the CPU cache
_THREAD_BLOCK_SIZE = 2**20  # fixed, so that the values do not depend on the core count


def make_generator(*entropy: int) -> np.random.Generator:
    """Return a generator that is independent of those made from any other `entropy`."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(entropy)))


def sample_values(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    stddev: float,
    distribution: Distribution = "normal",
    dtype: str = "float32",
) -> np.ndarray:
    """Return independent samples of mean 0 and standard deviation `stddev`."""
    out = np.empty(math.prod(shape), dtype)

    def fill_block(rng: np.random.Generator, block: np.ndarray) -> None:
        for offset in range(0, block.size, _CHUNK_SIZE):
            chunk = block[offset : offset + _CHUNK_SIZE]
            np.multiply(
                _UNIT_SAMPLERS[distribution](rng, chunk.size, dtype), float(stddev), out=chunk
            )

    if out.size <= _THREAD_BLOCK_SIZE:
        fill_block(rng, out)
    else:
        blocks = np.split(out, range(_THREAD_BLOCK_SIZE, out.size, _THREAD_BLOCK_SIZE))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(fill_block, rng.spawn(len(blocks)), blocks))
    return out.reshape(shape)


def compute_rms(values: np.ndarray) -> float:
    """Return the root mean square of `values`, accumulated in float64; 0 if there are none."""
    values = values.ravel()
    return math.sqrt(np.einsum("i,i", values, values, dtype=np.float64) / max(values.size, 1))


def _sample_normal(rng: np.random.Generator, size: int, dtype: str) -> np.ndarray:
    if dtype == "float64":
        return rng.standard_normal(size)
    # Box-Muller vectorizes in single precision: it is 3.7 times as fast as `standard_normal`.
    pair_count = (size + 1) // 2
    bits = rng.bit_generator.random_raw(pair_count).view(np.uint32)
    out = bits.astype(np.float32)
    radius, angle = out[:pair_count], out[pair_count:]
    # In place: in a worker thread, each temporary of this size costs page faults.
    radius += 0.5
    radius *= 2.0**-32
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    angle *= 2 * math.pi * 2.0**-32
    cosine = np.cos(angle, out=bits.view(np.float32)[:pair_count])
    np.sin(angle, out=angle)
    angle *= radius
    radius *= cosine
    return out[:size]


def _sample_uniform(rng: np.random.Generator, size: int, dtype: str) -> np.ndarray:
    return (rng.random(size, np.dtype(dtype)) - 0.5) * math.sqrt(12)


def _sample_truncated_normal(rng: np.random.Generator, size: int, dtype: str) -> np.ndarray:
    values = _sample_normal(rng, size, dtype)
    outside = np.flatnonzero(np.abs(values) > 2)
    while outside.size:
        values[outside] = _sample_normal(rng, outside.size, dtype)
        outside = outside[np.abs(values[outside]) > 2]
    values /= _TRUNCATED_STDDEV
    return values


_UNIT_SAMPLERS = {
    "normal": _sample_normal,
    "uniform": _sample_uniform,
    "truncated_normal": _sample_truncated_normal,
}
