"""Decide whether each tensor of a pass is summarized on the device or on the host."""

import math
from typing import Any, NamedTuple

import numpy as np

from keras_init_plus.backends import backend
from keras_init_plus.measurement import tensor_statistics
from keras_init_plus.measurement.tensor_statistics import MOMENTS_ONLY, SummaryOptions
from keras_init_plus.types.measurement import SUMMARY, UNKNOWN

#: On a CPU, a compiled program returns up to this many activation and gradient elements for NumPy
#: to reduce, which avoids compiling the reductions. The program reduces any further ones itself.
MAX_HOST_VALUE_COUNT = 2**23
#: A tensor of up to this many elements is returned unreduced.
MAX_UNREDUCED_SIZE = 2048
#: The slots of an unmeasured tensor and of a known zero: the last two of `compute_summaries`.
MISSING_SLOT, ZERO_SLOT = -1, -2
_ZERO_SUMMARY = (1, 0, 0, 0, 0, math.nan, math.nan, 1)


class _Segment(NamedTuple):
    """The part of the device's output buffer that holds a slot's values or sums."""

    slot: int
    span: slice
    shape: tuple[int, ...]
    options: SummaryOptions
    is_reduced: bool
    mask_rank: int | None


class Precautions(NamedTuple):
    """Slower ways to reduce, for tensors whose plain float32 sums are inaccurate."""

    #: Whether the device counts non-finite values and divides by the largest value. In a network
    #: that explodes or vanishes most tensors need that, and copying them all could exhaust memory.
    rescales: bool = False
    #: The slots whose tensors NumPy must reduce, whatever their device.
    host_slots: frozenset[int] = frozenset()


class InaccurateSumsError(Exception):
    """The device's sums were inaccurate. Repeat the pass with these `precautions`."""

    def __init__(self, precautions: Precautions) -> None:
        self.precautions = precautions


class Reducer:
    """Collects tensors during a pass, and computes a summary for each: its slot is the index.

    Args:
        is_on_host: Whether the tensors are in host memory.
        is_eager: Whether they have concrete values.
        precautions: From the last `InaccurateSumsError`, if there has been one.
    """

    def __init__(self, *, is_on_host: bool, is_eager: bool, precautions: Precautions) -> None:
        self._is_on_host, self.is_eager = is_on_host, is_eager
        self._rescales, self._host_slots = precautions
        self._host_budget = MAX_HOST_VALUE_COUNT
        self._summaries: list[tuple] = []
        #: Pairs of a tensor and its mask that NumPy reduces after the pass, and their slots.
        self._deferred: list[tuple[Any, Any]] = []
        self._deferred_slots: list[tuple[int, SummaryOptions]] = []
        self._fetched: list[Any] = []
        self._buffer_parts: list[Any] = []
        self._segments: list[_Segment] = []

    def add_tensor(
        self,
        tensor: Any,
        mask: Any = None,
        options: SummaryOptions = MOMENTS_ONLY,
        *,
        is_retained: bool = False,
    ) -> int:
        """Return the slot for `tensor`. If `is_retained`, keeping it costs no extra memory."""
        slot, shape = len(self._summaries), tuple(tensor.shape)
        if self.is_eager and (self._is_on_host or slot in self._host_slots):
            self._summaries.append(_summarize_tensor(tensor, mask, options))
            return slot
        self._summaries.append(UNKNOWN)
        size = math.prod(dimension or 0 for dimension in shape)
        is_masked_scalar = mask is not None and not shape
        needs_numpy = not size or "float64" in str(tensor.dtype) or is_masked_scalar
        is_in_budget = is_retained or size <= max(self._host_budget, MAX_UNREDUCED_SIZE)
        if needs_numpy or (self._is_on_host and is_in_budget) or slot in self._host_slots:
            self._host_budget -= 0 if is_retained else size
            self._deferred.append((tensor, mask))
            self._deferred_slots.append((slot, options))
            return slot
        parts = [tensor]
        # A vector's sums are no smaller than itself, and would be inaccurate for a norm's scale.
        if is_reduced := size > max((MAX_UNREDUCED_SIZE, *shape[-1:])) or mask is not None:
            parts = tensor_statistics.compute_device_sums(
                tensor, mask, options, rescales=self._rescales
            )
        start = self._segments[-1].span.stop if self._segments else 0
        span = slice(start, start + sum(math.prod(part.shape) for part in parts))
        mask_rank = None if mask is None else len(mask.shape)
        self._segments.append(_Segment(slot, span, shape, options, is_reduced, mask_rank))
        self._buffer_parts += parts
        return slot

    def fetch_tensor(self, tensor: Any) -> int:
        """Return the index that a small tensor will have among the fetched arrays."""
        self._fetched.append(backend.copy_if_mutable(tensor))
        return len(self._fetched) - 1

    def pop_outputs(self) -> tuple[Any, list, list]:
        """End the pass, and return the tensors that its program must output."""
        parts, deferred, fetched = self._buffer_parts, self._deferred, self._fetched
        self._buffer_parts, self._deferred, self._fetched = [], [], []
        return (backend.concatenate_flat(parts) if parts else None), deferred, fetched

    def compute_summaries(
        self, outputs: tuple[Any, list, list]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return a `SUMMARY` for each slot, and the fetched arrays, from the program's outputs."""
        buffer, deferred, fetched = outputs
        summaries: list[Any] = [*self._summaries, _ZERO_SUMMARY, UNKNOWN]
        for (slot, options), (tensor, mask) in zip(self._deferred_slots, deferred, strict=True):
            summaries[slot] = _summarize_tensor(tensor, mask, options)
        values = np.empty(0) if buffer is None else backend.to_numpy(buffer).astype(np.float64)
        for slot, span, shape, options, is_reduced, mask_rank in self._segments:
            if is_reduced:
                summary = tensor_statistics.summarize_sums(
                    values[span], shape, mask_rank, options, is_rescaled=self._rescales
                )
            else:
                array = values[span].reshape(shape)
                summary = tensor_statistics.summarize_array(array, None, options)
            summaries[slot] = summary
        if inaccurate := [each for each in self._segments if summaries[each.slot] is None]:
            raise InaccurateSumsError(self._add_precautions(inaccurate, values))
        table = np.array(summaries, np.float64).view(SUMMARY)[:, 0]
        return table, list(map(backend.to_numpy, fetched))

    def _add_precautions(self, inaccurate: list[_Segment], values: np.ndarray) -> Precautions:
        host_slots = [
            each.slot
            for each in inaccurate
            if self._rescales
            or not tensor_statistics.needs_rescaling(values[each.span], each.shape)
        ]
        rescales = self._rescales or len(host_slots) < len(inaccurate)
        return Precautions(rescales, self._host_slots.union(host_slots))


def _summarize_tensor(tensor: Any, mask: Any, options: SummaryOptions) -> tuple:
    mask = None if mask is None else backend.to_numpy(mask).astype(bool, copy=False)
    return tensor_statistics.summarize_array(backend.to_numpy(tensor), mask, options)
