"""Keep the weights of the last measurement, and measure their change since."""

import numpy as np

from keras_init_plus.backends import backend
from keras_init_plus.measurement.decoder import compute_update_ratios
from keras_init_plus.measurement.tensor_statistics import (
    BLOCK_SIZE,
    MOMENTS_ONLY,
    compute_sum_of_squares,
    summarize_array,
)
from keras_init_plus.state.checkpoint import MAX_DEVICE_VALUE_COUNT, count_values
from keras_init_plus.types.measurement import SUMMARY, Measurement

#: The device keeps a large copy only if it has this many spare bytes for each value: four float32
#: copies, since an optimizer's update needs temporary ones that a measurement does not.
MIN_SPARE_BYTES_PER_VALUE = 16


class WeightHistory:
    """One copy of the trainable weights: on the device if it has spare memory, or on the host."""

    def __init__(self) -> None:
        #: Empty if the copy is in host memory. Otherwise the next pass measures the changes.
        self.device_values: list = []
        self._host_values: list[np.ndarray] = []

    def clear(self) -> None:
        """Discard the copy, so that the next measurement has no update ratios."""
        self.device_values.clear()
        self._host_values.clear()

    @np.errstate(all="ignore")
    def add_weights(self, values: list, measurement: Measurement) -> None:
        """Store the `values` of `measurement`. A copy in host memory sets its update ratios."""
        arrays = map(backend.to_numpy, values)
        if self._host_values:
            pairs = zip(self._host_values, arrays, strict=True)
            changes = [_update_mean_squared_change(old, new) for old, new in pairs]
            measurement.update_ratios = compute_update_ratios(
                np.array(changes), measurement.weights
            )
        elif self.device_values or _has_device_memory_for(values):
            self.device_values.clear()
            self.device_values += backend.copy_values(values)
        else:
            self._host_values = [a.astype(np.result_type(a, np.float32)).ravel() for a in arrays]


def summarize_weights(arrays: list[np.ndarray]) -> np.ndarray:
    """Return a `SUMMARY` for each of `arrays`."""
    fields = [summarize_array(array, None, MOMENTS_ONLY) for array in arrays]
    return np.array(fields, np.float64).reshape(-1, len(SUMMARY.descr)).view(SUMMARY)[:, 0]


def _has_device_memory_for(values: list) -> bool:
    if not values or isinstance(values[0], np.ndarray):
        return False
    count = count_values(values)
    return (
        count <= MAX_DEVICE_VALUE_COUNT
        or backend.get_spare_device_bytes(values[0]) >= MIN_SPARE_BYTES_PER_VALUE * count
    )


def _update_mean_squared_change(old: np.ndarray, array: np.ndarray) -> float:
    """Return the mean squared difference and copy `array` to `old`, in cache-sized blocks."""
    new, total = array.ravel(), 0.0
    for start in range(0, old.size, BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        old_block, new_block = old[block], new[block]
        old_block -= new_block
        total += compute_sum_of_squares(old_block)
        old_block[:] = new_block
    return total / max(old.size, 1)
