"""Mapping a recipe's replicas and accumulation onto the devices and cores at hand."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.batch_config import BatchConfig
from ipu_train.errors import UserError, counted
from ipu_train.runtime.settings import BatchSettings


@dataclass(frozen=True)
class Layout:
    """The devices, and the `lanes` in which each takes its micro-batches side by side."""

    batch: BatchConfig
    lanes: int

    def slots(self, replica: int, lane: int) -> range:
        """Which micro-batches of each global batch a lane takes."""
        count = self.batch.gradient_accumulation_count
        return range(replica * count + lane, (replica + 1) * count, self.lanes)


def plan_layout(
    settings: BatchSettings, workers: int, devices_per_worker: int, cores: int
) -> Layout:
    """Spreads a batch over the most devices that divide it evenly. `cores` is 1 for a GPU."""
    size = settings.normalized_together
    micro_batches = settings.global_batch_size // size
    if workers > 1:
        # Every device of every worker takes part in the collectives.
        replicas = workers * devices_per_worker
        if micro_batches % replicas:
            raise UserError(
                f"A weight update has {counted(micro_batches, 'micro-batch', 'micro-batches')}, "
                f"which {replicas} devices on {workers} workers cannot share evenly. Make "
                f"global-batch-size a multiple of {size * replicas}."
            )
    else:
        replicas = max(n for n in range(1, devices_per_worker + 1) if micro_batches % n == 0)
    steps = micro_batches // replicas
    lanes = min(steps, max(cores // (replicas // workers), 1))
    return Layout(BatchConfig(size, replicas, steps), lanes)
