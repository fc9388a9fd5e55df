"""The weights that a run scores and saves: averaged if asked for, with their own statistics."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from ipu_train.compat import all_layers, keras_api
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


def final_weights(job: Job, update: int, applied_updates: int) -> Weights:
    batches, norms = job.plan.model.recalibrate_batches, _trained_norms(job)
    if not norms and batches:
        log.warning("recalibrate-batches has no effect: no batch-norm layer is trained.")
    if job.plan.optimizer.weight_ema:
        remaining = job.plan.optimizer.weight_ema**applied_updates
        if remaining > _NOTICEABLE:
            log.warning(
                "After %d updates at weight-ema %g, the average is still %.0f%% the initial "
                "weights. Lower weight-ema, or train for longer.",
                *(applied_updates, job.plan.optimizer.weight_ema, 100 * remaining),
            )
        return averaged_weights(job, applied_updates)
    notice = _stale_statistics_notice(job, applied_updates)
    if notice and batches == 0:
        log.warning("%s Train for longer, lower the momentum, or set recalibrate-batches.", notice)
    elif notice and batches is None:
        log.info("%s Recalibrating them; a lower momentum avoids that.", notice)
    batches = _recalibration_batches(job, update, applied_updates)
    if not batches:
        return job.weights()
    log.info("Recalibrating the statistics over %d micro-batch(es).", batches)
    return recalibrated(job, job.weights(), batches)


def midway_weights(job: Job, update: int, applied_updates: int) -> Weights | None:
    """The weights that a run would save if it ended here, unless they are the latest ones."""
    plan = job.plan
    recalibrates = plan.manifest.recalibrates_checkpoints or plan.scoring.patience
    batches = _recalibration_batches(job, update, applied_updates) if recalibrates else 0

    def settled() -> Weights | None:
        if plan.optimizer.weight_ema:
            return averaged_weights(job, applied_updates)
        return recalibrated(job, job.weights(), batches) if batches else None

    if not plan.runtime.on_ipu:
        return settled()
    # Training is inside the IPU's scope, which takes over data sets. A new thread is outside.
    with ThreadPoolExecutor(1) as host:
        return host.submit(settled).result()


def averaged_weights(job: Job, applied_updates: int) -> Weights:
    """The moving statistics describe the latest weights, so the average's are always measured."""
    weights, state = job.weights(), job.runtime.state()
    for name in weights if applied_updates else ():
        if f"slots/{name}/{AVERAGE}" in state:
            weights[name] = state[f"slots/{name}/{AVERAGE}"].numpy().astype(weights[name].dtype)
    if not _trained_norms(job):
        return weights
    batches = job.plan.model.recalibrate_batches or _automatic_batches(
        job, job.plan.timetable.updates_per_epoch
    )
    return recalibrated(job, weights, batches)


def recalibrated(job: Job, weights: Weights, batches: int) -> Weights:
    size = job.plan.runtime.batch.normalized_together
    model = deferred_classifier(job.plan.architecture, seed=job.plan.stream.seed)
    model_weights.load(model, weights)
    slots = range(job.plan.stream.global_batch_size // size)
    dataset = job.plan.stream.undistorted().micro_batches(size, slots).take(batches)
    # The seed fixes any dropout.
    with job.runtime.for_recalibration(model) as fast, keras_api.building_afresh(
        job.plan.stream.seed
    ):
        try:
            recalibrate(fast, (tf.cast(images, tf.float32) for images, _ in dataset))
        except ValueError as error:
            if "not finite" not in str(error):
                raise
            raise diverged("the weights give activations that are not finite") from None
    return model_weights.read(model_weights.named_variables(model))


def _trained_norms(job: Job) -> list[BatchNormIPU]:
    return [x for x in all_layers(job.runtime.model) if isinstance(x, BatchNormIPU) and x.trainable]


def _stale_statistics_notice(job: Job, applied_updates: int) -> str | None:
    momenta = [norm.momentum for norm in _trained_norms(job)]
    return stale_statistics_notice(max(momenta), applied_updates) if momenta else None


def _recalibration_batches(job: Job, update: int, applied_updates: int) -> int:
    if job.plan.model.recalibrate_batches is not None:
        return job.plan.model.recalibrate_batches if _trained_norms(job) else 0
    is_stale = _stale_statistics_notice(job, applied_updates)
    length = (
        update if job.plan.manifest.recalibrates_checkpoints else job.plan.timetable.total_updates
    )
    return _automatic_batches(job, length) if is_stale else 0


def _automatic_batches(job: Job, updates: int) -> int:
    per_update = job.plan.stream.global_batch_size // job.plan.runtime.batch.normalized_together
    return min(updates * per_update, _MOST_AUTOMATIC_BATCHES)
