"""The options that describe an IPU program, and the SDK's rules for them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ipu_train.batch_config import BatchConfig
from ipu_train.config.option import option
from ipu_train.config.values import Choice, ListOf, Parser, boolean, integer, number, text
from ipu_train.errors import UserError, counted


def _poplar(default: object, parse: Parser, help: str) -> Any:
    return option(default, parse, help, poplar_only=True)


@dataclass(frozen=True)
class PipelineSettings:
    title = "Pipeline"

    pipeline_splits: tuple[str, ...] = option(
        (), ListOf(text), "The layers at which a new pipeline stage starts.", may_change=True
    )
    pipeline_stages: int | None = option(
        None,
        integer(1, 64),
        "Cut the model into this many balanced stages, in place of pipeline-splits.",
        may_change=True,
    )
    device_mapping: tuple[int, ...] = option(
        (),
        ListOf(integer(0)),
        "Each stage's IPU, by index. By default each has its own.",
        may_change=True,
    )
    pipeline_schedule: str = option(
        "Grouped",
        Choice("Grouped", "Interleaved", "Sequential"),
        "How the stages' forward and backward passes overlap.",
        may_change=True,
    )
    recomputation: bool = option(
        False,
        boolean,
        "Save memory by recomputing activations in the backward pass.",
        may_change=True,
    )
    pipeline_validation_model: bool = _poplar(
        False, boolean, "Use the pipeline for validation too."
    )
    available_memory_proportion: tuple[float, ...] = _poplar(
        (),
        ListOf(number(most=100)),
        "The percentage of tile memory for temporary values. Give one value, or two per stage: "
        "for convolutions and matrix multiplications.",
    )

    @property
    def num_stages(self) -> int:
        return self.pipeline_stages or len(self.pipeline_splits) + 1

    @property
    def stage_devices(self) -> tuple[int, ...]:
        return self.device_mapping or tuple(range(self.num_stages))

    @property
    def ipus_per_replica(self) -> int:
        """The SDK rounds up to a power of two."""
        return 1 << max(self.stage_devices).bit_length()

    @staticmethod
    def displace(values: dict[str, Any], given: dict[str, Any]) -> None:
        if "pipeline-splits" not in given and not given.get("pipeline-stages"):
            return
        before = values["pipeline-stages"] or len(values["pipeline-splits"]) + 1
        stages = given.get("pipeline-stages") or len(given["pipeline-splits"]) + 1
        values["pipeline-splits"] = ()
        values["pipeline-stages"] = None
        if stages != before:
            values["device-mapping"] = ()
            if len(values["available-memory-proportion"]) not in (1, 2 * stages):
                values["available-memory-proportion"] = ()
            if stages == 1:
                values["recomputation"] = values["pipeline-validation-model"] = False

    def check(self) -> None:
        stages = self.num_stages
        devices = self.stage_devices
        if self.pipeline_stages and self.pipeline_splits:
            raise UserError("pipeline-stages chooses the pipeline-splits: give only one of them.")
        if self.recomputation and stages == 1:
            raise UserError(
                "recomputation works stage by stage: give pipeline-splits or pipeline-stages too."
            )
        if len(set(self.pipeline_splits)) != len(self.pipeline_splits):
            raise UserError("pipeline-splits names a layer twice; name each once.")
        if len(devices) != stages:
            raise UserError(
                f"device-mapping has {len(devices)} entries, but the pipeline has "
                f"{counted(stages, 'stage')}. Give one IPU for each stage."
            )
        if sorted(set(devices)) != list(range(len(set(devices)))):
            raise UserError(f"device-mapping {list(devices)} has gaps: count the IPUs up from 0.")
        if len(self.available_memory_proportion) not in (0, 1, 2 * stages):
            raise UserError(
                f"available-memory-proportion has {len(self.available_memory_proportion)} values. "
                f"Give one, or {2 * stages}: a convolution and a matmul value for each stage."
            )

    def check_training(self, batch: BatchConfig) -> None:
        """The rules that hold only for a pipeline with a backward pass."""
        stages = self.num_stages
        devices = self.stage_devices
        schedule = self.pipeline_schedule
        accumulation_count = batch.gradient_accumulation_count
        images_per_step = batch.micro_batch_size * batch.num_replicas
        if stages == 1:
            return
        if schedule == "Interleaved" and len(set(devices)) < stages:
            raise UserError(
                "pipeline-schedule Interleaved cannot put two stages on one IPU. Change "
                "device-mapping, or use Grouped or Sequential."
            )
        multiple = {"Grouped": 2 * stages, "Interleaved": stages, "Sequential": 1}[schedule]
        if accumulation_count % multiple:
            allowed = -(-accumulation_count // multiple) * multiple
            raise UserError(
                f"With {stages} stages, pipeline-schedule {schedule} needs a "
                f"gradient-accumulation-count that is a multiple of {multiple}, not "
                f"{accumulation_count}. Use {allowed} (global-batch-size "
                f"{allowed * images_per_step}), or pipeline-schedule Sequential."
            )


@dataclass(frozen=True)
class PoplarSettings:
    title = "Poplar (applied on an IPU; listed in the log elsewhere)"

    half_partials: bool = _poplar(
        False, boolean, "Keep partial sums of convolutions and matrix multiplications in float16."
    )
    stable_norm: bool = _poplar(
        False, boolean, "Compute a norm's mean before its variance, which is more stable."
    )
    optimizer_state_offloading: bool = _poplar(
        True, boolean, "Allow the optimizer's state in remote memory."
    )
    internal_exchange_optimization_target: str | None = _poplar(
        None,
        Choice("cycles", "memory", "balanced"),
        "What data exchange between tiles is optimized for.",
    )
    scheduling_algorithm: str = _poplar(
        "CHOOSE_BEST",
        Choice("CHOOSE_BEST", "CLUSTERING", "POST_ORDER", "LOOK_AHEAD", "SHORTEST_PATH"),
        "How the compiler orders operations.",
    )
    max_cross_replica_buffer_size: int = _poplar(
        0, integer(0, 2**62), "The most bytes of all-reduces to merge into one."
    )
    max_reduce_many_buffer_size: int = _poplar(
        0, integer(0, 2**62), "The most bytes of reductions to merge into one."
    )
    min_remote_tensor_size: int = _poplar(
        128, integer(0, 2**62), "Tensors of fewer bytes stay on the chip."
    )
    conv_dithering: bool = _poplar(
        False, boolean, "Vary the convolutions' tiles, to even out memory use."
    )
    gather_conv_output: bool = _poplar(
        False, boolean, "Lay out each convolution's output contiguously."
    )
    on_demand: bool = _poplar(
        True, boolean, "Attach to IPUs after compiling, waiting until they are free."
    )
    compile_only: bool = _poplar(
        False, boolean, "Compile into executable-cache-path and stop, without IPUs."
    )
    executable_cache_path: str | None = _poplar(
        None, text, "A folder that keeps compiled programs for later runs."
    )
    ipu_version: str = option(
        "ipu2",
        Choice("ipu2", "ipu21", "ipu1"),
        "The IPU generation for memory estimates, and for compiling without IPUs.",
        may_change=True,
    )
    prefetch_depth: int = _poplar(
        1, integer(1, 4096), "Micro-batches that the host keeps ready for the IPU."
    )
    accelerator_side_reduction: bool = _poplar(
        False, boolean, "Sum a pipeline's metrics on the IPU, once per update."
    )
    validation_num_replicas: int | None = _poplar(
        None, integer(), "Replicas for validation, by default as many as fit on the training IPUs."
    )
    eight_bit_transfer: bool = option(
        False, boolean, "For Graphcore's recipes; always in effect.", may_change=True
    )
    accelerator_side_preprocess: bool = option(
        False, boolean, "For Graphcore's recipes; always in effect.", may_change=True
    )
    fused_preprocessing: bool = option(
        False, boolean, "For Graphcore's recipes; always in effect.", may_change=True
    )
