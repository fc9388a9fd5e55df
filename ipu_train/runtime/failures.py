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
        if isinstance(error, tf.errors.InvalidArgumentError) and "IteratorGetNext" in error.message:
            reason = error.message.rpartition("[[{{node")[0].strip().splitlines() or [error.message]
            raise UserError(f"The data holds a record that cannot be read: {reason[-1]}") from None
        if cluster.size > 1:
            raise RunError(
                f"Lost contact with another worker ({type(error).__name__}). Start all workers "
                "again to resume from the last checkpoint."
            ) from None
        raise
