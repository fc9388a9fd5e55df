"""Training on CPUs and GPUs: one compiled function for a whole weight update."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
from typing import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.config.option import options_of, values_of
from ipu_train.cpu import usable_cores
from ipu_train.data.pipeline import TrainingStream
from ipu_train.errors import counted
from ipu_train.kernels.binding import NativeKernels, open_kernels
from ipu_train.kernels.elementwise_ops import fused
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import Architecture
from ipu_train.model.layers.noise import NoisePlacer
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.optimizers.rule_optimizer import Fusion
from ipu_train.rewrites.accelerated import accelerated, uses_kernels
from ipu_train.rewrites.classifier import deferred_classifier, stock_classifier
from ipu_train.rewrites.float16 import Float16Rounding
from ipu_train.rewrites.prepared import prepared_filters
from ipu_train.runtime.base import BatchSource, Devices, Listener, Runtime
from ipu_train.runtime.cluster import Cluster, cluster_of, configured_workers
from ipu_train.runtime.failures import gist
from ipu_train.runtime.portable import grappler, xla
from ipu_train.runtime.portable.forward import Forward
from ipu_train.runtime.portable.inference import Inference
from ipu_train.runtime.portable.lanes import (
    AddingStep,
    Packing,
    Step,
    adding,
    adding_natively,
    run_lane,
)
from ipu_train.runtime.portable.layout import Layout, plan_layout
from ipu_train.runtime.settings import RuntimeSettings

log = logging.getLogger(__name__)

_UPDATES_PER_GPU_REPORT = 16


class PortableRuntime(Runtime):
    @classmethod
    def attach(cls, settings: RuntimeSettings) -> Devices:
        kind = settings.device.upper()
        workers = configured_workers()
        on_gpu = kind == "GPU"
        layout, cores = _layout_and_cores(settings)
        local_replicas = layout.batch.num_replicas // workers
        # Both are fixed once TensorFlow has run an op, as it has when we are used as a library.
        with contextlib.suppress(RuntimeError):
            if not on_gpu:
                tf.config.set_visible_devices([], "GPU")
                busy = layout.lanes * local_replicas >= cores
                tf.config.threading.set_intra_op_parallelism_threads(1 if busy else cores)
                tf.config.threading.set_inter_op_parallelism_threads(max(cores, 2))
        # TensorFlow 2.6 has only the variable that `start_tensorflow` sets, and reads it once.
        if on_gpu and settings.deterministic:
            getattr(tf.config.experimental, "enable_op_determinism", lambda: None)()
        strategy = tf.distribute.get_strategy()
        cluster = Cluster()
        if workers > 1:
            log.info("Waiting for all %d workers of TF_CONFIG, on every interface.", workers)
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
            cluster = cluster_of(strategy)
        elif local_replicas > 1:
            strategy = _mirrored(kind, local_replicas)
        return Devices(cls, settings, strategy, cluster)

    def __init__(
        self, settings: RuntimeSettings, devices: Devices, class_sizes: Sequence[int]
    ) -> None:
        super().__init__(settings, devices, class_sizes)
        self._on_gpu = settings.device == "gpu"
        self.layout, self._cores = _layout_and_cores(settings)
        self.batch = self.layout.batch
        self.policy = "mixed_bfloat16" if settings.precision == "bf16.32" else "float32"
        is_stochastic = settings.numerics.stochastic_rounding != "OFF"
        self.weight_rounding = "stochastic" if is_stochastic else "nearest"
        lanes = self.layout.lanes * self.batch.num_replicas // self.cluster.size
        self._threads_per_lane = max(self._cores // lanes, 1)
        self._classifier: tuple[tuple[Architecture, bool], Inference] | None = None

    def train(
        self, stream: TrainingStream, updates: range, report_period: int, listener: Listener
    ) -> None:
        # Each report makes a GPU wait for the host.
        period = _UPDATES_PER_GPU_REPORT if self._on_gpu else 1
        unreported = []
        for update, metrics in zip(updates, self._updates(stream, updates)):
            unreported.append(metrics)
            if (update + 1) % period == 0 or (update + 1) % report_period == 0:
                means = np.array(unreported, np.float64).mean(axis=0)
                unreported = []
                if not listener(self._progress(update + 1, means.tolist())):
                    return

    def infer(
        self,
        architecture: Architecture,
        weights: model_weights.Weights,
        batches: BatchSource,
        fastest: bool = False,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs the layers of the model that a run saves: stock ones, by default in float32."""
        wanted = architecture.uncalibrated(), fastest
        if self._classifier and self._classifier[0] == wanted:
            self._classifier[1].load(weights)
        else:
            self.release_inference()  # Two networks need not be in memory at once.
            choice = self.settings.cpu_kernels if self._kernels else "tensorflow"
            build = functools.partial(stock_classifier, architecture, weights)
            self._classifier = wanted, Inference(build, choice, fastest)
        dataset = batches(self.settings.batch.validation_size, 1)
        yield from ((logits, targets) for logits, targets in self._classifier[1].over(dataset))

    def release_inference(self) -> None:
        if self._classifier:
            self._classifier = None
            gc.collect()  # A Keras model is full of cycles.

    @contextlib.contextmanager
    def for_recalibration(self, model: keras.Model) -> Iterator[keras.Model]:
        kernels = self._kernels and self._kernels.with_threads(self._cores)
        if kernels is None:
            yield model
            return
        with kernels.sharing(prepared_filters(model, kernels, backward=False)):
            yield accelerated(model, kernels, training=True)

    @functools.cached_property
    def _kernels(self) -> NativeKernels | None:
        choice = "tensorflow" if self._on_gpu else self.settings.cpu_kernels
        return open_kernels(choice, self._threads_per_lane, self.settings.precision == "bf16.32")

    @functools.cached_property
    def _forward(self) -> Forward:
        numerics = self.settings.numerics
        rounding = Float16Rounding(numerics.overflow_saturates)
        return Forward(
            self.model,
            self.seed,
            self._kernels,
            self.stages if self.settings.pipeline.recomputation else (),
            rounding if numerics.computes_in_float16 else None,
        )

    def _build_model(self, architecture: Architecture, noise: NoisePlacer | None) -> keras.Model:
        self._log_emulation()
        model = deferred_classifier(architecture, policy=self.policy, seed=self.seed, noise=noise)
        if self._on_gpu and self.settings.deterministic:
            # The fused kernel has no deterministic gradient for a norm in inference mode.
            for norm in (x for x in all_layers(model) if isinstance(x, BatchNormIPU)):
                norm.fused = False
        if self._kernels and uses_kernels(model, self._kernels):
            log.info("Using the native CPU kernels.")
        elif self._kernels:
            log.info("Using TensorFlow's CPU kernels, since ours take no layer of this model.")
        return model

    def _updates(self, stream: TrainingStream, updates: range) -> Iterator[tf.Tensor]:
        """Takes an update for each set of metrics that it yields."""
        choice = xla.choice_for(self.settings)
        take_update = self._compile_update(stream, updates, choice)
        try:
            metrics = take_update()
        except xla.FAILURES as error:
            if choice != "auto":
                raise
            log.info("XLA is off, since the first update failed with it: %s", gist(error))
            take_update = self._compile_update(stream, updates, "off")
            metrics = take_update()
        while True:
            yield metrics
            metrics = take_update()

    def _compile_update(
        self, stream: TrainingStream, updates: range, use_xla: str
    ) -> Callable[[], tf.Tensor]:
        layout = self.layout
        batch = self.batch
        local_replicas = batch.num_replicas // self.cluster.size
        first_replica = self.cluster.index * local_replicas
        variables = self.model.trainable_variables
        forward = self._forward
        gradient_specs = [tf.TensorSpec(v.shape, v.dtype) for v in variables]
        packing = Packing([tf.TensorSpec([self.objective.reported]), *gradient_specs])

        def lane(replica: int, index: int) -> tuple[tf.data.Iterator, int]:
            slots = layout.slots(first_replica + replica, index)
            batches = stream.numbered(batch.micro_batch_size, slots, updates)
            if self._on_gpu:
                batches = batches.apply(tf.data.experimental.prefetch_to_device(_gpu(replica), 2))
            return iter(batches), len(slots)

        lanes_by_replica = [
            [lane(replica, index) for index in range(layout.lanes)]
            for replica in range(local_replicas)
        ]

        fusion: Fusion = functools.partial(fused, self._kernels) if self._kernels else list
        self.optimizer.set_fusion(fusion)

        def apply(*gradients: tf.Tensor) -> None:
            self.optimizer.apply_gradients(zip(gradients, variables))

        def replica_update() -> tf.Tensor:
            replica = tf.get_static_value(
                tf.distribute.get_replica_context().replica_id_in_sync_group
            )
            own = lanes_by_replica[replica % local_replicas]
            with forward.with_fixed_weights():
                step = self._adding_step(packing, own[0][0].element_spec, use_xla)
                lanes = [run_lane(step, packing.specs, *x) for x in own]
            share = 1 / batch.gradient_accumulation_count
            means = [fusion([tf.add_n(list(totals)) * share])[0] for totals in zip(*lanes)]
            metrics, *gradients = packing.unpack(means)
            # Replicas exchange their gradients inside the update, where XLA cannot follow.
            in_xla = use_xla != "off" and batch.num_replicas == 1
            (xla.compiled(apply, use_xla, gradients) if in_xla else apply)(*gradients)
            return metrics

        @tf.function(autograph=False)
        def take_update() -> tf.Tensor:
            return self.strategy.reduce("mean", self.strategy.run(replica_update), axis=None)

        is_native = self._kernels and uses_kernels(self.model, self._kernels)
        return grappler.pruning_only()(take_update) if is_native else take_update

    def _adding_step(
        self, packing: Packing, batch: Sequence[tf.TensorSpec], use_xla: str
    ) -> AddingStep:
        step = self._step(packing)
        if self._kernels:
            return adding_natively(step, self._kernels, packing.specs, batch)
        return adding(xla.compiled(step, use_xla, batch))

    def _step(self, packing: Packing) -> Step:
        """Returns the function from a micro-batch to its metrics and gradients."""
        variables = self.model.trainable_variables
        objective = self.objective
        replicas = self.batch.num_replicas

        def step(number: tf.Tensor, images: tf.Tensor, targets: tf.Tensor) -> list[tf.Tensor]:
            encoded = objective.task.encoded(targets)
            with tf.GradientTape() as tape:
                logits, own_losses = self._forward(images, key=number)
                loss = tf.reduce_mean(objective.losses(encoded, logits))
                loss = sum(own_losses, loss)
                scaled = self.optimizer.scale_loss(loss)
            found = tape.gradient(scaled, [keras_api.tf_variable(v) for v in variables])
            # A layer may go unused or stay in inference mode. An embedding's gradient is sparse.
            gradients = [
                tf.zeros(v.shape, v.dtype) if g is None else tf.convert_to_tensor(g)
                for g, v in zip(found, variables)
            ]
            if replicas > 1:
                # The optimizer sums over replicas. Dividing only now keeps float16's underflow
                # the same in every layout.
                trained = {id(v) for v in self.optimizer.weight_update.trained(variables)}
                gradients = [
                    g / replicas if id(v) in trained else g for g, v in zip(gradients, variables)
                ]
            return packing.pack([objective.means(loss, encoded, logits), *gradients])

        return step

    def _log_emulation(self) -> None:
        settings = self.settings
        batch = self.batch
        if max(settings.batch.num_replicas, batch.num_replicas) > 1:
            log.info(
                "The recipe's batch of %s x %s x %d images is computed here as %s x %s x %d "
                "images. Each device runs %s side by side.",
                counted(settings.batch.num_replicas, "replica"),
                counted(settings.batch.gradient_accumulation_count, "accumulation step"),
                settings.batch.micro_batch_size,
                counted(batch.num_replicas, "device"),
                counted(batch.gradient_accumulation_count, "step"),
                batch.micro_batch_size,
                counted(self.layout.lanes, "step"),
            )
        given = values_of(settings)
        usual = values_of(RuntimeSettings())
        unapplied = [
            name
            for name, option in options_of(RuntimeSettings).items()
            if option.poplar_only and given[name] != usual[name]
        ]
        if unapplied:
            log.info(
                "These options apply only on an IPU, and are ignored: %s.", ", ".join(unapplied)
            )


@functools.lru_cache(maxsize=None)
def _mirrored(kind: str, count: int) -> tf.distribute.Strategy:
    """Returns a strategy that all runs of a process share, since two can clash in their keys."""
    reduction = None if kind == "GPU" else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([f"{kind}:{index}" for index in range(count)], reduction)


def _layout_and_cores(settings: RuntimeSettings) -> tuple[Layout, int]:
    kind = settings.device.upper()
    cores = 1 if kind == "GPU" else usable_cores()
    return plan_layout(settings.batch, configured_workers(), _count_devices(kind), cores), cores


def _gpu(index: int) -> str:
    return f"/device:GPU:{index}"


def _count_devices(kind: str) -> int:
    """Counts logical devices too, without starting the runtime, which would fix its threads."""
    physical = tf.config.get_visible_devices(kind)
    return sum(len(tf.config.get_logical_device_configuration(x) or [x]) for x in physical)
