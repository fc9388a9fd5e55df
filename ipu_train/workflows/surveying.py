"""What a finished model is measured on beside its score: its features, and unlabelled images."""

from __future__ import annotations

import math
from typing import Iterable, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.data.discovery.names import VALIDATION
from ipu_train.data.examples import Examples
from ipu_train.data.pipeline import plain_batches
from ipu_train.features.classifier import Classifier
from ipu_train.features.extraction import Extractor
from ipu_train.model.architecture import logits_of
from ipu_train.results import familiarity
from ipu_train.results.familiarity import Familiarity
from ipu_train.results.prediction import Answers
from ipu_train.results.run_predictor import RunPredictor
from ipu_train.results.trained_model import TrainedModel
from ipu_train.rewrites.backbone import features_in, part_widths
from ipu_train.training.plan import Plan

# Each of the two passes costs little beside the run: they take no more images than it did.
_FEWEST_IMAGES = 200
_TRAINED_IMAGES_PER_IMAGE = 20
_MOST_UNLABELLED = 2_000
_PIXELS_AT_ONCE = 2**17


def cached_familiarity(
    plan: Plan, model: Classifier, extractor: Extractor, is_trained: bool
) -> Familiarity | None:
    """Fits it to the features that the head was fitted to. Every worker must call this.

    A network that `is_trained` needs validation images here, or else `measured_familiarity`.
    """
    held_out = _held_out(plan, familiarity.MOST_IMAGES)
    if is_trained and held_out is None:
        return None
    examples = _sample(plan.stream.examples, familiarity.MOST_IMAGES)
    features = extractor.features(model, examples, is_quiet=True)
    found = _fitted(features.values, model.head.widths, examples)
    if found is None or held_out is None:
        return found
    exact = Extractor(extractor.runtime, exact=True)  # Validation has cached these.
    return found.admitting(exact.features(model, held_out, is_quiet=True).values)


def measured_familiarity(plan: Plan, model: keras.Model, head: str | None) -> Familiarity | None:
    """Runs the trained model on some training images, unless its features cannot be had."""
    features = features_in(model, head)
    if features is None or plan.examples.images.is_synthetic:
        return None
    trained_on = plan.timetable.total_updates * plan.stream.global_batch_size
    count = np.clip(
        trained_on // _TRAINED_IMAGES_PER_IMAGE, _FEWEST_IMAGES, familiarity.MOST_IMAGES
    )
    examples = _sample(plan.stream.examples, int(count))
    backbone = keras.Model(model.input, features)
    batches = _batches(plan, examples)
    values = _features(backbone, (images for images, _ in batches), len(examples))
    found = _fitted(values, part_widths(model, features), examples)
    if found is None:
        return None
    held_out = _held_out(plan, int(count))
    if held_out is not None:
        unseen = (images for images, _ in _batches(plan, held_out))
        return found.admitting(_features(backbone, unseen, len(held_out)))
    if plan.model.freeze_backbone:
        return found
    stand_ins = (familiarity.spliced(images.numpy()) for images, _ in batches)
    return found.admitting(_features(backbone, stand_ins, len(examples)))


def _held_out(plan: Plan, most: int) -> Examples | None:
    """Samples the validation images, if the run scores any. Test images choose nothing."""
    examples = _sample(plan.examples.of_split(VALIDATION), most)
    return examples if plan.scoring.validation and len(examples) > 1 else None


def _batches(plan: Plan, examples: Examples) -> tf.data.Dataset:
    count = len(examples)
    size = min(max(_PIXELS_AT_ONCE // math.prod(plan.architecture.input_shape[:2]), 2), count)
    return plain_batches(examples, plan.architecture.preprocessing, np.arange(count), size)


def _features(backbone: keras.Model, batches: Iterable[tf.Tensor], count: int) -> np.ndarray:
    rows = [tf.reshape(logits_of(backbone, images), (len(images), -1)) for images in batches]
    return np.concatenate(rows)[:count]


def unlabelled_answers(plan: Plan, trained: TrainedModel) -> Answers | None:
    """Classifies an even sample of the folder's images that have no label, if it has any."""
    paths = sorted(plan.examples.provenance.unlabelled)
    if not paths:
        return None
    count = min(max(len(plan.stream.examples), _FEWEST_IMAGES), _MOST_UNLABELLED)
    predictor = RunPredictor(trained, plan.runtime.cpu_kernels, fastest=True)
    return predictor.predict(paths[:: -(-len(paths) // count)], skip_unreadable=True)


def _sample(examples: Examples, most: int) -> Examples:
    """Chooses by content, so that the order and the labels of the images do not matter."""
    return examples.subset(np.argsort(examples.digests, kind="stable")[:most])


def _fitted(features: np.ndarray, widths: Sequence[int], examples: Examples) -> Familiarity | None:
    if len(features) < 2 or not np.isfinite(features).all():
        return None
    return Familiarity.fit(features, widths, examples.groups)
