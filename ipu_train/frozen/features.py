"""Taking the features of images once, however often the run is killed."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Iterator

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from ipu_train.cpu import usable_cores
from ipu_train.data.examples import Examples
from ipu_train.data.pipeline import plain_batches
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.digests import digest
from ipu_train.files import reporting_write_errors
from ipu_train.kernels.binding import open_kernels
from ipu_train.model.weights import named_variables
from ipu_train.rewrites.backbone import Backbone
from ipu_train.runtime.portable.inference import Inference

log = logging.getLogger(__name__)

_BATCH = 4


class Extractor:
    """Runs a backbone on the host, with a batch on each core."""

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, cpu_kernels: str) -> None:
        on_gpu = bool(tf.config.get_visible_devices("GPU"))
        self._backbone, self._preprocessing = backbone, preprocessing
        self._inference = Inference(
            backbone.model, None if on_gpu else open_kernels(cpu_kernels, 1)
        )

    def __call__(
        self, examples: Examples, indices: np.ndarray, cache: Path | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The features and the targets of these images. The file `cache` gets each batch."""
        shape = examples.targets.shape[1:]
        width = math.prod(shape)
        rows = np.empty((len(indices), width + sum(self._backbone.widths)), np.float32)
        done = self._resume(cache, self._signature(examples, indices), rows) if cache else 0
        if done:
            log.info("The features of %d images are in the cache.", done)
        if done < len(rows):
            log.info("Taking the features of %d images.", len(rows) - done)
        is_quiet = None if log.isEnabledFor(logging.INFO) else True
        with tqdm(
            total=len(rows), initial=done, unit="image", leave=False, disable=is_quiet
        ) as bar:
            for batch in self._batches(examples, indices[done:]) if done < len(rows) else ():
                batch = batch[: len(rows) - done]
                rows[done : done + len(batch)], done = batch, done + len(batch)
                bar.update(len(batch))
                if cache:
                    with reporting_write_errors(cache), cache.open("ab") as file:
                        file.write(batch.tobytes())
        return rows[:, width:], rows[:, :width].reshape(-1, *shape).astype(examples.targets.dtype)

    def _batches(self, examples: Examples, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yields batches of rows, each an image's target and then its features."""
        batches = plain_batches(examples, self._preprocessing, indices, _BATCH)
        for features, targets in self._inference.over(batches, usable_cores()):
            yield np.c_[np.float32(targets), features.reshape(_BATCH, -1)]

    def _signature(self, examples: Examples, indices: np.ndarray) -> bytes:
        """Returns a digest of the weights, the images, their targets and the preprocessing."""
        weights = (x.numpy().tobytes() for x in named_variables(self._backbone.model).values())
        images = examples.digests[indices], examples.targets[indices]
        how = repr(self._preprocessing).encode()
        return digest([how, *(x.tobytes() for x in images), *weights]).to_bytes(8, "big")

    @staticmethod
    def _resume(cache: Path, signature: bytes, rows: np.ndarray) -> int:
        """Reads the rows of whole batches, counts them, and cuts off what a kill left beyond."""
        with reporting_write_errors(cache), cache.open("a+b") as file:
            file.seek(0)
            is_ours = file.read(len(signature)) == signature
            count = file.readinto(rows.data) // rows[0].nbytes if is_ours else 0
            if count < len(rows):
                count -= count % _BATCH
            file.truncate(len(signature) + count * rows[0].nbytes if is_ours else 0)
            if not is_ours:
                file.write(signature)
        return count
