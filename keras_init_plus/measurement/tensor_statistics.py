"""Summarize a tensor: with NumPy if it is in host memory, or else from sums computed on its device.

Both use one float32 pass. The rare tensor for which that is inaccurate is summarized again: with
NumPy in float64, or on its device after rescaling.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_init_plus.backends import backend
from keras_init_plus.types.measurement import UNKNOWN

#: A value is saturated beyond this fraction of the distance from the range's center to its limit.
_SATURATION_THRESHOLD = 0.99
#: The relative tolerance for identical units: rounding may differ between a product's columns.
_IDENTICAL_TOLERANCE = 1e-5
#: The elements in one block of a sum. It bounds the rounding error, and fits the CPU cache.
BLOCK_SIZE = 2**16
#: The mean squares whose float32 sums neither underflow nor overflow.
_MIN_MEAN_SQUARE, _MAX_MEAN_SQUARE = 1e-30, 1e30
#: A float32 variance below this fraction of the mean square suffers from cancellation. The second
#: limit applies to the total variance of a tensor that NumPy reduces.
_MIN_VARIANCE_FRACTION, _MIN_HOST_VARIANCE_FRACTION = 1e-3, 0.05
_EMPTY_SUMMARY = (0, *UNKNOWN[1:])
NAN = math.nan


class SummaryOptions(NamedTuple):
    """The unit axis, and whether to count dead or saturated units."""

    #: The axis of the units, or None to skip the statistics of units.
    unit_axis: int | None = None
    can_die: bool = False
    limits: tuple[float, float] | None = None


MOMENTS_ONLY = SummaryOptions()


@np.errstate(all="ignore")
def summarize_array(array: np.ndarray, mask: np.ndarray | None, options: SummaryOptions) -> tuple:
    """Return the fields of `SUMMARY` for the unmasked elements of `array`."""
    if array.dtype.char not in "fd":
        array = array.astype(np.float32)
    has_units = options.unit_axis is not None and array.ndim > 1
    if mask is not None and mask.ndim == array.ndim:
        array, has_units = array[np.broadcast_to(mask, array.shape)], False
    elif mask is not None:
        array = array[np.broadcast_to(mask, array.shape[: mask.ndim])]
    elif options.unit_axis == 1:
        array = np.moveaxis(array, 1, -1)
    count = array.size
    if not count:
        return _EMPTY_SUMMARY
    matrix = array.reshape(-1, array.shape[-1]) if has_units else array.reshape(-1, 1)
    if count == 1 and math.isfinite(value := matrix.item()) and options == MOMENTS_ONLY:
        return 1, value, 0.0, 0.0, 0.0, NAN, NAN, NAN

    means, mean_square = _compute_float32_moments(matrix)
    if has_units:
        mean = float(means.sum()) / means.size
        unit_mean_square = compute_sum_of_squares(means) / means.size
    else:
        mean = means.item()
        unit_mean_square = mean * mean
    variance, unit_variance = mean_square - mean * mean, mean_square - unit_mean_square
    is_accurate = (
        _MIN_MEAN_SQUARE < mean_square < _MAX_MEAN_SQUARE
        and variance > _MIN_HOST_VARIANCE_FRACTION * mean_square
        and unit_variance > _MIN_VARIANCE_FRACTION * mean_square
    )
    if not is_accurate:
        if nonfinite := count - np.count_nonzero(np.isfinite(matrix)):
            return (count, NAN, NAN, NAN, nonfinite / count, NAN, NAN, NAN)
        if mean_square or matrix.any():
            means = matrix.mean(0, np.float64)
            mean, unit_variance = float(means.mean()), float(np.square(matrix - means).mean())
            variance = unit_variance + float(means.var())

    dead = saturated = identical = NAN
    if options.can_die:
        dead = 1 - np.count_nonzero(means) / means.size
    if options.limits:
        center, radius = _get_saturation_bounds(options.limits)
        saturated = np.count_nonzero(np.abs(matrix - center) > radius) / count
    if has_units and means.size > 1:
        tolerance = _IDENTICAL_TOLERANCE * math.sqrt(variance + mean * mean)
        # Two cheap comparisons rule out most tensors.
        differences = abs(matrix[-1, 0] - matrix[-1, 1]), abs(means[0] - means[-1])
        is_candidate = differences[0] <= tolerance and differences[1] <= tolerance
        identical = float(is_candidate and np.abs(matrix - matrix[:, :1]).max() <= tolerance)
    return count, mean, variance, unit_variance, 0.0, dead, saturated, identical


def _compute_float32_moments(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mean of each column, and the mean square."""
    row_count, unit_count = matrix.shape
    block_rows = max(1, BLOCK_SIZE // unit_count)
    block = matrix[:block_rows]
    sums, squares = np.einsum("ij->j", block).astype(np.float64), compute_sum_of_squares(block)
    for start in range(block_rows, row_count, block_rows):
        block = matrix[start : start + block_rows]
        sums += np.einsum("ij->j", block)
        squares += compute_sum_of_squares(block)
    return sums / row_count, squares / matrix.size


def compute_sum_of_squares(array: np.ndarray) -> float:
    """Return the sum of the squares of all the elements."""
    flat = array.ravel()  # a copy, if the array is not contiguous
    if flat.dtype.char == "f":
        return float(np.vdot(flat, flat))
    # In float64, OpenBLAS starts worker threads, which then busy-wait on the training cores.
    return float(np.einsum("i,i", flat, flat))


def _get_saturation_bounds(limits: tuple[float, float]) -> tuple[float, float]:
    return (limits[0] + limits[1]) / 2, _SATURATION_THRESHOLD * (limits[1] - limits[0]) / 2


def compute_device_sums(tensor: Any, mask: Any, options: SummaryOptions, *, rescales: bool) -> list:
    """Return the small tensors from which `summarize_sums` computes a summary.

    In order: the unmasked count, with a mask; the saturated count, with `limits`; the non-finite
    count and the divisor of the later values, if it `rescales`; the first value of each unit, with
    `unit_axis`; the sum for each unit; and the sum of squares.
    """
    if options.unit_axis == 1 and len(tensor.shape) > 2 and mask is None:
        tensor = ops.moveaxis(tensor, 1, -1)
    parts = []
    if mask is not None:
        for _ in range(len(tensor.shape) - len(mask.shape)):
            mask = ops.expand_dims(mask, -1)
        mask = ops.cast(mask, "bool")
        tensor = ops.where(mask, tensor, ops.zeros((), tensor.dtype))
        parts.append(_count_true(mask) * (math.prod(tensor.shape) // math.prod(mask.shape)))
    if options.limits:
        center, radius = _get_saturation_bounds(options.limits)
        is_saturated = abs(tensor - center) > radius
        if mask is not None:
            is_saturated = ops.logical_and(is_saturated, mask)
        parts.append(_count_true(is_saturated))
    if rescales:
        tensor = ops.cast(tensor, "float32")
        scale = ops.clip(ops.max(abs(tensor)), _MIN_MEAN_SQUARE, _MAX_MEAN_SQUARE)
        parts += [_count_true(ops.logical_not(ops.isfinite(tensor))), scale]
        tensor = tensor / scale
    if options.unit_axis is not None:
        parts.append(tensor[(0,) * (len(tensor.shape) - 1)])
    return [*parts, *backend.compute_sums(tensor, tensor.shape[-1])]


def _count_true(tensor: Any) -> Any:
    return backend.compute_sums(tensor, 1)[0]


def needs_rescaling(sums: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Return whether the sum of squares from `compute_device_sums` is outside float32's range."""
    return not _MIN_MEAN_SQUARE < sums[-1] / math.prod(shape) < _MAX_MEAN_SQUARE


def summarize_sums(
    sums: np.ndarray,
    shape: tuple[int, ...],
    mask_rank: int | None,
    options: SummaryOptions,
    *,
    is_rescaled: bool,
) -> tuple | None:
    """Return the fields of `SUMMARY` from `compute_device_sums`, or None if they are inaccurate."""
    count: float = math.prod(shape)
    if mask_rank is not None:
        count, sums = float(sums[0]), sums[1:]
    if not count:
        return _EMPTY_SUMMARY
    saturated = NAN
    if options.limits:
        saturated, sums = float(sums[0]) / count, sums[1:]
    scale = 1.0
    if is_rescaled:
        (nonfinite, scale), sums = sums[:2].tolist(), sums[2:]
        if nonfinite:
            return count, NAN, NAN, NAN, min(nonfinite / count, 1.0), NAN, NAN, NAN
    first_count = 0 if options.unit_axis is None else (sums.size - 1) // 2
    first_values, totals = sums[:first_count], sums[first_count:-1]
    mean_square, mean = float(sums[-1]) / count, float(totals.sum()) / count
    has_units = options.unit_axis is not None and len(shape) > 1 and mask_rank != len(shape)
    means = totals * (totals.size / count) if has_units else np.array([mean])
    variance = mean_square - mean * mean
    unit_variance = mean_square - compute_sum_of_squares(means) / means.size
    is_accurate = (
        _MIN_MEAN_SQUARE < mean_square < _MAX_MEAN_SQUARE
        and variance > _MIN_VARIANCE_FRACTION * mean_square
    )
    if not is_accurate and (mean_square or totals.any()):
        return None
    dead = 1 - np.count_nonzero(means) / means.size if options.can_die else NAN
    identical = NAN
    if means.size > 1:
        tolerance = _IDENTICAL_TOLERANCE * math.sqrt(mean_square)
        is_candidate = abs(means[0] - means[-1]) <= tolerance
        are_equal = is_candidate and max(np.ptp(means), np.ptp(first_values)) <= tolerance
        # Units that differ can still have zero means and a first example of zeros.
        is_conclusive = not mean_square or np.any(first_values) or abs(mean) > tolerance
        identical = float(are_equal and is_conclusive)
    variances = variance * scale**2, max(unit_variance, 0.0) * scale**2
    return count, mean * scale, *variances, 0.0, dead, saturated, identical
