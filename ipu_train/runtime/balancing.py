"""Estimating what each pipeline stage costs on an IPU, and choosing the splits that balance them.

The figures come from the layers' shapes. They leave out code, exchange buffers and temporaries,
which only Poplar's compiler knows.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from typing import Sequence

import numpy as np
import yaml

from ipu_train.compat import Node, Variable, keras, keras_api
from ipu_train.errors import UserError
from ipu_train.rewrites.stages import Stage, crossing_tensors, split_into_stages
from ipu_train.runtime.ipu_settings import PipelineSettings
from ipu_train.runtime.settings import RuntimeSettings

log = logging.getLogger(__name__)

_MIB = 2**20
# The number of tiles times the memory of one.
IPU_MEMORY_BYTES = {
    "ipu1": 1216 * 256 * 1024,
    **dict.fromkeys(("ipu2", "ipu21"), 1472 * 624 * 1024),
}
# A tile multiplies and adds about this many values in the time that it maps or sends one.
_ELEMENTWISE_COST = 16


@dataclass(frozen=True)
class Footprint:
    """What turns counts of values into bytes.

    `activation_bytes` is for one value of every image in a micro-batch. `weight_bytes` is for one
    weight with its gradient and whatever optimizer state stays on the chip.
    """

    activation_bytes: int
    weight_bytes: int
    ipu_bytes: int


def plan_stages(model: keras.Model, settings: RuntimeSettings, slots: int | None) -> list[Stage]:
    """The stages by the recipe's splits, or by those that are chosen for it.

    `slots` counts the optimizer's values for each weight. It is None for inference, which needs
    far less memory than training and so gets no report.
    """
    pipeline, numerics = settings.pipeline, settings.numerics
    if pipeline.num_stages == 1 and (
        slots is None or not (settings.on_ipu or pipeline.pipeline_stages)
    ):
        return split_into_stages(model, ())
    for layer in model.layers if pipeline.num_stages > 1 else ():
        if isinstance(layer, keras.Model):
            raise UserError(
                f"{layer.name} is a subclassed model, or is called in a way that keeps it whole, "
                "so it cannot be cut into pipeline stages. Write it as a functional model, or "
                "use --pipeline-stages 1."
            )
    weight_bytes = 2 if numerics.has_float16_weights else 4
    footprint = Footprint(
        (4 if settings.precision == "32.32" else 2) * settings.batch.micro_batch_size,
        2 * weight_bytes + (0 if settings.poplar.optimizer_state_offloading else 4 * (slots or 0)),
        IPU_MEMORY_BYTES[settings.poplar.ipu_version],
    )
    costs, splits = PipelineCosts(model, pipeline, footprint), pipeline.pipeline_splits
    if pipeline.num_stages > len(splits) + 1:
        splits = costs.balanced_splits()
        line = yaml.safe_dump(list(splits), default_flow_style=True, width=math.inf)
        log.info("These splits balance the stages:\npipeline-splits: %s", line.strip())
    stages = split_into_stages(model, splits)
    if slots is not None:
        costs.report(stages)
    return stages


class PipelineCosts:
    """The compute and memory of any run of a model's nodes, `start` up to `end`, as one stage."""

    def __init__(
        self, model: keras.Model, pipeline: PipelineSettings, footprint: Footprint
    ) -> None:
        self._nodes = keras_api.graph_nodes(model)
        self._pipeline = pipeline
        self._footprint = footprint
        self._crossing = np.array([_size(x) for x in crossing_tensors(model, self._nodes)])
        first_calls = {id(x.operation): x for x in reversed(self._nodes)}
        weights = [
            sum(math.prod(w.shape) for w in _weights(x)) if first_calls[id(x.operation)] is x else 0
            for x in self._nodes
        ]
        self._weights = np.cumsum([0, *weights])
        self._work = np.cumsum([0, *map(_work, self._nodes)], dtype=float)
        # The backward pass needs the input of each layer that has weights.
        self._kept = np.cumsum([0, *(_size(x.inputs) if _weights(x) else 0 for x in self._nodes)])

    def balanced_splits(self) -> tuple[str, ...]:
        """The splits whose worst stage is nearest to the least possible compute and memory."""
        stages, borders = self._pipeline.num_stages, self._possible_borders()
        if len(borders) <= stages:
            raise UserError(
                f"pipeline-stages is {stages}, but the model can be cut into at most "
                f"{len(borders) - 1}."
            )
        start, end = borders[:, None], borders[None, :]
        # Stages on one IPU share it equally.
        devices = self._pipeline.stage_devices
        sharing = [devices.count(ipu) for ipu in devices]
        compute = [count * self._compute(start, end) for count in sharing]
        memory = [count * np.add(*self._memory(x, start, end)) for x, count in enumerate(sharing)]
        least_compute, least_memory = _least_worst(compute)[0], _least_worst(memory)[0]
        # Where some splits fit on the chips, no gain in speed justifies others.
        limit = max(self._footprint.ipu_bytes, least_memory)
        costs = [
            np.where(m > limit, np.inf, np.maximum(c / least_compute, m / least_memory))
            for c, m in zip(compute, memory)
        ]
        return tuple(self._nodes[borders[x]].operation.name for x in _least_worst(costs)[1])

    def report(self, stages: Sequence[Stage]) -> None:
        """Logs each stage's estimate, and warns of an IPU that cannot hold its stages."""
        ends = np.cumsum([len(stage.nodes) for stage in stages])
        by_ipu: dict[int, dict[int, tuple[float, float]]] = {}
        for index, (stage, ipu) in enumerate(zip(stages, self._pipeline.stage_devices)):
            start, end = ends[index] - len(stage.nodes), ends[index]
            resident, passing = map(float, self._memory(index, start, end))
            by_ipu.setdefault(ipu, {})[index] = resident, passing
            if len(stages) > 1 or self._pipeline.pipeline_stages:
                log.info(
                    "Stage %d on IPU %d, from %s: about %.0f%% of the compute, and %.2f MiB of "
                    "weights, state and activations.",
                    index,
                    ipu,
                    stage.layers[0].name,
                    100 * (self._work[end] - self._work[start]) / self._work[-1],
                    (resident + passing) / _MIB,
                )
        for ipu, held in by_ipu.items():
            needed = sum(x for x, _ in held.values()) + max(x for _, x in held.values())
            if needed > self._footprint.ipu_bytes:
                log.warning(
                    "%s %s would need about %.0f MiB on IPU %d, which has %.0f MiB of memory. "
                    "Lower micro-batch-size, or use more pipeline-stages with recomputation.",
                    "Stages" if len(held) > 1 else "Stage",
                    ", ".join(map(str, held)),
                    needed / _MIB,
                    ipu,
                    self._footprint.ipu_bytes / _MIB,
                )

    def _possible_borders(self) -> np.ndarray:
        """Lists where a stage may start or end: never between the calls of a shared layer."""
        last_call = {id(node.operation): index for index, node in enumerate(self._nodes)}
        borders, reach = [], -1
        for index, node in enumerate(self._nodes):
            is_named = isinstance(node.operation, keras.layers.Layer)
            is_first = all(x.operation is not node.operation for x in self._nodes[:index])
            if not index or (reach < index and is_named and is_first):
                borders.append(index)
            if _weights(node):
                reach = max(reach, last_call[id(node.operation)])
        return np.array([*borders, len(self._nodes)])

    def _compute(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        sent = self._crossing[start] + self._crossing[end]
        return self._work[end] - self._work[start] + _ELEMENTWISE_COST * sent

    def _memory(
        self, stage: int, start: np.ndarray, end: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The bytes that a stage holds all the time, and those that it needs only as it runs."""
        later = self._pipeline.num_stages - 1 - stage
        # The micro-batches that have passed the stage forwards but not yet backwards.
        in_flight = {"Grouped": 2 * later + 1, "Interleaved": later + 1, "Sequential": 1}[
            self._pipeline.pipeline_schedule
        ]
        weights = (self._weights[end] - self._weights[start]) * self._footprint.weight_bytes
        kept = (self._kept[end] - self._kept[start]) * self._footprint.activation_bytes
        if not self._pipeline.recomputation:
            return weights + in_flight * kept, np.zeros_like(kept)
        inputs = self._crossing[start] * self._footprint.activation_bytes
        return weights + in_flight * inputs, kept


def _least_worst(costs: Sequence[np.ndarray]) -> tuple[float, list[int]]:
    """The least possible largest `costs[stage][start, end]`, and the borders that give it."""
    count = len(costs[0])
    forwards = np.triu(np.ones((count, count), bool), 1)
    worst, choices = np.where(np.arange(count) == 0, 0.0, np.inf), []
    for cost in costs:
        options = np.where(forwards, np.maximum(worst[:, None], cost), np.inf)
        worst = options.min(axis=0)
        choices.append(options.argmin(axis=0))
    borders = [count - 1]
    for choice in reversed(choices[1:]):
        borders.append(int(choice[borders[-1]]))
    return float(worst[-1]), borders[:0:-1]


def _weights(node: Node) -> list[Variable]:
    return list(getattr(node.operation, "weights", ()))


def _size(tensors: Sequence[keras.KerasTensor]) -> int:
    """Counts the values that these tensors have for one image."""
    return sum(math.prod(n or 1 for n in x.shape[1:]) for x in tensors)


def _work(node: Node) -> int:
    """Multiplications per image: each kernel is applied once at every position of the output."""
    positions = math.prod(n or 1 for n in node.outputs[0].shape[1:-1])
    kernels = sum(math.prod(w.shape) for w in _weights(node) if len(w.shape) > 1)
    return kernels * positions + _ELEMENTWISE_COST * _size(node.outputs)
