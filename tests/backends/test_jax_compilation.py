"""Trials, the monitor and rollback make JAX compile each of their programs only once."""

import collections

import keras
import numpy as np
import pytest
from helpers import (
    build_classifier,
    fit_with_monitor,
    make_blobs,
    make_dense_stack,
    skip_unless_backend,
)

import keras_init_plus as kip
from keras_init_plus.backends import backend
from keras_init_plus.measurement import scoring

pytestmark = skip_unless_backend("jax")
X, Y = make_blobs(1280)


@pytest.fixture
def compile_counts():
    """Return the number of compilations so far, by the name of the function."""
    from jax import monitoring

    counts = collections.Counter()

    def count_compilation(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            counts[fun_name.removeprefix("jit(").removesuffix(")")] += 1

    monitoring.register_event_duration_secs_listener(count_compilation)
    yield counts
    monitoring.unregister_event_duration_listener(count_compilation)


def build_model():
    return build_classifier([*make_dense_stack(1), keras.layers.BatchNormalization()])


def test_trials_and_the_fit_after_them(compile_counts, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_ACTIVATION_COUNT", 8000)  # three of the eight batches
    model = build_model()
    kip.find_learning_rate(model, X, Y, max_steps=40, verbose=0)
    assert compile_counts["train_step"] == 1
    assert compile_counts["run_function"] == 2  # the score, and the batch-norm statistics
    model.fit(X, Y, verbose=0)
    assert compile_counts["train_step"] == 2


def test_monitor_on_an_accelerator(compile_counts, monkeypatch):
    monkeypatch.setattr(backend, "is_on_host", lambda _: False)
    fit_with_monitor(build_model(), X, Y, epochs=3)
    assert compile_counts["train_step"] == compile_counts["run_pass"] == 1


def test_rollback(compile_counts):
    x, rollback = X.copy(), kip.RollbackOnDivergence(verbose=0)
    x[1000] = np.nan
    build_model().fit(x, Y, shuffle=False, callbacks=[rollback], verbose=0)
    assert len(rollback.events) == compile_counts["train_step"] == 1
