"""Making a forward pass's randomness a function of the seed and the micro-batch's number.

Dropout and its kin advance a generator, so their masks would depend on the order in which lanes
happen to run, and could not be resumed. Here each draw of a pass gets a stateless seed instead.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Iterator, Sequence

import tensorflow as tf

from ipu_train.compat import keras, keras_api, replacing_outputs

_SEEDS = 2**31 - 1
_SAMPLERS = {
    "RandomUniform": tf.random.stateless_uniform,
    "RandomStandardNormal": tf.random.stateless_normal,
    "TruncatedNormal": tf.random.stateless_truncated_normal,
}
#: TensorFlow's random ops that keep drawing from its own generator.
UNKEYED_OPS = ("Multinomial", "RandomGamma", "RandomPoissonV2", "RandomShuffle")

_state = threading.local()


def current_key() -> tf.Tensor | None:
    """The number of the micro-batch whose forward pass is being traced."""
    return getattr(_state, "key", None)


class KeyedDraws:
    """The draws of one forward pass. `key` is an int64 that no other micro-batch of the run has."""

    def __init__(self, seed: int, key: tf.Tensor) -> None:
        self.count = 0
        self._seed = seed
        self._key = key

    @contextlib.contextmanager
    def in_force(self, model: keras.Model) -> Iterator[None]:
        _state.key = self._key
        seeds = keras_api.drawing_seeds_from(model, self._next_seed)
        try:
            with seeds, replacing_outputs(self._stateless_outputs):
                yield
        finally:
            _state.key = None

    def _next_seed(self) -> tf.Tensor:
        self.count += 1
        # Keras 3 keeps 31 bits of each half.
        stream = (self._seed * 1_000_003 + self.count) % _SEEDS
        return tf.stack([tf.constant(stream, tf.int64), self._key])

    def _stateless_outputs(self, kind: str, outputs: Sequence[tf.Tensor]) -> list[tf.Tensor] | None:
        if kind not in (*_SAMPLERS, "RandomUniformInt", "RngReadAndSkip"):
            return None
        (drawn,), seed = outputs, self._next_seed()
        if kind == "RngReadAndSkip":  # The state of a tf.random.Generator.
            return [tf.random.stateless_uniform(drawn.shape, seed, 0, 2**62, drawn.dtype)]
        shape, *bounds = drawn.op.inputs
        sampler = _SAMPLERS.get(kind, tf.random.stateless_uniform)
        return [sampler(shape, seed, *bounds, dtype=drawn.dtype)]
