"""The weights that a run scores and saves: averaged if asked for, with their own statistics."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from ipu_train.compat import all_layers, keras_api
from ipu_train.data.pipeline import TrainingStream
from ipu_train.errors import counted
from ipu_train.model import weights as model_weights
from ipu_train.model.weights import Weights
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.pooling import stale_statistics_notice
from ipu_train.optimizers.rules.base import AVERAGE
from ipu_train.rewrites.classifier import deferred_classifier
from ipu_train.training.build import Job
from ipu_train.training.divergence import diverged
from ipu_train.training.recalibration import recalibrate

log = logging.getLogger(__name__)

_MOST_AUTOMATIC_BATCHES = 100
_NOTICEABLE = 0.01


def final_weights(
    job: Job, stream: TrainingStream, update: int, applied: int, midway: Weights | None
) -> Weights:
    """Gives the weights to save after `update` updates, of which `applied` were not skipped.

    `midway` is what `midway_weights` gave for this update, and saves doing that work again.
    """
    asked = job.plan.model.recalibrate_batches
    decay = job.plan.optimizer.weight_ema
    notice = _stale_notice(job, applied)
    batches = _recalibration_batches(job, update, applied)
    if asked and not batches:
        log.warning("recalibrate-batches has no effect: no batch-norm layer is trained.")
    if decay and decay**applied > _NOTICEABLE:
        log.warning(
            "After %d updates at weight-ema %g, the average is still %.0f%% the initial weights. "
            "Lower weight-ema, or train for longer.",
            applied,
            decay,
            100 * decay**applied,
        )
    if batches:
        amount = counted(batches, "batch", "batches")
        log.info("Batch norm's statistics are recalibrated for the final weights, on %s.", amount)
    elif notice:
        log.warning("%s Train for longer, lower the momentum, or set recalibrate-batches.", notice)
    return midway or _for_inference(job, stream, applied, batches)


def midway_weights(job: Job, stream: TrainingStream, update: int, applied: int) -> Weights | None:
    """Gives the weights that a run would save if it ended here, or None for the latest ones."""
    plan = job.plan
    batches = _recalibration_batches(job, update, applied)
    recalibrates = batches and (plan.manifest.recalibrates_checkpoints or plan.scoring.patience)
    if not (recalibrates or plan.optimizer.weight_ema):
        return None
    if not plan.runtime.on_ipu:
        return _for_inference(job, stream, applied, batches)
    # Training is inside the IPU's scope, which takes over data sets. A new thread is outside.
    with ThreadPoolExecutor(1) as host:
        return host.submit(_for_inference, job, stream, applied, batches).result()


def has_stale_statistics(job: Job, applied: int) -> bool:
    """Whether the moving statistics are still too near their initial values to predict with."""
    return _stale_notice(job, applied) is not None


def _for_inference(job: Job, stream: TrainingStream, applied: int, batches: int) -> Weights:
    """Returns the weights, averaged if the run averages, with statistics from these `batches`."""
    weights = job.weights()
    state = job.runtime.state()
    for name in weights:
        if applied and f"slots/{name}/{AVERAGE}" in state:
            weights[name] = state[f"slots/{name}/{AVERAGE}"].numpy().astype(weights[name].dtype)
    if not batches:
        return weights
    size = job.plan.runtime.batch.normalized_together
    model = deferred_classifier(job.plan.architecture, seed=stream.seed)
    model_weights.load(model, weights)
    dataset = stream.undistorted().micro_batches(size, range(stream.global_batch_size // size))
    # The seed fixes any dropout.
    with job.runtime.for_recalibration(model) as fast, keras_api.building_afresh(stream.seed):
        try:
            recalibrate(fast, (tf.cast(images, tf.float32) for images, _ in dataset.take(batches)))
        except ValueError as error:
            if "not finite" not in str(error):
                raise
            raise diverged("the weights give activations that are not finite") from None
    return model_weights.read(model_weights.named_variables(model))


def _recalibration_batches(job: Job, update: int, applied: int) -> int:
    """Counts the micro-batches over which to measure the statistics again, or returns 0.

    The moving statistics describe the latest weights, so an average's are always measured.
    """
    plan = job.plan
    asked = job.plan.model.recalibrate_batches
    if not _momenta(job):
        return 0
    if asked or (asked == 0 and not plan.optimizer.weight_ema):
        return asked
    if plan.optimizer.weight_ema:
        updates = plan.timetable.updates_per_epoch
    elif _stale_notice(job, applied):
        updates = update if plan.manifest.recalibrates_checkpoints else plan.timetable.total_updates
    else:
        return 0
    per_update = plan.stream.global_batch_size // plan.runtime.batch.normalized_together
    return min(updates * per_update, _MOST_AUTOMATIC_BATCHES)


def _momenta(job: Job) -> list[float]:
    layers = all_layers(job.runtime.model)
    return [x.momentum for x in layers if isinstance(x, BatchNormIPU) and x.trainable]


def _stale_notice(job: Job, applied: int) -> str | None:
    momenta = _momenta(job)
    return stale_statistics_notice(max(momenta), applied) if momenta else None
