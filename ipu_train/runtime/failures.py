"""Giving TensorFlow's errors at run time a message that a user can act on."""

from __future__ import annotations

import contextlib
import re
from typing import Iterator

import tensorflow as tf

from ipu_train.data.images.store import CHANGED_SINCE_CHECK
from ipu_train.errors import RunError, UserError
from ipu_train.optimizers.loss_scale import NEVER_FINITE
from ipu_train.runtime.cluster import Cluster

BUSY = "find an available device"
BUSY_ADVICE = (
    "The IPUs are in use, and gc-monitor shows by whom. Try again later, or lower num-replicas; "
    "the global batch can stay."
)
# Poplar's errors all arrive as `InternalError`, so only their words tell them apart.
_ADVICE = {
    BUSY: BUSY_ADVICE,
    r"(?i)\[Poplar\].*(memory_allocation_error|out of memory)": (
        "The program does not fit in the IPUs' memory. Lower micro-batch-size (or, after training, "
        "validation-micro-batch-size) or available-memory-proportion, or use --precision 16.16, or "
        "more --pipeline-stages with --recomputation."
    ),
    r"(?i)\[Poplar\].*floating.point": (
        "fp-exceptions: a value overflowed or was invalid. Lower the loss scale or learning rate."
    ),
    r"\[Poplar\].*runtime_error": (
        "An IPU failed as it ran. Take the recovery action if one is named, check gc-monitor, and "
        "give the same command again to resume."
    ),
    r"\[Poplar\]": "Poplar failed. Please report this with the output of ipu-train doctor.",
    "(?i)deterministic .*implementation|determinism is not": (
        "TensorFlow cannot run this model deterministically here. Leave --deterministic out."
    ),
    "XLA_[A-Z]+_JIT|tf2xla|libdevice": "XLA cannot compile this model. Use --xla off.",
}
_BAD_DATA = (tf.errors.InvalidArgumentError, tf.errors.DataLossError)
_LONGEST_GIST = 2000


def gist(error: tf.errors.OpError, pattern: str = "") -> str:
    """The message from the line that matches, without the Python stack that TensorFlow adds."""
    message = re.sub(r"(?m)^\s*File .*\n", "", error.message)
    found = re.search(pattern, message)
    start = message.rfind("\n", 0, found.start() if found else 0) + 1
    return message[start:].partition("[[{{")[0].strip()[:_LONGEST_GIST]


@contextlib.contextmanager
def explained_failures(cluster: Cluster) -> Iterator[None]:
    try:
        yield
        # A worker that left early would look dead to the chief, which is still writing.
        with contextlib.suppress(tf.errors.OpError):
            cluster.any(False)
    except tf.errors.OpError as error:
        if NEVER_FINITE in error.message:
            raise RunError(NEVER_FINITE) from None
        changed = re.search(f"UnreadableError: (.* {CHANGED_SINCE_CHECK})", error.message)
        if changed:
            raise RunError(f"{changed[1]}. Restore it, and run the same command again.") from None
        if isinstance(error, tf.errors.ResourceExhaustedError):
            raise RunError(
                "Out of memory. Lower micro-batch-size, or use pipeline-splits with recomputation."
            ) from None
        for pattern, advice in _ADVICE.items():
            if re.search(pattern, error.message):
                raise RunError(f"{gist(error, pattern)}\n{advice}") from None
        if isinstance(error, _BAD_DATA) and "IteratorGetNext" in error.message:
            reason = error.message.rpartition("[[{{node")[0].strip().splitlines() or [error.message]
            raise UserError(f"The data holds a record that cannot be read: {reason[-1]}") from None
        if cluster.size > 1:
            raise RunError(
                f"Lost contact with another worker ({type(error).__name__}), or this one has "
                f"failed: {gist(error)}\nStart all workers again to resume the run."
            ) from None
        raise
