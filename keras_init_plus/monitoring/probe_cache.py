"""Reuse a probe's compiled programs from one fit to the next."""

import weakref
from collections.abc import Callable
from typing import Any

import keras

from keras_init_plus.data.statistics import InputNames
from keras_init_plus.measurement.probe import Probe


class ProbeCache:
    """Holds the probe of the last monitored model. A pickled copy holds none."""

    def __init__(self) -> None:
        self._probe: Probe | None = None
        # A weak reference: while an old function lives, JAX reuses its program for a new one.
        self._get_train_function: Callable[[], Any] = lambda: None

    def __reduce__(self) -> tuple:
        return ProbeCache, ()

    def holds_other_model(self, model: keras.Model) -> bool:
        """Return whether the last probe was of another model than `model`."""
        return self._probe is not None and self._probe.model is not model

    def get_probe(
        self, model: keras.Model, loss: Any, input_names: InputNames, *, compiles: bool
    ) -> Probe:
        """Return the last probe if the model still computes the same, or else a new one."""
        # Whatever changes what a model computes also makes Keras build a new train function.
        function, probe = getattr(model, "train_function", None), self._probe
        is_same = probe is not None and probe.model is model and probe.loss is loss
        if probe is None or not is_same or self._get_train_function() is not function:
            probe = make_monitor_probe(model, loss, compiles=compiles)
        self._probe, probe.input_names = probe, input_names
        self._get_train_function = (lambda: None) if function is None else weakref.ref(function)
        return probe


def make_monitor_probe(model: keras.Model, loss: Any, *, compiles: bool) -> Probe:
    """Return a probe for a series of samples."""
    return Probe(model, loss, compiles=compiles, measures_often=True, tracks_updates=True)
