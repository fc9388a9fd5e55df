"""Starting a new head from a logistic regression on the frozen features (Kumar et al., 2022).

A random head's gradients would first undo some of what the rest of the network knows.
"""

from __future__ import annotations

import logging

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.data.inventory.holdout import contents_of
from ipu_train.data.pipeline import plain_batches
from ipu_train.data.splits import Split
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import Weights, head_names, head_of
from ipu_train.results.evaluation import softmax
from ipu_train.rewrites.classifier import stock_classifier
from ipu_train.rewrites.graph import model_of

log = logging.getLogger(__name__)

_MOST_IMAGES = 1_000
_FEWEST_PER_CLASS = 5
_MOST_PRODUCTS = 10**10
_BATCH = 16
_STEPS = 200
# The L2 penalty on the summed loss, for features of unit spread.
_PENALTY = 100.0


def fitted_head(
    architecture: Architecture, weights: Weights, split: Split, balanced: bool
) -> Weights:
    """The head's new weights. None are given for a head that is not linear in its inputs."""
    model, classes = stock_classifier(architecture, weights), len(architecture.classes)
    names, head = head_names(model, architecture.spec.head), head_of(model, architecture.spec.head)
    nodes = keras_api.graph_nodes(model)
    calls = [place for place, node in enumerate(nodes) if node.operation is head]
    indices = _sample(split, classes)
    kernel, *bias = (weights[name] for name in names)
    if len(calls) != 1 or len(bias) > 1 or len(indices) * kernel.size > _MOST_PRODUCTS:
        return _not_fitted()
    backbone = model_of(nodes[: calls[0]], model.inputs, nodes[calls[0]].inputs[:1], "backbone")
    log.info("Fitting the head to the features of %d images.", len(indices))
    batches = plain_batches(split, architecture.preprocessing, indices, min(_BATCH, len(indices)))
    images = tf.cast(next(iter(batches))[0], tf.float32)
    if not _is_linear(model, backbone, images, kernel.reshape(-1, classes), sum(bias)):
        return _not_fitted()
    extract = tf.function(
        lambda x: backbone(tf.cast(x, tf.float32), training=False), autograph=False
    )
    features, labels = (
        np.concatenate(x)[: len(indices)] for x in zip(*((extract(x), y) for x, y in batches))
    )
    # The sample is capped by class, so the classes get their true shares back unless balanced.
    counts = np.bincount(labels, minlength=classes)
    shares = np.ones(classes) if balanced else _class_sizes(split, counts)
    fitted = logistic_regression(
        features.reshape(len(labels), -1),
        labels,
        shares[labels] / counts[labels],
        classes,
        bool(bias),
    )
    return {name: x.reshape(weights[name].shape) for name, x in zip(names, fitted)}


def logistic_regression(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, classes: int, has_bias: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel and bias that minimize the weighted cross-entropy, by Nesterov's method."""
    weights = weights / weights.sum()
    mean = weights @ features * has_bias
    spread = np.sqrt(weights @ np.mean((features - mean) ** 2, axis=1)) or 1.0
    inputs = np.c_[(features - mean) / spread, np.full(len(labels), float(has_bias))]
    penalty = np.r_[np.full(features.shape[1], _PENALTY / len(labels)), 0][:, None]
    # The cross-entropy's curvature in the logits is at most a half.
    step = 1 / (np.linalg.norm(inputs * np.sqrt(weights)[:, None], 2) ** 2 / 2 + penalty.max())
    solution = ahead = np.zeros((inputs.shape[1], classes))
    for count in range(_STEPS):
        errors = softmax(inputs @ ahead)
        errors[np.arange(len(labels)), labels] -= 1
        moved = ahead - step * (inputs.T @ (errors * weights[:, None]) + penalty * ahead)
        solution, ahead = moved, moved + count / (count + 3) * (moved - solution)
    kernel = solution[:-1] / spread
    return kernel.astype(np.float32), (solution[-1] - mean @ kernel).astype(np.float32)


def _sample(split: Split, classes: int) -> np.ndarray:
    """The same number from each class, as far as it has them, chosen by content."""
    contents, most = contents_of(split), max(_MOST_IMAGES, _FEWEST_PER_CLASS * classes)
    if not len(contents.labels) or contents.labels.min() < 0:
        return np.linspace(0, split.size - 1, min(split.size, most)).astype(int)
    order = np.lexsort((contents.digests, contents.labels))
    labels = contents.labels[order]
    place_in_class = np.arange(len(order)) - np.searchsorted(labels, labels)
    return order[np.argsort(place_in_class, kind="stable")[:most]]


def _class_sizes(split: Split, sampled: np.ndarray) -> np.ndarray:
    labels = contents_of(split).labels
    is_known = len(labels) and labels.min() >= 0
    return np.bincount(labels, minlength=len(sampled)) if is_known else sampled


def _is_linear(
    model: keras.Model, backbone: keras.Model, images: tf.Tensor, kernel: np.ndarray, bias: object
) -> bool:
    features = np.reshape(backbone(images, training=False), (len(images), -1))
    return features.shape[1] == len(kernel) and np.allclose(
        features @ kernel + bias, model(images, training=False), 1e-3, 1e-3
    )


def _not_fitted() -> Weights:
    log.info("fit-head is not applied: it needs a plain linear head of moderate size.")
    return {}
