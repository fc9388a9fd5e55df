"""Taking features on the run's device, for those images that the cache lacks."""

from __future__ import annotations

import itertools
import logging
import math
from dataclasses import replace
from typing import Iterator, NamedTuple

import numpy as np
import PIL
import tensorflow as tf
from tqdm import tqdm

from ipu_train.cpu import cpu_flags
from ipu_train.data.examples import UNREAD_LABEL, Examples
from ipu_train.data.pipeline import plain_batches
from ipu_train.digests import digest
from ipu_train.errors import counted
from ipu_train.features.cache import FeatureCache
from ipu_train.features.classifier import Classifier
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import Weights
from ipu_train.rewrites.blending import backbones_of
from ipu_train.runtime.base import Runtime
from ipu_train.version import __version__

log = logging.getLogger(__name__)

# A kill loses the work on at most this many images.
_IMAGES_PER_FILE = 128


class Features(NamedTuple):
    """A row for each image, and its target, which for a record is known only once it is read."""

    values: np.ndarray
    targets: np.ndarray


class Extractor:
    """Runs backbones through a runtime. Every worker must call it, and each gets all the rows.

    A run in bfloat16 takes its features in the CPU's fastest arithmetic, unless they are `exact`.
    """

    def __init__(self, runtime: Runtime, exact: bool = False) -> None:
        self.runtime = runtime
        self._fastest = not exact and runtime.settings.precision == "bf16.32"
        self.cluster = runtime.cluster

    def features(
        self, classifier: Classifier, examples: Examples, is_quiet: bool = False
    ) -> Features:
        """Gives what the head takes for each image. If it `is_quiet`, it logs only real work."""
        architecture = classifier.architecture
        backbones = [(architecture, classifier.weights)]
        if architecture.members:
            backbones = list(backbones_of(architecture, classifier.weights))
        parts = [self._rows(*backbone, examples, is_quiet) for backbone in backbones]
        values = np.concatenate([rows[:, 1:] for rows in parts], axis=1)
        targets = examples.targets
        if targets.ndim == 1:
            targets = np.where(targets == UNREAD_LABEL, parts[0][:, 0].astype(np.int32), targets)
        return Features(values, targets)

    def logits(self, classifier: Classifier, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """The classifier's logits for each image, and the targets."""
        values, targets = self.features(classifier, examples)
        return classifier.head.logits(values), targets

    def _rows(
        self, architecture: Architecture, weights: Weights, examples: Examples, is_quiet: bool
    ) -> np.ndarray:
        """Gives each image's label as it was read, and then its features."""
        cache = self._cache(architecture, weights, examples) if self.cluster.is_chief else None
        known = cache.read(examples.digests) if cache else {}
        lacking = [x for x, own in enumerate(examples.digests.tolist()) if own not in known]
        missing = np.array(self.cluster.share(lacking), int)
        if len(missing):
            images = counted(len(missing), "image")
            reused = len(examples) - len(missing)
            others = f" Those of {reused:,} more are cached." if reused else ""
            log.info("%s: extracting features from %s.%s", architecture.name, images, others)
            taken = self._taken(architecture, weights, examples.subset(missing), cache)
            known.update(zip(examples.digests[missing].tolist(), taken))
        elif not is_quiet:
            log.info("%s: reusing the features of %d images.", architecture.name, len(examples))
        if not self.cluster.is_chief:
            return np.frombuffer(self.cluster.broadcast(b""), np.float32).reshape(len(examples), -1)
        rows = np.stack([known[own] for own in examples.digests.tolist()])
        if self.cluster.size > 1:
            self.cluster.broadcast(rows.tobytes())
        return rows

    def _taken(
        self,
        architecture: Architecture,
        weights: Weights,
        examples: Examples,
        cache: FeatureCache | None,
    ) -> np.ndarray:
        """Runs the backbone on all these images, with an equal share for each worker."""
        cluster = self.cluster
        share = -(-len(examples) // cluster.size)
        start = cluster.index * share
        indices = np.arange(start, start + share) % len(examples)
        stream = itertools.islice(self._stream(architecture, weights, examples, indices), share)
        is_quiet = None if log.isEnabledFor(logging.INFO) else True
        rows = iter(tqdm(stream, total=share, unit="image", leave=False, disable=is_quiet))
        pieces = []
        for first in range(0, share, _IMAGES_PER_FILE):
            pieces.append(np.stack(list(itertools.islice(rows, _IMAGES_PER_FILE))))
            if cache:
                cache.write(examples.digests[indices[first : first + _IMAGES_PER_FILE]], pieces[-1])
        table = np.zeros((share * cluster.size, pieces[0].shape[1]), np.float32)
        table[start : start + share] = np.concatenate(pieces)
        table = cluster.add(table.ravel()).reshape(table.shape)[: len(examples)]
        if cache:
            cache.write(examples.digests[share:], table[share:])
            cache.trim()
        return table

    def _stream(
        self, architecture: Architecture, weights: Weights, examples: Examples, indices: np.ndarray
    ) -> Iterator[np.ndarray]:
        # Batches have one size however many images are missing, so the cache changes no result.
        def batches(size: int, multiple: int) -> tf.data.Dataset:
            return plain_batches(examples, architecture.preprocessing, indices, size, multiple)

        headless = replace(architecture, gives_features=True)
        for features, targets in self.runtime.infer(headless, weights, batches, self._fastest):
            labels = targets if targets.ndim == 1 else np.zeros(len(targets))
            flat = features.reshape(-1, math.prod(features.shape[1:]))
            yield from np.c_[labels, flat].astype(np.float32)

    def _cache(
        self, architecture: Architecture, weights: Weights, examples: Examples
    ) -> FeatureCache | None:
        """Opens the cache for all that decides the features, unless that cannot be known."""
        if architecture.spec.is_users_code or examples.images.is_synthetic:
            return None
        settings = self.runtime.settings
        how = (
            (architecture.name, architecture.parameters, architecture.conventions),
            (architecture.norm_layer["name"], architecture.preprocessing, examples.images.resizes),
            (settings.device, settings.on_ipu and settings.precision, settings.cpu_kernels),
            self._fastest and sorted(cpu_flags()),
            (__version__, tf.__version__, PIL.__version__),
        )
        head = f"{architecture.spec.head}/"
        backbone = (np.ascontiguousarray(weights[x]) for x in sorted(weights) if head not in x)
        return FeatureCache(digest([repr(how).encode(), *backbone]))
