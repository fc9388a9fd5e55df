"""From the options to the SDK's `IPUConfig`."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import Sequence

import tensorflow as tf
from tensorflow.python import ipu

from ipu_train.errors import RunError, UserError, counted
from ipu_train.runtime.failures import BUSY, BUSY_ADVICE
from ipu_train.runtime.settings import RuntimeSettings

log = logging.getLogger(__name__)

_DEEPEST_INFEED = 255
_MOST_IPUS = 256


class NoIpuError(UserError):
    pass


def make_config(settings: RuntimeSettings, training: bool) -> ipu.config.IPUConfig:
    """Sets all but the choice of devices. The SDK checks each value's exact type."""
    config = ipu.config.IPUConfig()
    config.allow_recompute = settings.pipeline.recomputation and training
    config.scheduling.algorithm = ipu.config.SchedulingAlgorithm[
        settings.poplar.scheduling_algorithm
    ]

    connection, kinds = config.device_connection, ipu.config.DeviceConnectionType
    if settings.poplar.compile_only:
        connection.type, connection.version = kinds.PRE_COMPILE, settings.poplar.ipu_version
    elif settings.poplar.on_demand and settings.device == "ipu":
        connection.type = kinds.ON_DEMAND
    connection.enable_remote_buffers = settings.device == "ipu"

    # Without per-stage values, the first and the last are for convolutions and matmuls.
    proportions = settings.pipeline.available_memory_proportion
    overall = () if has_stage_proportions(settings) else proportions
    config.convolutions.poplar_options = convolution_options(settings, overall[:1])
    config.matmuls.poplar_options = matmul_options(settings, overall[-1:])

    compilation = {}
    if settings.poplar.internal_exchange_optimization_target:
        target = settings.poplar.internal_exchange_optimization_target
        compilation["opt.internalExchangeOptimisationTarget"] = target
    if settings.deterministic:
        compilation["target.deterministicWorkers"] = "portable"
    config.compilation_poplar_options = compilation

    optimizations = config.optimizations
    optimizations.maximum_cross_replica_sum_buffer_size = (
        settings.poplar.max_cross_replica_buffer_size
    )
    optimizations.maximum_reduce_many_buffer_size = settings.poplar.max_reduce_many_buffer_size
    optimizations.minimum_remote_tensor_size = settings.poplar.min_remote_tensor_size

    floats = config.floating_point_behaviour
    floats.esr = ipu.config.StochasticRoundingBehaviour[
        settings.numerics.stochastic_rounding if training else "OFF"
    ]
    floats.nanoo = not settings.numerics.overflow_saturates
    floats.inv = floats.div0 = floats.oflo = settings.numerics.fp_exceptions
    # Replicas have to round alike, or their weights drift apart.
    config.experimental.enable_prng_stability = training

    config.norms.use_stable_statistics = settings.poplar.stable_norm
    group_size = settings.batch.dbn_replica_group_size if training else 1
    config.norms.experimental.distributed_batch_norm_replica_group_size = group_size
    return config


def attach(
    config: ipu.config.IPUConfig,
    settings: RuntimeSettings,
    replicas: int,
    ipus_per_replica: int,
    announces: bool = False,
) -> None:
    """Selects the IPUs and configures them, through PopDist under `poprun`.

    If it `announces`, the log says when they are busy.
    """
    count = replicas * ipus_per_replica
    if settings.poplar.compile_only and not settings.poplar.executable_cache_path:
        raise UserError("compile-only needs executable-cache-path, to keep what it compiles.")
    if settings.device == "ipu-model" and replicas > 1:
        raise UserError("The IPU Model runs one replica: use --num-replicas 1, or --device cpu.")
    if settings.poplar.prefetch_depth > _DEEPEST_INFEED:
        raise UserError(f"prefetch-depth can be at most {_DEEPEST_INFEED}.")
    if count & (count - 1):
        raise UserError(
            f"With {counted(replicas, 'replica')} of {counted(ipus_per_replica, 'IPU')}, the run "
            f"needs {count} IPUs, but IPUs come "
            "in powers of two. Change num-replicas or validation-num-replicas."
        )
    if settings.poplar.executable_cache_path:
        os.makedirs(os.path.expanduser(settings.poplar.executable_cache_path), exist_ok=True)
    if under_poprun():
        import popdist.tensorflow

        popdist.tensorflow.set_ipu_config(
            config, ipus_per_replica=ipus_per_replica, configure_device=True
        )
    else:
        config.auto_select_ipus = count
    try:
        if announces and config.device_connection.type is ipu.config.DeviceConnectionType.ON_DEMAND:
            _announce_waiting(config, count)
        # TensorFlow lists IPUs even where there are none, so this is the only test for them.
        config.configure_ipu_system()
    except tf.errors.InvalidArgumentError as error:
        raise NoIpuError(
            f"No IPU is attached ({error.message.strip()}). Check gc-info -l, or use --device "
            "ipu-model or cpu."
        ) from None
    except tf.errors.OpError as error:
        if BUSY in error.message:
            raise RunError(f"Too few IPUs are free: the run needs {count}. {BUSY_ADVICE}") from None
        raise UserError(
            f"Cannot get {counted(count, 'IPU')}: {error.message.strip()} Lower num-replicas; "
            "the global batch can stay."
        ) from None


def _announce_waiting(config: ipu.config.IPUConfig, count: int) -> None:
    """Warns if the IPUs are busy, which only an attempt to take them can tell."""
    connection, kinds = config.device_connection, ipu.config.DeviceConnectionType
    connection.type = kinds.ALWAYS
    try:
        config.configure_ipu_system()
    except tf.errors.InternalError as error:
        if BUSY not in error.message:
            raise
        log.warning(
            "Too few IPUs are free: the run needs %d, and gc-monitor shows who has them. It "
            "compiles, and then waits for up to an hour. --on-demand false stops at once.",
            count,
        )
    finally:
        connection.type = kinds.ON_DEMAND


def count_ipus() -> int:
    """The most IPUs that one run can have here, whether or not they are free. It takes none."""
    count = 0
    with contextlib.suppress(tf.errors.InvalidArgumentError, tf.errors.FailedPreconditionError):
        while count < _MOST_IPUS:
            config = ipu.config.IPUConfig()
            config.device_connection.type = ipu.config.DeviceConnectionType.ON_DEMAND
            config.auto_select_ipus = more = 2 * count or 1
            config.configure_ipu_system()
            count = more
    return count


def attach_for_compiling(settings: RuntimeSettings) -> None:
    """Configures one replica for inference, on real IPUs or on a chip of `ipu-version`."""
    config, version = make_config(settings, training=False), settings.poplar.ipu_version
    try:
        attach(config, settings, 1, settings.pipeline.ipus_per_replica)
    except NoIpuError:
        log.info("No IPU is attached, so the model is compiled for ipu-version %s.", version)
        config.device_connection.type = ipu.config.DeviceConnectionType.NEVER
        config.device_connection.version = version
        attach(config, settings, 1, settings.pipeline.ipus_per_replica)


def under_poprun() -> bool:
    import popdist

    return bool(popdist.isPopdistEnvSet())


def uses_synthetic_data() -> bool:
    return "--use_synthetic_data" in os.environ.get("TF_POPLAR_FLAGS", "")


def has_stage_proportions(settings: RuntimeSettings) -> bool:
    return (
        settings.pipeline.num_stages > 1 and len(settings.pipeline.available_memory_proportion) > 1
    )


def stage_options(
    settings: RuntimeSettings,
) -> list[ipu.pipelining_ops.PipelineStageOptions] | None:
    if not has_stage_proportions(settings):
        return None
    proportions = settings.pipeline.available_memory_proportion
    return [
        ipu.pipelining_ops.PipelineStageOptions(
            convolution_options(settings, [convolution]), matmul_options(settings, [matmul])
        )
        for convolution, matmul in zip(proportions[::2], proportions[1::2])
    ]


def matmul_options(settings: RuntimeSettings, percent: Sequence[float]) -> dict[str, str]:
    options = {"partialsType": "half" if settings.poplar.half_partials else "float"}
    if percent:
        options["availableMemoryProportion"] = f"{percent[0] / 100:g}"
    return options


def convolution_options(settings: RuntimeSettings, percent: Sequence[float]) -> dict[str, str]:
    switches = {
        "enableConvDithering": settings.poplar.conv_dithering,
        "gatherConvOutput": settings.poplar.gather_conv_output,
    }
    chosen = {name: "true" for name, is_on in switches.items() if is_on}
    return {**matmul_options(settings, percent), **chosen}
