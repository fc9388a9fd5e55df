"""What a run asks of the place where it runs."""

from __future__ import annotations

import abc
import contextlib
from dataclasses import dataclass, replace
from typing import Callable, ContextManager, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import keras, keras_api
from ipu_train.data.pipeline import TrainingStream
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.model.layer_decay import rate_factors
from ipu_train.model.layers.noise import NoisePlacer
from ipu_train.model.settings import ModelSettings, NoiseSettings
from ipu_train.model.weights import (
    Weights,
    freeze_all_but,
    freeze_batch_norms,
    head_of,
    hidden_kernels,
    named_variables,
)
from ipu_train.optimizers.loss_scale import DYNAMIC
from ipu_train.optimizers.wrappers import (
    add_bn_moving_vars_updates_to_optimizer,
    add_loss_scaling_to_optimizer,
)
from ipu_train.rewrites.stages import Stage
from ipu_train.runtime.balancing import plan_stages
from ipu_train.runtime.cluster import Cluster
from ipu_train.runtime.objective import Objective
from ipu_train.runtime.settings import BatchSettings, RuntimeSettings


@dataclass(frozen=True)
class Progress:
    """Where training stands, and the means over the updates since the last report."""

    update: int
    loss: float
    metrics: Mapping[str, float]


# Takes each report, and says whether to go on.
Listener = Callable[[Progress], bool]
# Batches of (uint8 images, targets), given their size and a number that must divide their count.
BatchSource = Callable[[int, int], tf.data.Dataset]


@dataclass(frozen=True)
class Devices:
    """What a process has attached to. Its `settings` have the device and the precision decided.

    Attaching comes before anything else that uses TensorFlow, since it fixes the threads and joins
    the other workers.
    """

    kind: type[Runtime]
    settings: RuntimeSettings
    strategy: tf.distribute.Strategy
    cluster: Cluster

    def runtime(self, batch: BatchSettings, class_sizes: Sequence[int] = ()) -> Runtime:
        """Opens a runtime. Its micro-batches may be smaller than those of `settings`."""
        return self.kind(replace(self.settings, batch=batch), self, class_sizes)


class Runtime(abc.ABC):
    """Trains and runs a model on some `Devices`. `class_sizes` are for `class-balance`."""

    #: Whether validating between two updates is cheap. An IPU would have to load another program.
    validates_while_training = True

    #: Whether outputs reach the host. With synthetic data on an IPU, none do.
    returns_results = True

    #: Keras's dtype policy for training.
    policy: str
    #: The batch as the optimizer really gets it.
    batch: BatchConfig
    #: How an update to a float16 weight is rounded.
    weight_rounding: str

    model: keras.Model
    optimizer: keras.optimizers.Optimizer
    objective: Objective
    stages: list[Stage]
    seed: int

    def __init__(
        self, settings: RuntimeSettings, devices: Devices, class_sizes: Sequence[int]
    ) -> None:
        self.settings = settings
        self.strategy = devices.strategy
        self.cluster = devices.cluster
        self.class_sizes = class_sizes

    def build(
        self,
        architecture: Architecture,
        seed: int,
        rule: type,
        arguments: Mapping[str, object],
        model: ModelSettings,
    ) -> None:
        """Makes the model, and an optimizer of the `UpdateRule` class with all its state."""
        numerics = self.settings.numerics
        noise = model.noise
        self.seed = seed
        self.objective = Objective(architecture.task, self.settings.loss, self.class_sizes)
        with self.strategy.scope():
            placer = None
            if noise != NoiseSettings():
                placer = NoisePlacer(
                    noise.noise_injector, noise.noise_multiplier, seed, self.policy
                )
            self.model = self._build_model(architecture, placer)
            if placer:
                placer.check_all_placed()
            if model.freeze_batch_norm:
                freeze_batch_norms(self.model)
            if model.freeze_backbone:
                freeze_all_but(self.model, head_of(self.model, architecture.spec.head))
            variables = self.model.trainable_variables
            if not variables:
                raise UserError(f"{architecture.name} has no trainable weights.")
            # Even a scale of 1 is spelled out, or a float16 model would get a dynamic one.
            scale = DYNAMIC if numerics.auto_loss_scaling else numerics.loss_scaling or 1
            cls = add_loss_scaling_to_optimizer(rule, scale)
            cls = add_bn_moving_vars_updates_to_optimizer(cls, self.model, self.batch)
            rounding = self.weight_rounding if numerics.has_float16_weights else None
            self.optimizer = self._extend_optimizer(cls)(
                rounding=rounding, saturate=numerics.overflow_saturates, seed=seed, **arguments
            )
            self.optimizer.build(variables)
        if self.optimizer.needs_roles:
            self.optimizer.set_hidden_kernels(hidden_kernels(self.model, architecture.spec.head))
        if model.layer_decay != 1:
            self.optimizer.set_rate_factors(rate_factors(self.model, model.layer_decay))
        self.stages = plan_stages(self.model, self.settings, len(self.optimizer.all_slot_names))

    def state(self) -> dict[str, tf.Variable]:
        """Every variable that training changes, under names that no layout or Keras alters."""
        weights = named_variables(self.model)
        state = {f"weights/{name}": variable for name, variable in weights.items()}
        for name, variable in weights.items():
            slots = self.optimizer.slots_of(variable)
            state.update({f"slots/{name}/{slot}": value for slot, value in slots.items()})
        counters = {
            "iterations": keras_api.tf_variable(self.optimizer.iterations),
            **self.optimizer.weight_update.create_scalars()._asdict(),
        }
        return {**state, **{f"optimizer/{name}": value for name, value in counters.items()}}

    def release_inference(self) -> None:  # noqa: B027 (a runtime may keep nothing)
        """Frees what `infer` has kept for its next call."""

    def for_recalibration(self, model: keras.Model) -> ContextManager[keras.Model]:
        """A model with the same layers, as fast as the host can run it on fixed weights."""
        return contextlib.nullcontext(model)

    @abc.abstractmethod
    def train(
        self, stream: TrainingStream, updates: range, report_period: int, listener: Listener
    ) -> None:
        """Takes these updates, and reports at least after every `report_period` of them."""

    @abc.abstractmethod
    def infer(
        self,
        architecture: Architecture,
        weights: Weights,
        batches: BatchSource,
        fastest: bool = False,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields batches of (logits, targets) on this worker, in order.

        With `fastest`, a CPU may compute in less than float32. An IPU has its own precision.
        """

    @abc.abstractmethod
    def _build_model(self, architecture: Architecture, noise: NoisePlacer | None) -> keras.Model:
        """Builds the classifier for training, from the runtime's `seed`."""

    def _progress(self, update: int, means: Sequence[float]) -> Progress:
        """Names what `Objective.means` gives."""
        loss, *metrics = means
        return Progress(update, loss, dict(zip(self.objective.task.training_metric_names, metrics)))

    def _extend_optimizer(self, optimizer_class: type) -> type:
        return optimizer_class
