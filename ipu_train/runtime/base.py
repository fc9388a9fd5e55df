"""What a run asks of the place where it runs."""

from __future__ import annotations

import abc
import logging
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import generation, keras
from ipu_train.config.settings import Settings
from ipu_train.data.pipeline import TrainingStream
from ipu_train.errors import UserError, suggestion
from ipu_train.model.catalog import Architecture
from ipu_train.model.noise import NoiseInjector, NoiseMultiplier
from ipu_train.model.stages import Stage
from ipu_train.model.weights import Weights, named_variables
from ipu_train.optimizers.loss_scale import DYNAMIC
from ipu_train.optimizers.wrappers import (
    add_bn_moving_vars_updates_to_optimizer,
    add_loss_scaling_to_optimizer,
)
from ipu_train.runtime.balancing import plan_stages
from ipu_train.runtime.cluster import Cluster

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """Where training stands, and the means over the updates since the last report."""

    update: int
    loss: float
    accuracy: float
    confidence: float


# Takes each report, and says whether to go on.
Listener = Callable[[Progress], bool]
# Batches of (uint8 images, labels), given their size and a number that must divide their count.
BatchSource = Callable[[int, int], tf.data.Dataset]
NoiseSettings = Mapping[type, Mapping[str, Any]]


class Runtime(abc.ABC):
    """`settings` here has the device and the precision decided."""

    #: Whether validating between two updates is cheap. An IPU would have to load another program.
    validates_while_training = True

    #: Whether outputs reach the host. With synthetic data on an IPU, none do.
    returns_results = True

    model: keras.Model
    optimizer: Any
    stages: list[Stage]

    def __init__(
        self, settings: Settings, strategy: tf.distribute.Strategy, cluster: Cluster
    ) -> None:
        self.settings = settings
        self.strategy = strategy
        self.cluster = cluster

    def build(
        self, architecture: Architecture, seed: int, rule: type, arguments: Mapping[str, Any]
    ) -> None:
        """Makes the model, and an optimizer of the `UpdateRule` class with all its state."""
        settings = self.settings
        with self.strategy.scope():
            self.model = self._build_model(architecture, seed, self._noise())
            self._check_noise_places()
            if settings.freeze_backbone:
                for layer in [x for x in self.model.layers if x.trainable_weights][:-1]:
                    layer.trainable = False
            # Even a scale of 1 is spelled out, or a float16 model would get a dynamic one.
            scale = DYNAMIC if settings.auto_loss_scaling else settings.loss_scaling or 1
            cls = add_loss_scaling_to_optimizer(rule, scale)
            cls = add_bn_moving_vars_updates_to_optimizer(cls, self.model, self._batch())
            rounding = self._weight_rounding() if settings.precision == "16.16" else None
            variables = self.model.trainable_variables
            self.optimizer = self._extend_optimizer(cls)(
                rounding=rounding, saturate=settings.overflow_saturates, **arguments
            )
            self.optimizer.build(variables)
        self.stages = plan_stages(self.model, settings, len(self.optimizer.slot_names))

    def state(self) -> dict[str, tf.Variable]:
        """Every variable that training changes, under names that no layout or Keras alters."""
        weights = named_variables(self.model)
        state = {f"weights/{name}": variable for name, variable in weights.items()}
        for name, variable in weights.items():
            slots = self.optimizer.slots_of(variable)
            state.update({f"slots/{name}/{slot}": value for slot, value in slots.items()})
        counters = {
            "iterations": generation.tf_variable(self.optimizer.iterations),
            **self.optimizer._update.create_scalars().variables(),
        }
        return {**state, **{f"optimizer/{name}": value for name, value in counters.items()}}

    @abc.abstractmethod
    def train(
        self, stream: TrainingStream, updates: range, report_period: int, listener: Listener
    ) -> None:
        """Takes these updates, and reports at least after every `report_period` of them."""

    @abc.abstractmethod
    def infer(
        self, architecture: Architecture, weights: Weights, batches: BatchSource
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of (logits, labels) on this worker, in order."""

    @abc.abstractmethod
    def _build_model(
        self, architecture: Architecture, seed: int, noise: NoiseSettings
    ) -> keras.Model: ...

    @abc.abstractmethod
    def _batch(self) -> BatchConfig:
        """The batch as the optimizer really gets it."""

    @abc.abstractmethod
    def _weight_rounding(self) -> str: ...

    def _extend_optimizer(self, optimizer_class: Any) -> Any:
        return optimizer_class

    def _noise(self) -> NoiseSettings:
        chosen = {
            NoiseInjector: self.settings.noise_injector,
            NoiseMultiplier: self.settings.noise_multiplier,
        }
        return {kind: settings for kind, settings in chosen.items() if settings is not None}

    def _check_noise_places(self) -> None:
        names = [layer.name for layer in self.model.layers]
        for kind, settings in self._noise().items():
            for place in settings.get("after", ()):
                if f"{place}_{kind.__name__}" not in names:
                    hint = suggestion(place, set(names) - {place})
                    raise UserError(f"There is no layer {place} for noise to follow.{hint}")
