"""Host and device reductions against NumPy in float64."""

import keras
import numpy as np
import pytest
from helpers import convert_to_numpy, draw_normal

from keras_init_plus.backends import backend
from keras_init_plus.measurement.reducer import InaccurateSumsError, Precautions, Reducer
from keras_init_plus.measurement.tensor_statistics import SummaryOptions

pytestmark = pytest.mark.parametrize("is_on_host", [True, False], ids=["host", "device"])


def summarize_arrays(is_on_host, arrays, mask=None, options=SummaryOptions(-1)):  # noqa: B008
    mask, precautions = None if mask is None else keras.ops.convert_to_tensor(mask), Precautions()
    while True:
        reducer = Reducer(is_on_host=is_on_host, is_eager=True, precautions=precautions)
        slots = [reducer.add_tensor(keras.ops.convert_to_tensor(x), mask, options) for x in arrays]
        try:
            return reducer.compute_summaries(reducer.pop_outputs())[0][slots]
        except InaccurateSumsError as error:
            precautions = error.precautions


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e20, 1e37])
def test_exploded_and_vanished_tensors_stay_on_their_device(is_on_host, scale, monkeypatch):
    x, sizes, to_numpy = draw_normal(200, 30) * np.float32(scale), [], backend.to_numpy
    broken = np.where(np.arange(30) < 3, np.float32("nan"), x)
    monkeypatch.setattr(backend, "to_numpy", lambda t: sizes.append(t.shape) or to_numpy(t))
    summaries = summarize_arrays(is_on_host, [x, broken])
    assert summaries["variance"][0] == pytest.approx(x.astype("float64").var(), rel=1e-4, abs=0)
    assert summaries["nonfinite"].tolist() == [0, 0.1]
    assert ((200, 30) in map(tuple, sizes)) == is_on_host


@pytest.mark.parametrize("shape", [(7,), (1, 5), (9, 4), (3, 4, 5), (700, 300)])
def test_moments_are_accurate_at_any_scale_and_offset(is_on_host, shape):
    arrays = [
        (draw_normal(*shape, seed=seed) + offset) * np.float32(scale)
        for seed, (scale, offset) in enumerate([(1, 0), (1e-30, 0), (1e30, 2), (1, 300), (0, 0)])
    ]
    for summary, x in zip(summarize_arrays(is_on_host, arrays), arrays, strict=True):
        x = convert_to_numpy(x)
        assert summary["variance"] == pytest.approx(x.var(), rel=1e-4, abs=0)
        assert summary["mean"] == pytest.approx(x.mean(), rel=1e-5, abs=1e-5 * x.std())
        assert summary["unit_variance"] == pytest.approx(
            x.reshape(-1, *shape[1:][-1:]).var(0).mean(), rel=1e-3, abs=0
        )


def test_half_precision_does_not_overflow(is_on_host):
    x = (draw_normal(50, 8) * 10_000).astype("float16")
    assert summarize_arrays(is_on_host, [x])["variance"] == pytest.approx(
        convert_to_numpy(x).var(), rel=1e-4
    )


def test_masked_elements_are_excluded(is_on_host):
    x, mask = draw_normal(6, 5, 4), draw_normal(6, 5, seed=1) > 0
    x[~mask] = np.nan
    (summary,) = summarize_arrays(is_on_host, [x], mask)
    assert (summary["count"], summary["nonfinite"]) == (4 * mask.sum(), 0)
    assert summary["variance"] == pytest.approx(x[mask].var(), rel=1e-4)


def test_unit_and_nonfinite_fractions_match_numpy(is_on_host):
    x = np.tanh(4 * draw_normal(20, 10))
    assert summarize_arrays(is_on_host, [x], options=SummaryOptions(-1, limits=(-1, 1)))[
        "saturated"
    ] == pytest.approx(np.mean(np.abs(x) > 0.99))
    x = np.abs(draw_normal(4, 10, 3))
    x[:, :3] = 0
    assert summarize_arrays(is_on_host, [x], options=SummaryOptions(1, can_die=True))[
        "dead"
    ] == pytest.approx(0.3)
    identical = np.tile(draw_normal(8, 1), 6)
    assert summarize_arrays(is_on_host, [identical, draw_normal(8, 6)])["identical"].tolist() == [
        1,
        0,
    ]
    identical[0, :3] = np.nan, np.inf, -np.inf
    (summary,) = summarize_arrays(is_on_host, [identical])
    assert summary["nonfinite"] == pytest.approx(3 / 48) and np.isnan(summary["variance"])
