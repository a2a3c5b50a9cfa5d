"""Cache the programs that measure one model: one per batch shape, eager or compiled."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_init_plus.backends import backend
from keras_init_plus.introspection import calls
from keras_init_plus.measurement.decoder import MeasurementDecoder
from keras_init_plus.measurement.pass_runner import (
    GraphChangedError,
    PassRunner,
    get_batch_signature,
)
from keras_init_plus.measurement.passes import GradientSource
from keras_init_plus.measurement.reducer import InaccurateSumsError, Precautions, Reducer
from keras_init_plus.measurement.weight_changes import WeightHistory, summarize_weights
from keras_init_plus.state import isolation
from keras_init_plus.types.measurement import Measurement

#: A custom training loop may pass a new batch shape each time.
MAX_PROGRAM_COUNT = 8
#: After a gradient overflow, the pass is repeated with the loss scale divided by this.
LOSS_SCALE_BACKOFF = 8


class ProgramCache:
    """Runs the passes of `runner` without side effects, and decodes their measurements."""

    def __init__(self, runner: PassRunner, *, measures_often: bool) -> None:
        self._runner, self._model, self._measures_often = runner, runner.model, measures_often
        self._custom_layers = runner.monitored_layers.custom_layers
        indices = {id(variable): index for index, variable in enumerate(runner.variables)}
        self._weight_indices = [indices[id(weight.variable)] for weight in runner.weights]
        optimizer = getattr(self._model, "optimizer", None)
        self._has_dynamic_loss_scale = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        #: None until the first measurement.
        self._is_on_host: bool | None = None
        self._programs: dict[tuple, Callable] = {}
        self._inference_programs: dict[tuple, Callable] = {}
        self._precautions = Precautions()
        self._isolates_generators, self._has_used_generators = True, False

    def measure_batch(
        self,
        source: GradientSource,
        batch: Any,
        values: list,
        history: WeightHistory | None,
        *,
        is_eager: bool,
    ) -> tuple[Measurement, list]:
        """Return a measurement without `data`, and the masks of its objectives.

        Its update ratios are relative to `history`, which it updates. With None they are NaN.
        """
        if self._is_on_host is None:
            self._is_on_host = backend.is_on_host(values + calls.flatten_tensors(batch))
        weights = [values[index] for index in self._weight_indices]
        if self._is_on_host:
            measurement, masks = self._run_with_retries(source, batch, values, [], is_eager)
            weights = list(map(backend.to_numpy, weights))
            measurement.weights = summarize_weights(weights)
        else:
            # Without earlier weights, pass the current ones, so that the program is compiled once.
            previous = (history and history.device_values) or weights
            measurement, masks = self._run_with_retries(source, batch, values, previous, is_eager)
        if history is None or not history.device_values:
            measurement.update_ratios = np.full(len(weights), math.nan)
        if history is not None:
            history.add_weights(weights, measurement)
        return measurement, masks

    def run_inference(self, function: Callable, batch: Any, values: list) -> Any:
        """Return `function(model, batch)`, run on `values` and without side effects."""

        def run_function(_: bool, values: list, batch: Any) -> Any:
            scope = isolation.make_stateless_scope(self._runner.variables, values)
            with scope, backend.disable_gradients():
                return function(self._model, batch)

        key = (function, *get_batch_signature(batch))
        if key not in self._inference_programs:
            is_eager = not backend.HAS_STATELESS_STEP
            self._inference_programs[key] = self._make_program(
                run_function, values, [], is_eager, runs_often=True
            )
        return self._inference_programs[key](values, batch)

    def _run_with_retries(
        self,
        source: GradientSource,
        batch: Any,
        values: list,
        previous_weights: list,
        is_eager: bool,
    ) -> tuple[Measurement, list]:
        """Repeat the pass after inaccurate sums, a changed graph or a loss scale overflow."""
        loss_scale_factor = 1.0
        while True:
            program = self._get_measurement_program(source, batch, values, is_eager)
            factor = _make_scalar(loss_scale_factor)
            try:
                measurement, masks = program(values, batch, previous_weights, factor)
            except InaccurateSumsError as error:
                self._precautions = error.precautions
                continue
            except GraphChangedError:
                continue
            if not self._is_loss_scale_overflow(measurement):
                return measurement, masks
            if source is GradientSource.CUSTOM_STEP:  # which applies the loss scale itself
                measurement.gradients["nonfinite"] = math.nan
                measurement.weight_gradients["nonfinite"] = math.nan
                return measurement, masks
            loss_scale_factor /= LOSS_SCALE_BACKOFF

    def _is_loss_scale_overflow(self, measurement: Measurement) -> bool:
        # A dynamic loss scale overflows by design, and the optimizer then lowers it.
        return (
            self._has_dynamic_loss_scale
            and bool((measurement.weight_gradients["nonfinite"] > 0).any())
            and measurement.loss_scale > 1
            and math.isfinite(measurement.loss)
        )

    def _get_measurement_program(
        self, source: GradientSource, batch: Any, values: list, is_eager: bool
    ) -> Callable:
        notes = self._runner.fallback_notes.values()
        key = (source, is_eager, self._precautions, *notes, *get_batch_signature(batch))
        if key not in self._programs:
            if len(self._programs) >= MAX_PROGRAM_COUNT:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = self._make_measurement_program(source, values, is_eager)
        return self._programs[key]

    def _make_measurement_program(
        self, source: GradientSource, values: list, is_eager: bool
    ) -> Callable:
        decoder: MeasurementDecoder | None = None  # from the last time that Python ran the pass

        def run_pass(is_eager: bool, *arguments: Any) -> Any:
            nonlocal decoder
            reducer = Reducer(
                is_on_host=bool(self._is_on_host), is_eager=is_eager, precautions=self._precautions
            )
            decoder = self._runner.run_pass(source, reducer, *arguments)
            return reducer.pop_outputs()

        writable_weights = self._model.weights if source is GradientSource.CUSTOM_STEP else []
        program = self._make_program(
            run_pass, values, writable_weights, is_eager, runs_often=self._measures_often
        )

        def run_and_decode(*arguments: Any) -> tuple[Measurement, list]:
            outputs = program(*arguments)
            assert decoder is not None
            return decoder.decode_outputs(outputs)

        return run_and_decode

    def _make_program(
        self,
        function: Callable,
        values: list,
        writable_weights: list,
        is_eager: bool,
        *,
        runs_often: bool,
    ) -> Callable:
        """Wrap `function(is_eager, values, batch, ...)` as a program without side effects.

        `writable_weights` are those that it could write to directly.
        """
        compiled, is_traced = None, False
        if not is_eager:
            traced = functools.partial(function, False)
            compiled = backend.compile_program(traced, self._model, values, runs_often=runs_often)
        run_function = compiled or functools.partial(function, True)

        def run_preserving_state(*arguments: Any) -> Any:
            if is_traced:  # no Python code runs, so only the backend's state can change
                scope = backend.preserve_state(self._custom_layers, writable_weights)
            else:
                scope = self._preserve_state(writable_weights)
            with scope:
                return run_function(*arguments)

        def run_program(values: list, batch: Any, *arguments: Any) -> Any:
            nonlocal is_traced
            if self._custom_layers and compiled is None:
                batch = keras.tree.map_structure(backend.copy_if_mutable, batch)
            outputs = backend.call_unreplicated(
                lambda: run_preserving_state(values, batch, *arguments)
            )
            is_traced = compiled is not None
            return outputs

        return run_program

    @contextlib.contextmanager
    def _preserve_state(self, writable_weights: list) -> Iterator[None]:
        with isolation.preserve_state(
            self._custom_layers, writable_weights, isolates_generators=self._isolates_generators
        ) as usage:
            yield
        # Built-in layers use a global generator in every pass or in none. Custom code may vary.
        self._has_used_generators |= usage.call_count > 0
        self._isolates_generators = self._has_used_generators or bool(self._custom_layers)


@functools.cache
def _make_scalar(value: float) -> Any:
    return (
        np.float32(value) if backend.HAS_STATELESS_STEP else ops.convert_to_tensor(value, "float32")
    )
