"""The copy of the weights for the update ratios takes no device memory that training needs."""

import numpy as np
import pytest
from helpers import build_classifier, fit_with_monitor, make_blobs, make_dense_stack

import keras_init_plus as kip
from keras_init_plus.backends import backend
from keras_init_plus.measurement import weight_changes


@pytest.fixture
def device_copies(monkeypatch):
    """Simulate a large model on an accelerator. Return the length of each copy made there."""
    lengths, copy_values = [], backend.copy_values
    monkeypatch.setattr(backend, "is_on_host", lambda _: False)
    monkeypatch.setattr(weight_changes, "MAX_DEVICE_VALUE_COUNT", 0)
    monkeypatch.setattr(backend, "copy_values", lambda v: lengths.append(len(v)) or copy_values(v))
    return lengths


@pytest.mark.parametrize(("spare_copy_count", "expected_lengths"), [(3, []), (4, [4, 4])])
def test_copy_is_on_the_device_only_with_memory_to_spare(
    device_copies, monkeypatch, spare_copy_count, expected_lengths
):
    model = build_classifier(make_dense_stack(2))
    model.layers[0].trainable = False
    initial = [np.array(weight.numpy()) for weight in model.trainable_weights]
    spare_bytes = spare_copy_count * sum(values.nbytes for values in initial)
    monkeypatch.setattr(backend, "get_spare_device_bytes", lambda _: spare_bytes)
    ratios = fit_with_monitor(model, *make_blobs()).weights.update_ratio
    pairs = zip([weight.numpy() for weight in model.trainable_weights], initial, strict=True)
    expected = [np.linalg.norm(new - old) / np.linalg.norm(new) for new, old in pairs]
    np.testing.assert_allclose(ratios, [np.nan] * 4 + expected, rtol=1e-4)
    assert list(filter(None, device_copies)) == expected_lengths


def test_check_copies_no_weights(device_copies, monkeypatch):
    monkeypatch.setattr(backend, "get_spare_device_bytes", lambda _: 2**40)
    assert kip.check(build_classifier(make_dense_stack(2)), *make_blobs()).stable
    assert not any(device_copies)
