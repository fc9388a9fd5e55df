"""Timing the ops that run between two moments, with TensorFlow's profiler."""

from __future__ import annotations

import collections
import contextlib
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterator

import tensorflow as tf

from ipu_train.compat import keras_api

_PICOSECONDS = 1e12
_WAIT_FOR_INPUT = "IteratorGetNextOp::DoCompute"


@dataclass
class OpTimes:
    """The seconds and the calls of each type of op, summed over threads."""

    seconds: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    calls: dict[str, int] = field(default_factory=collections.Counter)
    waiting_seconds: float = 0.0


@contextlib.contextmanager
def timing_ops() -> Iterator[OpTimes]:
    """Times the ops inside, but for the input pipeline's. The result is filled in at the end."""
    times = OpTimes()
    with tempfile.TemporaryDirectory() as folder:
        # Below level 3, TensorFlow skips the ops that it takes to be cheap.
        options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3)
        with tf.profiler.experimental.Profile(folder, options):
            yield times
        for path in Path(folder).rglob("*.xplane.pb"):
            for thread, name, seconds in _events(path.read_bytes()):
                kind = name.partition(":")[2]  # An op's event is named `node:Type`.
                if name == _WAIT_FOR_INPUT:
                    times.waiting_seconds += seconds
                elif kind.isidentifier() and not thread.startswith("tf_data"):
                    times.seconds[kind] += seconds
                    times.calls[kind] += 1


def _events(trace: bytes) -> Iterator[tuple[str, str, float]]:
    for plane in keras_api.parse_trace(trace).planes:
        for thread in plane.lines:
            for event in thread.events:
                name = plane.event_metadata[event.metadata_id].name
                yield thread.name, name, event.duration_ps / _PICOSECONDS
