"""The options of a runtime: the device, the batch, the precision and the loss."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ipu_train.batch_config import BatchConfig
from ipu_train.config.option import option, part
from ipu_train.config.values import Choice, boolean, integer, number
from ipu_train.errors import UserError
from ipu_train.runtime.ipu_settings import PipelineSettings, PoplarSettings
from ipu_train.tasks.settings import LossSettings

_MAX_MICRO_BATCH = 2**17
_MAX_REPLICAS = 2**16
_COUNT = "gradient-accumulation-count"
_GLOBAL = "global-batch-size"


@dataclass(frozen=True)
class BatchSettings:
    title = "Batch"

    micro_batch_size: int = option(
        1,
        integer(1, _MAX_MICRO_BATCH),
        "Images in one forward pass. Batch norm normalizes them together.",
    )
    num_replicas: int = option(
        1,
        integer(1, _MAX_REPLICAS),
        "Copies of the model that train in parallel, over all workers. A CPU or GPU emulates "
        "missing devices.",
        may_change=True,
    )
    gradient_accumulation_count: int = option(
        1, integer(), "Micro-batches per replica in one weight update.", may_change=True
    )
    global_batch_size: int = option(
        None, integer(), "Images in one weight update. Give this or gradient-accumulation-count."
    )
    dbn_replica_group_size: int = option(
        1,
        integer(),
        "Distributed batch norm: how many replicas' micro-batches are normalized together.",
    )
    validation_micro_batch_size: int | None = option(
        None,
        integer(1, _MAX_MICRO_BATCH),
        "Images scored together, by default micro-batch-size.",
        may_change=True,
    )

    def __post_init__(self) -> None:
        size = self.micro_batch_size
        replicas = self.num_replicas
        count = self.gradient_accumulation_count
        batch = BatchConfig(size, replicas, count, None if count else self.global_batch_size)
        if count and self.global_batch_size not in (None, batch.global_batch_size):
            raise UserError(
                f"{_GLOBAL} is {self.global_batch_size}, but micro-batch-size {size} x "
                f"num-replicas {replicas} x {_COUNT} {count} is {batch.global_batch_size}. Give "
                "only one of the two."
            )
        object.__setattr__(self, "gradient_accumulation_count", batch.gradient_accumulation_count)
        object.__setattr__(self, "global_batch_size", batch.global_batch_size)

    @property
    def config(self) -> BatchConfig:
        return BatchConfig(
            self.micro_batch_size, self.num_replicas, self.gradient_accumulation_count
        )

    @property
    def normalized_together(self) -> int:
        """The images whose moments a batch norm shares."""
        return self.micro_batch_size * self.dbn_replica_group_size

    @property
    def validation_size(self) -> int:
        return self.validation_micro_batch_size or self.micro_batch_size

    @staticmethod
    def displace(values: dict[str, object], given: dict[str, object]) -> None:
        sizes = {name: given.pop(name, None) for name in (_COUNT, _GLOBAL)}
        if any(sizes.values()):
            values.update(sizes)
        elif {"micro-batch-size", "num-replicas"} & set(given) and values[_GLOBAL]:
            values[_COUNT] = None

    def check(self) -> None:
        if self.num_replicas % self.dbn_replica_group_size:
            raise UserError(
                f"dbn-replica-group-size {self.dbn_replica_group_size} must divide num-replicas, "
                f"{self.num_replicas}."
            )


@dataclass(frozen=True)
class PrecisionSettings:
    title = "Precision"

    precision: str = option(
        "auto",
        Choice("auto", "32.32", "bf16.32", "16.32", "16.16"),
        "The format for arithmetic, then for weights: 16.32 computes in float16 with float32 "
        "weights. auto picks the device's fastest safe one.",
    )
    loss_scaling: float = option(
        0.0,
        number(),
        "A fixed factor on the loss, against underflow of float16 gradients; 0 is off.",
    )
    auto_loss_scaling: bool = option(
        False, boolean, "Adapt the loss scale during training. This implies nanoo."
    )
    stochastic_rounding: str = option(
        "ON",
        Choice("ON", "OFF", "REPLICA_IDENTICAL_ONLY", synonyms={"true": "ON", "false": "OFF"}),
        "Round updates to float16 weights stochastically.",
    )
    nanoo: bool = option(
        False, boolean, "A float16 overflow gives NaN, not the largest finite value."
    )
    fp_exceptions: bool = option(False, boolean, "Stop at the first overflow or invalid value.")

    @property
    def overflow_saturates(self) -> bool:
        """Whether an overflow gives the largest value. A dynamic scale and a trap must see it."""
        return not (self.nanoo or self.auto_loss_scaling or self.fp_exceptions)

    @property
    def computes_in_float16(self) -> bool:
        return self.precision in ("16.32", "16.16")

    @property
    def has_float16_weights(self) -> bool:
        return self.precision == "16.16"

    @staticmethod
    def displace(values: dict[str, object], given: dict[str, object]) -> None:
        if given.get("loss-scaling"):
            values["auto-loss-scaling"] = False
        elif given.get("auto-loss-scaling"):
            values["loss-scaling"] = 0.0

    def check(self) -> None:
        if self.loss_scaling and self.auto_loss_scaling:
            raise UserError("Give loss-scaling or auto-loss-scaling, not both.")


@dataclass(frozen=True)
class RuntimeSettings:
    title = "Device"

    device: str = option(
        "auto",
        Choice("auto", "ipu", "ipu-model", "gpu", "cpu"),
        "Where to run. auto takes the best device present, and ipu-model is the Poplar SDK's "
        "simulator.",
        may_change=True,
    )
    deterministic: bool = option(
        False, boolean, "Use only deterministic kernels on a GPU or IPU.", may_change=True
    )
    xla: str = option(
        "auto",
        Choice("auto", "on", "off", synonyms={"true": "on", "false": "off"}),
        "Compile the training step with XLA on a GPU: on, off, or auto, unless the model draws "
        "random numbers or does not compile. deterministic and recomputation turn it off.",
        may_change=True,
    )
    cpu_kernels: str = option(
        "auto",
        Choice("auto", "native", "tensorflow"),
        "Whose kernels a CPU runs: native (ours, which need a C++ compiler) or tensorflow. auto "
        "takes ours if they can be built.",
        may_change=True,
    )
    batch: BatchSettings = part(BatchSettings)
    numerics: PrecisionSettings = part(PrecisionSettings)
    loss: LossSettings = part(LossSettings)
    pipeline: PipelineSettings = part(PipelineSettings)
    poplar: PoplarSettings = part(PoplarSettings)

    @property
    def precision(self) -> str:
        return self.numerics.precision

    @property
    def on_ipu(self) -> bool:
        return self.device.startswith("ipu")

    def decided(self, device: str, **numerics: Any) -> RuntimeSettings:
        """A copy in which the device and the precision are no longer `auto`."""
        return replace(self, device=device, numerics=replace(self.numerics, **numerics))

    def check(self) -> None:
        if self.batch.dbn_replica_group_size > 1 and self.pipeline.ipus_per_replica > 1:
            raise UserError(
                "dbn-replica-group-size above 1 needs one IPU per replica: set every entry of "
                "device-mapping to 0."
            )
