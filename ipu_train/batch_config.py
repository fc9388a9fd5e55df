"""How a global batch is cut into replicas, accumulation steps and micro-batches."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

from ipu_train import arguments
from ipu_train.errors import counted


@dataclass(frozen=True, init=False)
class BatchConfig:
    """How the batch of one weight update is cut into replicas, steps and micro-batches.

    `global_batch_size = micro_batch_size * num_replicas * gradient_accumulation_count`. Give
    exactly one of the last two arguments. All four are then attributes.

    Args:
        micro_batch_size: The examples in one forward pass on one replica.
        num_replicas: The copies of the model that train in parallel.
        gradient_accumulation_count: The micro-batches of each replica in one weight update.
        global_batch_size: The examples in one weight update. If it does not divide, it is rounded
            to the nearest accumulation count, at least 1, with a warning.

    Example:
        >>> batch = ipu_train.BatchConfig(micro_batch_size=8, global_batch_size=64)
        >>> batch.gradient_accumulation_count
        8
    """

    micro_batch_size: int
    num_replicas: int
    gradient_accumulation_count: int
    global_batch_size: int

    def __init__(
        self,
        micro_batch_size: int = 1,
        num_replicas: int = 1,
        gradient_accumulation_count: int | None = None,
        global_batch_size: int | None = None,
    ) -> None:
        if (gradient_accumulation_count is None) == (global_batch_size is None):
            raise ValueError(
                "Give exactly one of gradient_accumulation_count and global_batch_size; "
                "the other follows from it."
            )
        micro_batch_size = arguments.count("micro_batch_size", micro_batch_size)
        num_replicas = arguments.count("num_replicas", num_replicas)
        per_step = micro_batch_size * num_replicas
        if global_batch_size is None:
            count = arguments.count("gradient_accumulation_count", gradient_accumulation_count)
        else:
            asked = arguments.count("global_batch_size", global_batch_size)
            count = max(1, (2 * asked + per_step) // (2 * per_step))
            if count * per_step != asked:
                warnings.warn(
                    f"A global batch of {asked} does not divide into micro-batches of "
                    f"{micro_batch_size} on {counted(num_replicas, 'replica')}; using "
                    f"{count * per_step}.",
                    stacklevel=2,
                )
        object.__setattr__(self, "micro_batch_size", micro_batch_size)
        object.__setattr__(self, "num_replicas", num_replicas)
        object.__setattr__(self, "gradient_accumulation_count", count)
        object.__setattr__(self, "global_batch_size", count * per_step)

    @property
    def num_micro_batches_per_weight_update(self) -> int:
        """The micro-batches in one weight update, over all replicas.

        Example:
            >>> ipu_train.BatchConfig(8, 2, 4).num_micro_batches_per_weight_update
            8
        """
        return self.gradient_accumulation_count * self.num_replicas

    def get_num_micro_batches_per_epoch(self, dataset_size: int) -> int:
        """The micro-batches, over all replicas, of the whole updates that the data can fill.

        Args:
            dataset_size: The number of examples, which must be at least one global batch.

        Example:
            >>> batch = ipu_train.BatchConfig(micro_batch_size=8, global_batch_size=64)
            >>> batch.get_num_micro_batches_per_epoch(1000)
            120
        """
        if dataset_size < self.global_batch_size:
            raise ValueError(
                f"global_batch_size is {self.global_batch_size}, but the data holds only "
                f"{dataset_size} examples. Lower it, or gradient_accumulation_count."
            )
        return dataset_size // self.global_batch_size * self.num_micro_batches_per_weight_update

    def get_num_discarded_samples(self, dataset_size: int, num_instances: int) -> int:
        """How many of one instance's examples are left over after its last whole update.

        Args:
            dataset_size: The number of examples that this instance has.
            num_instances: The number of processes under `poprun`, or 1 without it. Each feeds an
                equal share of the global batch.

        Example:
            >>> batch = ipu_train.BatchConfig(micro_batch_size=8, global_batch_size=64)
            >>> batch.get_num_discarded_samples(1000, num_instances=1)
            40
        """
        return int(dataset_size % self._instance_batch_size(num_instances))

    def get_num_padding_samples(self, num_discarded_samples: int, num_instances: int) -> int:
        """How many examples to add so that those left over fill one more update.

        Args:
            num_discarded_samples: The result of `get_num_discarded_samples`.
            num_instances: The number of processes under `poprun`, or 1 without it.

        Example:
            >>> batch = ipu_train.BatchConfig(micro_batch_size=8, global_batch_size=64)
            >>> batch.get_num_padding_samples(40, num_instances=1)
            24
        """
        size = self._instance_batch_size(num_instances)
        return size - num_discarded_samples if num_discarded_samples else 0

    def _instance_batch_size(self, num_instances: int) -> int:
        if arguments.count("num_instances", num_instances) > self.global_batch_size:
            raise ValueError(
                f"num_instances is {num_instances}, but the global batch holds only "
                f"{self.global_batch_size} examples."
            )
        return self.global_batch_size // num_instances
