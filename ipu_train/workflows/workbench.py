"""What every stage of `finetune` works with."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ipu_train.config.option import values_of
from ipu_train.errors import UserError
from ipu_train.features.classifier import Classifier
from ipu_train.features.extraction import Extractor
from ipu_train.model.architecture import Architecture
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.starting.reading import read_starting_weights
from ipu_train.model.starting.repository import UnreachableError
from ipu_train.runtime.base import Devices
from ipu_train.runtime.cluster import on_every_worker
from ipu_train.tasks.settings import LossSettings
from ipu_train.training.plan import Plan


@dataclass(frozen=True)
class Workbench:
    """The run's plan and devices, and the source of its features."""

    plan: Plan
    devices: Devices
    extractor: Extractor

    @property
    def is_balanced(self) -> bool:
        return self.plan.runtime.loss.is_balanced

    def with_loss(self, loss: LossSettings) -> Workbench:
        """Gives the workbench whose networks are trained with another loss."""
        options = {**self.plan.options, **values_of(loss)}
        plan = replace(self.plan, options=options, runtime=replace(self.plan.runtime, loss=loss))
        devices = replace(self.devices, settings=replace(self.devices.settings, loss=loss))
        return replace(self, plan=plan, devices=devices)

    def published(
        self, name: str, scale: float = 1.0, least_side: int = 0
    ) -> tuple[Classifier, StartingWeights]:
        """A built-in network with its published weights, which sees the images at this `scale`."""

        def load() -> tuple[Classifier, StartingWeights]:
            architecture = _scaled(self.plan.architecture.with_network(name), scale, least_side)
            try:
                start = read_starting_weights("pretrained", architecture)
            except UnreachableError as error:
                remedy = (
                    "Without --distill, the run"
                    if name == self.plan.model.distill
                    else "--effort quick"
                )
                raise UserError(f"{error} {remedy} does without {name}.") from None
            adapted = start.adapt(architecture, None)
            classifier = Classifier.starting_from(adapted, start, self.plan.stream.seed)
            assert classifier is not None
            return classifier, start

        return on_every_worker(self.devices.cluster, load)


def _scaled(architecture: Architecture, scale: float, least_side: int) -> Architecture:
    """Has the network work at a size that its strides divide, in the shape of the images."""
    height, width, _ = architecture.input_shape
    spec = architecture.spec
    step = spec.size_step or spec.total_stride(architecture.parameters)
    factor = max(scale, least_side / math.sqrt(height * width))
    size = tuple(step * max(round(side * factor / step), 1) for side in (height, width))
    return replace(architecture, working_size=None if size == (height, width) else size)
