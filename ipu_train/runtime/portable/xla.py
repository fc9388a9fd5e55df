"""Choosing what XLA compiles on a GPU."""

from __future__ import annotations

import logging
from typing import Callable, Sequence, TypeVar

import tensorflow as tf

from ipu_train.runtime.settings import RuntimeSettings

log = logging.getLogger(__name__)

T = TypeVar("T")

#: How XLA refuses an op, or fails to compile one.
FAILURES = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.InternalError)


def choice_for(settings: RuntimeSettings) -> str:
    """The option `xla`, turned off where XLA would do harm."""
    # It is a cliff on a CPU, would merge recomputed activations with the first ones, and has no
    # deterministic gradient for max pooling.
    harms = settings.device != "gpu" or settings.pipeline.recomputation or settings.deterministic
    return "off" if harms else settings.xla


def compiled(function: Callable[..., T], choice: str, inputs: Sequence[object]) -> Callable[..., T]:
    """Returns a `tf.function`, for XLA unless `choice` is `off`, or `auto` and it draws numbers."""
    if choice != "off":
        by_xla = tf.function(function, autograph=False, jit_compile=True)
        if choice == "on" or not _draws(by_xla.get_concrete_function(*inputs).graph):
            return by_xla
        log.info("Random draws stay outside XLA, whose numbers differ. --xla on may be faster.")
    return tf.function(function, autograph=False)


def _draws(graph: tf.Graph) -> bool:
    definition = graph.as_graph_def()
    nested = (node for function in definition.library.function for node in function.node_def)
    return any("Random" in x.op or "TruncatedNormal" in x.op for x in (*definition.node, *nested))
