"""Training and validating on IPUs, by the Poplar SDK's own `fit` and `predict`."""

from __future__ import annotations

import logging
from typing import Any, Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python import ipu

from ipu_train.compat import keras
from ipu_train.data.pipeline import TrainingStream
from ipu_train.errors import UserError, counted
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import Architecture
from ipu_train.model.layers.noise import NoisePlacer
from ipu_train.runtime.balancing import plan_stages
from ipu_train.runtime.base import BatchSource, Devices, Listener, Runtime
from ipu_train.runtime.cluster import Cluster
from ipu_train.runtime.ipu import config as ipu_config
from ipu_train.runtime.ipu import models
from ipu_train.runtime.ipu.metrics import MetricChannel
from ipu_train.runtime.objective import total
from ipu_train.runtime.settings import RuntimeSettings

log = logging.getLogger(__name__)


class IpuRuntime(Runtime):
    validates_while_training = False
    weight_rounding = "device"
    # A process has one configuration of its IPUs, whichever runtime made it.
    _is_configured_for_training = True

    @classmethod
    def attach(cls, settings: RuntimeSettings) -> Devices:
        distributed = ipu_config.under_poprun()
        cluster = _join_popdist(settings) if distributed else Cluster()
        _validation_layout(settings, distributed)  # A mistake is refused before any waiting.
        cls._configure_for_training(settings)
        if distributed:
            from tensorflow.python.ipu.distributed.popdist_strategy import PopDistStrategy

            strategy = PopDistStrategy()
        else:
            strategy = ipu.ipu_strategy.IPUStrategy()
        return Devices(cls, settings, strategy, cluster)

    @staticmethod
    def _configure_for_training(settings: RuntimeSettings) -> None:
        config = ipu_config.make_config(settings, training=True)
        replicas = settings.batch.num_replicas
        ipus = settings.pipeline.ipus_per_replica
        ipu_config.attach(config, settings, replicas, ipus, announces=True)
        IpuRuntime._is_configured_for_training = True

    def __init__(
        self, settings: RuntimeSettings, devices: Devices, class_sizes: Sequence[int]
    ) -> None:
        super().__init__(settings, devices, class_sizes)
        self.policy = models.POLICIES[settings.precision]
        self.batch = settings.batch.config
        self._validation_replicas, self._pipelined_validation = _validation_layout(
            settings, ipu_config.under_poprun()
        )
        self.returns_results = not ipu_config.uses_synthetic_data()
        if not self.returns_results:
            log.warning("With synthetic data on the IPU, only the speed is measured.")
        # A program for each number of steps, since calibrating and validating take turns.
        self._classifiers: dict[int, tuple[Architecture, keras.Model]] = {}

    def build(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_configured_for_training:
            self._configure_for_training(self.settings)
        super().build(*args, **kwargs)
        models.check_trainable_pipeline(self.stages, self.settings.pipeline.stage_devices)

    def train(
        self, stream: TrainingStream, updates: range, report_period: int, listener: Listener
    ) -> None:
        settings = self.settings
        count = self.settings.batch.gradient_accumulation_count
        replicas = self._local(settings.batch.num_replicas)
        # Batches go to this instance's replicas in rotation. Neighbouring replicas get
        # neighbouring micro-batches, as distributed batch norm is emulated.
        first = self.cluster.index * replicas
        slots = [
            step * settings.batch.num_replicas + first + replica
            for step in range(count)
            for replica in range(replicas)
        ]
        dataset = stream.micro_batches(settings.batch.micro_batch_size, slots, updates.start)
        objective = self.objective
        # Keras casts targets to the logits' type, and float16 cannot hold a price.
        dataset = dataset.map(lambda images, targets: (images, objective.task.encoded(targets)))
        ipu.utils.reset_ipu_seed(
            (self.seed + updates.start) % 2**31, experimental_identical_replicas=True
        )

        def report(execution: int, _: object) -> None:
            unknown = [np.nan] * objective.reported
            means = self._metrics.take_means() if self.returns_results else unknown
            update = updates.start + (execution + 1) * report_period
            self.model.stop_training = not listener(self._progress(update, means))

        def loss(encoded: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
            losses = objective.losses(encoded, logits)
            # Keras adds the model's own losses by itself, after this.
            own = total(self.model.losses) if self.model.losses else 0.0
            return self._metrics.send(losses, objective.means(losses + own, encoded, logits))

        with self.strategy.scope():
            self._set_training_options()
            log.info("Compiling for the IPUs, which can take many minutes.")
            # One counts per replica, the other over this instance's replicas.
            self.model.compile(self.optimizer, loss, steps_per_execution=report_period * count)
            self.model.fit(
                dataset,
                epochs=len(updates) // report_period,
                steps_per_epoch=report_period * count * replicas,
                callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=report)],
                verbose=0,
            )

    def infer(
        self,
        architecture: Architecture,
        weights: model_weights.Weights,
        batches: BatchSource,
        fastest: bool = False,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        settings = self.settings
        replicas = self._local(self._validation_replicas)
        size = settings.batch.validation_size
        stages = settings.pipeline.num_stages if self._pipelined_validation else 1
        dataset = batches(size, replicas * stages)
        model = self._validation_model(architecture, len(dataset) // replicas)
        model_weights.load(model, weights)
        with self.strategy.scope():
            logits = model.predict(dataset.map(lambda images, _: images), steps=len(dataset))
        targets = np.concatenate([targets.numpy() for _, targets in dataset])
        if not self.returns_results:  # The SDK makes up zeros, and for one replica only.
            logits = np.full((len(targets), *logits.shape[1:]), np.nan)
        yield logits, targets

    def _build_model(self, architecture: Architecture, noise: NoisePlacer | None) -> keras.Model:
        return models.build(architecture, self.settings, seed=self.seed, noise=noise)

    def _local(self, replicas: int) -> int:
        return replicas // self.cluster.size

    def _extend_optimizer(self, optimizer_class: type) -> type:
        self._metrics = MetricChannel(self.model, self.objective.reported)
        return self._metrics.receiving(optimizer_class)

    def _set_training_options(self) -> None:
        settings = self.settings
        model = self.model
        model.set_infeed_queue_options(prefetch_depth=settings.poplar.prefetch_depth)
        shared = {
            "gradient_accumulation_steps_per_replica": settings.batch.gradient_accumulation_count,
            # A sum could overflow in float16. Each accumulator has its variable's dtype.
            "gradient_accumulation_reduction_method": "running_mean",
            # True would force it, and fail where there is no remote memory.
            "offload_weight_update_variables": None
            if settings.poplar.optimizer_state_offloading
            else False,
        }
        if len(self.stages) == 1:
            model.set_gradient_accumulation_options(**shared)
            if settings.poplar.accelerator_side_reduction:
                log.info("accelerator-side-reduction is not applied: it needs a pipeline.")
            return
        models.set_pipeline(
            model,
            self.stages,
            settings,
            accumulate_outfeed=settings.poplar.accelerator_side_reduction,
            backward_propagation_stages_poplar_options=ipu_config.stage_options(settings),
            **shared,
        )

    def _validation_model(self, architecture: Architecture, steps_per_replica: int) -> keras.Model:
        settings = self.settings
        if self._is_configured_for_training:
            ipus = settings.pipeline.ipus_per_replica if self._pipelined_validation else 1
            config = ipu_config.make_config(settings, training=False)
            ipu_config.attach(config, settings, self._validation_replicas, ipus)
            IpuRuntime._is_configured_for_training = False
            self._classifiers.clear()
        architecture = architecture.uncalibrated()
        known = self._classifiers.get(steps_per_replica)
        if known is None or known[0] != architecture:
            with self.strategy.scope():
                model = models.build(architecture, settings)
                if self._pipelined_validation:
                    models.set_pipeline(model, plan_stages(model, settings, None), settings)
                model.compile(steps_per_execution=steps_per_replica)
            self._classifiers[steps_per_replica] = architecture, model
        return self._classifiers[steps_per_replica][1]


def _validation_layout(settings: RuntimeSettings, distributed: bool) -> tuple[int, bool]:
    """The replicas that validate, and whether each is a pipeline."""
    asked = settings.poplar.validation_num_replicas
    pipeline = settings.pipeline
    pipelined = pipeline.pipeline_validation_model and pipeline.num_stages > 1
    if distributed:
        if asked not in (None, settings.batch.num_replicas):
            raise UserError("poprun fixes the replicas, so leave validation-num-replicas out.")
        return settings.batch.num_replicas, pipelined or pipeline.ipus_per_replica > 1
    if asked and asked & (asked - 1):
        raise UserError(f"validation-num-replicas is {asked}, but IPUs come in powers of two.")
    spread = 1 if pipelined or settings.device == "ipu-model" else pipeline.ipus_per_replica
    return asked or settings.batch.num_replicas * spread, pipelined


def _join_popdist(settings: RuntimeSettings) -> Cluster:
    import popdist
    from tensorflow.python.ipu import distributed

    if settings.device == "ipu-model":
        raise UserError("The IPU Model cannot run under poprun.")
    popdist.init()
    launched = popdist.getNumTotalReplicas(), popdist.getNumIpusPerReplica()
    if launched != (settings.batch.num_replicas, settings.pipeline.ipus_per_replica):
        raise UserError(
            f"poprun started {counted(launched[0], 'replica')} of {counted(launched[1], 'IPU')}, "
            f"but the recipe needs poprun --num-replicas {settings.batch.num_replicas} "
            f"--ipus-per-replica {settings.pipeline.ipus_per_replica}."
        )

    def add(values: np.ndarray) -> np.ndarray:
        with tf.device("CPU:0"):
            return distributed.allreduce(tf.constant(values), tf.distribute.ReduceOp.SUM).numpy()

    return Cluster(popdist.getInstanceIndex(), popdist.getNumInstances(), add)
