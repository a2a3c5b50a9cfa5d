"""The library's time and memory overhead, each relative to a baseline. Run it on an idle machine.

KERAS_BACKEND=jax python benchmarks/speed.py [part ...]
"""

import argparse
import os
import tempfile
import time
import warnings
from functools import partial
from unittest import mock

import eager_sampler
import fashion
import keras
import networks
import numpy as np
from initializer_speed import compare_initializers
from measuring import (
    compare_interleaved,
    get_peak_rss_megabytes,
    measure_seconds,
    record_seconds,
    run_in_subprocess,
)

import keras_init_plus as kip
from keras_init_plus.backends import backend
from keras_init_plus.monitoring.fit_listener import FitListener
from keras_init_plus.writers.jsonl import JsonlWriter

warnings.filterwarnings("error", "VarianceMonitor")  # a failed sample would look cheap


def build_resnet50():
    images = keras.Input((28, 28, 1))
    padded = keras.layers.ZeroPadding2D(18)(images)
    options = {"weights": None, "classes": 10, "classifier_activation": None}
    return keras.applications.ResNet50(input_tensor=padded, **options)


#: A function that builds the network, and its batch size.
MODELS = {
    "small MLP": (partial(networks.build_mlp, 3), 128),
    "large MLP": (partial(networks.build_mlp, 50, width=256), 128),
    "GELU MLP": (partial(networks.build_mlp, 24, "gelu", 384), 128),
    "small CNN": (partial(networks.build_cnn, 3, stride=2), 128),
    "large CNN": (partial(networks.build_cnn, 12, width=64, stride=2), 64),
    "small transformer": (partial(networks.build_transformer, 2), 128),
    "large transformer": (partial(networks.build_transformer, 6, width=256), 128),
    "small LSTM": (partial(networks.build_rnn, 1), 128),
    "large LSTM": (partial(networks.build_rnn, 3, width=256), 128),
    "U-Net": (partial(networks.build_unet, 32), 64),
    "ResNet50": (build_resnet50, 16),
}


def compile_classifier(model, optimizer="adam"):
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def load_examples(count=None):
    return tuple(array[:count] for array in fashion.load()[:2])


def draw_examples(count):
    """Return random images and labels. Loading the real ones would set the peak memory."""
    rng = np.random.default_rng(0)
    return rng.standard_normal((count, 28, 28, 1), "float32"), rng.integers(10, size=count)


def time_fit(model, examples, batch_size, **options):
    return measure_seconds(partial(model.fit, *examples, batch_size, verbose=0, **options))


def time_steps(model, batch_size, step_count, callbacks=()):
    """Return the time from each step's start to the next one's, after three warm-up steps."""
    timestamps = []
    timer = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: timestamps.append(time.perf_counter())
    )
    synchronizer = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: None)
    examples = load_examples(batch_size * (step_count + 4))
    model.fit(*examples, batch_size, verbose=0, callbacks=[timer, synchronizer, *callbacks])
    return np.diff(timestamps[3:])


def record_first_sample(times):
    """Return a context that appends the duration of a monitor's first sample to `times`."""
    wrapper = record_seconds(FitListener._on_first_step, times)
    return mock.patch.object(FitListener, "_on_first_step", wrapper)


class EagerSampleTimer(keras.callbacks.Callback):
    """Times `take_sample` after the first step of every three."""

    def __init__(self, take_sample):
        super().__init__()
        self.take_sample, self.times = take_sample, []

    def on_train_batch_end(self, batch, logs=None):
        if batch % 3 == 0:
            self.model  # noqa: B018  # on JAX, reading it copies the state back to the variables
            self.times.append(measure_seconds(self.take_sample))


def time_sample(build, batch_size, includes_eager):
    """Interleave an eager sample, a plain step and a monitored step in one fit.

    Returns the seconds of a step, a warm sample, an eager sample, the first sample and the first
    step.
    """
    model, batch = compile_classifier(build()), load_examples(batch_size)
    first_step = time_fit(model, batch, batch_size)
    round_count = int(np.clip(2 / time_fit(model, batch, batch_size), 5, 60))
    eager = EagerSampleTimer(
        eager_sampler.make_sampler(model, *batch) if includes_eager else lambda: None
    )
    monitor, first_samples = kip.VarianceMonitor(every_n_steps=3, verbose=0), []
    with record_first_sample(first_samples):
        times = time_steps(model, batch_size, 3 * round_count, [monitor, eager])
    _, step, monitored_step = np.median(times.reshape(-1, 3), axis=0)
    return step, monitored_step - step, np.median(eager.times[1:]), first_samples[0], first_step


def benchmark_samples(includes_eager=True):
    """A warm sample in steps, and the first sample against the first step, with compilation."""
    costs = []
    for name, (build, batch_size) in MODELS.items():
        # Eager JAX compiles each of ResNet50's operations, which takes minutes.
        has_eager = includes_eager and (name, keras.config.backend()) != ("ResNet50", "jax")
        step, sample, eager, first_sample, first_step = time_sample(build, batch_size, has_eager)
        costs.append(sample / step)
        print(
            f"{name:18} step {step * 1e3:6.1f} ms | sample {costs[-1]:4.2f} steps"
            + (f", eager baseline {eager / sample:5.1f}x" if has_eager else "")
            + f" | first sample {first_sample:5.2f} s, first step {first_step:5.2f} s",
            flush=True,
        )
    print(f"geometric mean {np.exp(np.mean(np.log(costs))):.2f}, worst {max(costs):.2f}")


def benchmark_device_reductions():
    """`benchmark_samples` with the reductions that an accelerator uses."""
    with mock.patch.object(backend, "is_on_host", lambda _: False):
        benchmark_samples(includes_eager=False)


def time_callback(build, epochs, callback):
    """Return the seconds in a callback's setup and samples, the other seconds, and the steps."""
    model, times = compile_classifier(build()), []
    for hook in ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end"):
        setattr(callback, hook, record_seconds(getattr(callback, hook), times))
    with record_first_sample(times):
        total = time_fit(model, load_examples(), 128, epochs=epochs, callbacks=[callback])
    return sum(times), total - sum(times), int(model.optimizer.iterations)


def time_step_overhead(build):
    """Return the seconds that the monitor adds to a step. It skips every other block of steps."""
    block_length, pair_count, epochs, timestamps = 20, 11, 12, []

    class IntermittentMonitor(kip.VarianceMonitor):
        def on_train_batch_begin(self, batch, logs=None):
            if batch % block_length == 0:
                int(self.model.optimizer.iterations)  # waits for the steps that JAX has queued
                timestamps.append(time.perf_counter())
            if batch % (2 * block_length) < block_length:
                super().on_train_batch_begin(batch)

    # One more step marks the end of the last block.
    examples = load_examples((2 * block_length * pair_count + 1) * 128)
    callbacks = [IntermittentMonitor(verbose=0)]
    compile_classifier(build()).fit(*examples, 128, epochs, verbose=0, callbacks=callbacks)
    block_times = np.diff(np.reshape(timestamps, (epochs, -1)))
    monitored, plain = block_times.reshape(-1, 2).T / block_length
    return np.median(monitored - plain)


def benchmark_fits():
    """The monitor's total overhead in fits of 20 s or more."""
    step_overhead = time_step_overhead(MODELS["small MLP"][0])
    print(f"overhead of a step between samples: {step_overhead * 1e6:.0f} µs")
    for name, build in [("MLP", MODELS["small MLP"][0]), ("CNN", partial(networks.build_cnn, 2))]:
        model = compile_classifier(build())
        epochs = int(24 / min(time_fit(model, load_examples(), 128) for _ in range(2))) + 1
        overhead, training, step_count = time_callback(build, epochs, kip.VarianceMonitor())
        with tempfile.TemporaryDirectory() as directory:
            tensorboard = keras.callbacks.TensorBoard(directory, histogram_freq=1)
            tensorboard_overhead, tensorboard_training, _ = time_callback(
                build, epochs, tensorboard
            )
        print(
            f"{name}, {epochs} epochs in {training:.0f} s: "
            f"{(overhead + step_overhead * step_count) / training:.2%}, of which setup and samples "
            f"{overhead / training:.2%} | TensorBoard "
            f"{tensorboard_overhead / tensorboard_training:.2%}",
            flush=True,
        )


def measure_cost_at_depth(call, depth):
    x, y = draw_examples(32)
    model = compile_classifier(networks.build_mlp(depth, width=32))
    initial = get_peak_rss_megabytes()
    seconds = measure_seconds(
        partial(kip.check, model, x, y) if call == "check" else partial(kip.initialize, model, x)
    )
    return seconds, max(get_peak_rss_megabytes() - initial, 1)


def benchmark_depth():
    """The time and the rise in peak RSS, at 100 and at 1,000 layers."""
    template = "{:.2f} s, {:.0f} MB | {:.2f} s, {:.0f} MB | {:.1f} and {:.1f} times"
    for call in ("initialize", "check"):
        shallow, deep = (
            np.array(run_in_subprocess(measure_cost_at_depth, call, depth)) for depth in (100, 1000)
        )
        print(f"{call:10}", template.format(*shallow, *deep, *(deep / shallow)), flush=True)


def time_lsuv_package(x, depth):
    import torch
    from lsuv import lsuv_with_singlebatch

    modules = [m for _ in range(depth) for m in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
    model = torch.nn.Sequential(*modules)
    return measure_seconds(partial(lsuv_with_singlebatch, model, torch.tensor(x), verbose=False), 3)


def benchmark_lsuv(depth=100):
    """`scheme="lsuv"` against the `lsuv` package, which runs on PyTorch. Install it first."""
    x = np.random.default_rng(0).normal(size=(128, 256)).astype("float32")

    def time_new_model():
        stack = [keras.layers.Dense(256, "relu") for _ in range(depth)]
        model = keras.Sequential([keras.Input((256,)), *stack])
        return measure_seconds(partial(kip.initialize, model, x, scheme="lsuv", batch_size=128))

    seconds = np.median([time_new_model() for _ in range(7)])
    speedup = run_in_subprocess(time_lsuv_package, x, depth) / seconds
    print(f"LSUV, {depth} layers: {seconds:.2f} s, {speedup:.1f}x faster")


def benchmark_calls():
    """`observe`, `find_learning_rate` and `mend`, against training steps."""
    for name in ("small MLP", "large CNN"):
        build, batch_size = MODELS[name]
        model, batch = compile_classifier(build()), load_examples(batch_size)
        first_step = time_fit(model, batch, batch_size)
        step = np.median(time_steps(model, batch_size, 10))
        observe = partial(kip.VarianceMonitor(verbose=0).observe, model, *batch)
        observe()
        print(f"{name}: observe {measure_seconds(observe, 9) / step:.2f} steps", end="")
        for call in (kip.find_learning_rate, kip.mend):
            model = build()
            if call is kip.mend:
                model = networks.clone_with_initializer(model, keras.initializers.Zeros)
            model, start = compile_classifier(model), time.perf_counter()
            result = call(model, *load_examples(), batch_size=batch_size, verbose=0)
            seconds, step_count = time.perf_counter() - start, result.trials.steps.sum()
            print(
                f" | {call.__name__} {seconds:.1f} s, "
                f"{seconds / (first_step + step_count * step):.2f} times a fit of its "
                f"{step_count} steps",
                end="",
            )
        print(flush=True)


def benchmark_records():
    """Loading a record, making its frames, and saving the HTML report."""
    for layer_count, sample_count in [(10, 100), (100, 1000), (1000, 1000)]:
        model = compile_classifier(networks.build_mlp(layer_count - 2, width=8))
        (entry,) = kip.check(model, *load_examples(32))._history.entries
        with tempfile.TemporaryDirectory() as directory:
            writer, path = JsonlWriter(directory), f"{directory}/report.html"
            for step in range(sample_count):
                writer.write_sample(entry._replace(step=step))
            report = kip.Report.load(directory)
            load = measure_seconds(partial(kip.Report.load, directory))
            frames = measure_seconds(lambda report=report: (report.layers, report.weights))
            save = measure_seconds(partial(report.save, path))
            print(
                f"{sample_count} samples of {layer_count} layers: load {load:.2f} s, frames "
                f"{frames:.2f} s, save {save:.2f} s and {os.path.getsize(path) / 1e6:.0f} MB",
                flush=True,
            )


def benchmark_initializers():
    """The initializers against Keras's built-in ones."""
    for name, shape, seconds, speedup in compare_initializers():
        print(f"{name} {shape}: {seconds * 1e3:.0f} ms, {speedup:.1f}x faster", flush=True)

    def build_model(initializer, first_width):
        widths = range(first_width, first_width + 50)
        stack = [keras.layers.Dense(width, kernel_initializer=initializer) for width in widths]
        keras.Sequential([keras.Input((8,)), *stack])

    seconds = measure_seconds(partial(build_model, kip.He(), 100))
    speedup = measure_seconds(partial(build_model, "he_normal", 200)) / seconds
    print(f"building 50 shapes: {seconds:.2f} s, {speedup:.1f}x faster")


def benchmark_mup():
    """A training step with `kip.mup`'s optimizers, against Keras's built-in ones."""
    for name in ("Adam", "SGD"):
        for width, depth in [(256, 3), (1024, 6)]:
            scaled, plain = (networks.build_mlp(depth, width=width) for _ in range(2))
            scaling = kip.mup.parametrize(scaled, networks.build_mlp(depth, width=64))
            compile_classifier(scaled, getattr(kip.mup, name)(scaling, 1e-3))
            compile_classifier(plain, getattr(keras.optimizers, name)(1e-3))
            step_count, round_count = (20, 21) if width == 256 else (5, 9)
            timers = [partial(time_steps, model, 128, step_count) for model in (plain, scaled)]
            step, ratio = compare_interleaved(timers, round_count)
            print(f"μP {name}, {depth} x {width}: {ratio - 1:+.1%} on {step * 1e3:.1f} ms")


PARTS = {
    "fits": benchmark_fits,
    "samples": benchmark_samples,
    "device": benchmark_device_reductions,
    "depth": benchmark_depth,
    "lsuv": benchmark_lsuv,
    "calls": benchmark_calls,
    "records": benchmark_records,
    "initializers": benchmark_initializers,
    "mup": benchmark_mup,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    for part in parser.parse_args().parts or PARTS:
        PARTS[part]()
