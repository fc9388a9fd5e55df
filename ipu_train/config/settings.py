"""Every option, declared once. Flags, recipe keys, `--help` and the options page come from here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ipu_train.batch_config import BatchConfig
from ipu_train.config import parameters
from ipu_train.config.ipu_settings import PipelineOptions, PoplarOptions
from ipu_train.config.option import option, options_of
from ipu_train.config.values import Choice, ListOf, boolean, integer, number, text

MODELS = (
    "toy_model",
    "toy_model_bn",
    *(f"cifar_resnet{depth}" for depth in (8, 20, 32, 44, 56)),
    *(f"resnet{depth}" for depth in (18, 34, 50)),
    "spiking_resnet",
)
DATASETS = (
    "cifar10",
    "cifar100",
    "mnist",
    "fashion_mnist",
    "fashion_mnist_sample",
    "imagenet",
    "folder",
)


@dataclass(frozen=True)
class RunOptions:
    """Run"""

    device: str = option(
        "auto",
        Choice("auto", "ipu", "ipu-model", "gpu", "cpu"),
        "Where to train. auto takes the best one present; a named one never falls back.",
        may_change=True,
    )
    run_dir: str | None = option(
        None, text, "Where results go; runs/RECIPE if not given.", may_change=True
    )
    num_epochs: int = option(1, integer(), "Passes over the data. A resumed run may take more.")
    weight_updates_per_epoch: int = option(
        -1, integer(-1), "Length of an epoch; -1 for as many updates as the data fills."
    )
    training: bool = option(True, boolean, "Train. If false, only validate.")
    seed: int | None = option(
        None, integer(0, 2**32 - 1), "Fixes weights, order and augmentation; drawn if not given."
    )
    deterministic: bool = option(
        False, boolean, "Use only deterministic kernels on a GPU or IPU.", may_change=True
    )
    cpu_kernels: str = option(
        "auto",
        Choice("auto", "native", "tensorflow"),
        "native are ours, which need a C++ compiler; auto takes them if it can.",
        may_change=True,
    )


@dataclass(frozen=True)
class BatchOptions:
    """Batch"""

    micro_batch_size: int = option(1, integer(), "Images that are normalized together.")
    num_replicas: int = option(
        1, integer(), "Replicas over all workers; emulated off an IPU.", may_change=True
    )
    gradient_accumulation_count: int = option(
        1, integer(), "Micro-batches per replica and weight update.", may_change=True
    )
    global_batch_size: int = option(
        None, integer(), "Images per weight update; an alternative to the accumulation count."
    )


@dataclass(frozen=True)
class DataOptions:
    """Data"""

    dataset: str = option("cifar10", Choice(*DATASETS), "The data set.")
    dataset_path: str = option(
        ".", text, "The folder of the data set's files, or its parent.", may_change=True
    )
    synthetic_data: str | None = option(
        None,
        Choice("host", "ipu"),
        "Random images of the data set's shape, made on the host or the IPU. Needs no files.",
    )
    image_size: int | None = option(
        None, integer(4, 4096), "Height and width to train at; the data set's own if not given."
    )
    shuffle: bool = option(True, boolean, "Take each epoch in a new order.")
    pixel_norm: str | None = option(
        None,
        Choice("unit", "per_image", "imagenet"),
        "Divide by 255, standardize each image, or standardize each colour as in ImageNet (for "
        "grey images, unit). The data set's own if not given.",
    )
    crop_padding: int | None = option(
        None, integer(0, 1024), "Pixels to pad by before a random crop; 4 for CIFAR, else 0."
    )
    min_crop_area: float = option(
        0.05,
        number(0.001, 1),
        "Least share of a picture in the random crop of imagenet and folder.",
    )
    flip: bool | None = option(
        None, boolean, "Mirror half the training images; on except for MNIST and Fashion-MNIST."
    )
    validation_share: float = option(
        0.2, number(below=1), "Share of each class to validate on, for a folder without val/."
    )
    skip_unreadable: bool = option(False, boolean, "Leave out files that cannot be read as images.")
    pipeline_num_parallel: int | None = option(
        None,
        integer(),
        "Host threads that decode images; one per core by default.",
        may_change=True,
    )


@dataclass(frozen=True)
class ModelOptions:
    """Model"""

    model_name: str = option("toy_model", Choice(*MODELS), "The network.")
    spiking_params: dict[str, Any] | None = option(
        None,
        parameters.spiking_params,
        "For spiking_resnet: widths (64 128 256), blocks in a stage (2), time_steps (6), threshold "
        "(1) and decay (0.5).",
    )
    norm_layer: dict[str, Any] = option(
        {"name": "custom_batch_norm", "momentum": 0.97},
        parameters.norm_layer,
        "name: custom_batch_norm (deferred) or batch_norm (stock behaviour), with momentum; or "
        "group_norm, with num_groups or channels_per_group.",
    )
    dbn_replica_group_size: int = option(
        1, integer(), "Replicas whose micro-batches are normalized as one."
    )
    recalibrate_batches: int | None = option(
        None,
        integer(0),
        "Micro-batches over which to measure the statistics afresh after training; 0 for never. "
        "If not given, only a run too short for its momentum does.",
    )
    init_from: str | None = option(
        None,
        text,
        "Starting weights: a run directory, a checkpoint, a Keras file, or imagenet.",
    )
    freeze_backbone: bool = option(False, boolean, "Train only the head. Needs init-from.")


@dataclass(frozen=True)
class PrecisionOptions:
    """Precision"""

    precision: str = option(
        "auto",
        Choice("auto", "32.32", "bf16.32", "16.32", "16.16"),
        "Compute bits, then weight bits. auto is the fastest safe one on the device.",
    )
    loss_scaling: float = option(0.0, number(), "A fixed loss scale; 0 for none.")
    auto_loss_scaling: bool = option(
        False, boolean, "Adapt the loss scale, in place of a fixed one. Implies nanoo."
    )
    stochastic_rounding: str = option(
        "ON",
        Choice("ON", "OFF", "REPLICA_IDENTICAL_ONLY", synonyms={"true": "ON", "false": "OFF"}),
        "How float16 weights round.",
    )
    nanoo: bool = option(False, boolean, "float16 overflow gives NaN instead of saturating.")
    fp_exceptions: bool = option(False, boolean, "Stop at the first overflow or invalid value.")


@dataclass(frozen=True)
class OptimizerOptions:
    """Optimizer"""

    optimizer: str = option("sgd", Choice(*parameters.OPTIMIZER_KEYS), "The update rule.")
    optimizer_params: dict[str, Any] = option(
        {"momentum": 0.0},
        parameters.optimizer_params,
        "; ".join(f"{name}: {', '.join(keys)}" for name, keys in parameters.OPTIMIZER_KEYS.items())
        + ".",
    )
    l2_regularization: float = option(0.0, number(), "Adds this times w to every gradient.")
    weight_decay: float = option(0.0, number(), "Decoupled: w loses rate times this times w.")
    clip_norm: float = option(0.0, number(), "Largest norm of all gradients together; 0 for any.")
    label_smoothing: float = option(
        0.0, number(most=1), "Share of a label spread over all classes."
    )
    learning_rate: float | None = option(
        None, number(), "The peak rate, absolute; overrides the schedule's own."
    )
    lr_schedule: str = option("const", Choice(*parameters.SCHEDULE_KEYS), "How the rate changes.")
    lr_schedule_params: dict[str, Any] = option(
        {"initial_learning_rate": 0.0001},
        parameters.schedule_params,
        "initial_learning_rate (per sample); for cosine and polynomial, epochs_to_total_decay (the "
        "rest of the run); for polynomial, end_learning_rate_ratio (0) and power (1); for stepped, "
        "boundaries in epochs and one more absolute values; for lookup, absolute rates, one for "
        "each epoch, and lerp (false).",
    )
    lr_warmup_params: dict[str, Any] | None = option(
        None,
        parameters.warmup_params,
        "warmup_epochs, and warmup_mode: shift delays the schedule, mask does not.",
    )
    lr_staircase: bool = option(False, boolean, "Hold the rate for each epoch, warm-up included.")


@dataclass(frozen=True)
class NoiseAndPenaltyOptions:
    """Noise and penalties"""

    noise_injector: dict[str, Any] | None = option(
        None,
        parameters.noise_injector,
        "Added noise: scale (1), uniform (false), absolute (false), forwards (true), backwards "
        "(false), and after, the layers that it follows (the last before the head).",
    )
    noise_multiplier: dict[str, Any] | None = option(
        None,
        parameters.noise_multiplier,
        "Multiplied noise: scale (1), uniform (false), forwards (true), backwards (true), after.",
    )
    l1l2_avg: dict[str, float] | None = option(
        None, parameters.l1l2_avg, "l1 and l2: penalties on each kernel's mean size and square."
    )
    confidence_penalty: float = option(0.0, number(), "Adds this times the confidence to the loss.")


@dataclass(frozen=True)
class ValidationOptions:
    """Validation"""

    validation: bool = option(True, boolean, "Score the validation images.", may_change=True)
    validation_micro_batch_size: int | None = option(
        None, integer(), "As in training if not given.", may_change=True
    )
    target_accuracy: float = option(
        0.759, number(most=1), "The accuracy for sweep and mlperf-logging.", may_change=True
    )
    sweep: bool = option(
        False, boolean, "Report the epochs and time to the target accuracy.", may_change=True
    )
    mlperf_logging: bool = option(
        False, boolean, "As sweep, and log MLLOG lines for each validation.", may_change=True
    )


@dataclass(frozen=True)
class EventOptions:
    """Logs and checkpoints"""

    logs_per_epoch: float = option(
        1.0, number(), "May be a fraction, such as 1/4; 0 for never.", may_change=True
    )
    ckpts_per_epoch: float = option(
        1.0, number(), "Checkpoints, each validated; a fraction, or 0 for none.", may_change=True
    )
    first_ckpt_epoch: float = option(
        0.0, number(), "The epoch from which checkpoints are counted.", may_change=True
    )
    checkpoint_output_dir: str | None = option(
        None, text, "Also keep every checkpoint in this folder.", may_change=True
    )
    checkpoint_input_dir: str | None = option(
        None,
        text,
        "Validate each checkpoint in this folder. Needs training false.",
        may_change=True,
    )
    ckpt_all_instances: bool = option(
        False, boolean, "Every worker writes to checkpoint-output-dir.", may_change=True
    )
    clean_dir: bool = option(
        False, boolean, "Delete this run's checkpoints once it is finished.", may_change=True
    )
    profile: bool = option(
        False,
        boolean,
        "First show where an update's time goes, in profile.txt too.",
        may_change=True,
    )
    tensorboard: bool = option(
        False, boolean, "Write TensorBoard events to the run directory.", may_change=True
    )
    wandb: bool = option(False, boolean, "Log to Weights & Biases.", may_change=True)
    wandb_run_name: str | None = option(None, text, "The run's name there.", may_change=True)
    wandb_tags: tuple[str, ...] = option((), ListOf(text), "The run's tags there.", may_change=True)


@dataclass(frozen=True)
class Settings(
    RunOptions,
    BatchOptions,
    DataOptions,
    ModelOptions,
    PrecisionOptions,
    OptimizerOptions,
    NoiseAndPenaltyOptions,
    ValidationOptions,
    EventOptions,
    PipelineOptions,
    PoplarOptions,
):
    """The options of a run. `resolve` makes them and checks that they agree."""

    @property
    def batch(self) -> BatchConfig:
        return BatchConfig(
            self.micro_batch_size, self.num_replicas, self.gradient_accumulation_count
        )

    @property
    def overflow_saturates(self) -> bool:
        """A dynamic scale and a trap both have to see overflow."""
        return not (self.nanoo or self.auto_loss_scaling or self.fp_exceptions)

    def as_mapping(self) -> dict[str, Any]:
        """Plain values, keyed by flag name."""
        return {name: _plain(getattr(self, o.attribute)) for name, o in OPTIONS.items()}


OPTIONS = options_of(*Settings.__bases__)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple) else value
