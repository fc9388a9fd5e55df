"""A strict stand-in for the Poplar SDK 3.4, on stock TensorFlow 2.6.3.

It has only what ipu-train calls, and refuses what the SDK refuses. It computes on the CPU, and so
shows nothing of an IPU's memory, speed, rounding or distributed batch norm.

As a pytest plugin, it runs any test that imports the SDK: `pytest -p tests.ipu_double.plugin FILE`.
"""

import functools
import sys
import types

import tensorflow as tf

from tests.ipu_double import backend, config, model_options, strategy
from tests.ipu_double.config import machine
from tests.ipu_double.model_execution import ModelExecution

_IPU = "tensorflow.python.ipu"
_PIPELINING = {
    "PipelineSchedule": model_options.PipelineSchedule,
    "PipelineStageOptions": model_options.PipelineStageOptions,
}
_CONFIG_NAMES = """IPUConfig SelectionOrder DeviceConnectionType MergeRemoteBuffersBehaviour
    SchedulingAlgorithm StochasticRoundingBehaviour running_on_ipu_model""".split()

MODULES = {
    f"{_IPU}.config": {name: getattr(config, name) for name in _CONFIG_NAMES},
    f"{_IPU}.utils": {"reset_ipu_seed": config.reset_ipu_seed},
    f"{_IPU}.ipu_strategy": dict.fromkeys(("IPUStrategy", "IPUStrategyV1"), strategy.IPUStrategyV1),
    f"{_IPU}.ops.pipelining_ops": _PIPELINING,
    f"{_IPU}.pipelining_ops": _PIPELINING,
    f"{_IPU}.distributed": {"allreduce": strategy.allreduce},
    f"{_IPU}.distributed.popdist_strategy": {"PopDistStrategy": strategy.PopDistStrategy},
    "ipu_tensorflow_addons.keras.layers": {"GroupNormalization": model_options.GroupNormalization},
    "popdist": {
        "init": lambda: None,
        "isPopdistEnvSet": lambda: machine.poprun is not None,
        "getInstanceIndex": lambda: machine.instances.index,
        "getNumInstances": lambda: machine.instances.count,
        "getNumTotalReplicas": lambda: machine.poprun[0],
        "getNumIpusPerReplica": lambda: machine.poprun[1],
    },
    "popdist.tensorflow": {"set_ipu_config": strategy.set_ipu_config},
}


def install():
    if _IPU not in sys.modules:
        for name, members in MODULES.items():
            vars(_module(name)).update(members)
        _extend_models_made_in_scope()
        _change_tensorflow_as_graphcore_does()


def _module(name):
    if name not in sys.modules:
        sys.modules[name] = types.ModuleType(name)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(_module(parent), child, sys.modules[name])
    return sys.modules[name]


def _extend_models_made_in_scope():
    from keras.engine.functional import Functional
    from keras.mixed_precision import loss_scale_optimizer

    # Graphcore's Keras allows mixed precision under its own strategies.
    loss_scale_optimizer.strategy_supports_loss_scaling = lambda: True
    initialize = tf.keras.layers.Layer.__init__

    @functools.wraps(initialize)
    def initialize_and_extend(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        is_new = isinstance(self, tf.keras.Model) and not isinstance(self, ModelExecution)
        if is_new and strategy.in_ipu_scope():
            self.__class__ = _extended(type(self))
            self.sdk = model_options.Recorded()

    @functools.lru_cache(None)
    def _extended(kind):
        # A subclass's own methods still come first, as they do in the SDK.
        stock = kind in (Functional, tf.keras.Sequential, tf.keras.Model)
        bases = (ModelExecution, kind) if stock else (kind, _extended(tf.keras.Model))
        return type(kind.__name__, bases, {})

    tf.keras.layers.Layer.__init__ = initialize_and_extend


def _change_tensorflow_as_graphcore_does():
    from keras.layers.normalization.batch_normalization import BatchNormalizationBase
    from tensorflow.python.data.ops.dataset_ops import DatasetV2
    from tensorflow.python.ops import gen_nn_ops, nn_impl

    fused_batch_norm = backend.with_mean_like_inputs(nn_impl.fused_batch_norm)
    # `tf.nn` calls into the first. Keras reaches the last, which is a copy of the second.
    for module in (nn_impl, tf.compat.v1.nn, tf.compat.v2.compat.v1.nn):
        module.moments = backend.moments
        module.fused_batch_norm = fused_batch_norm
    gen_nn_ops.fused_batch_norm_v3 = backend.with_float16_parameters(gen_nn_ops.fused_batch_norm_v3)
    tf.raw_ops.FusedBatchNormV3 = backend.with_float16_parameters(tf.raw_ops.FusedBatchNormV3)

    # The stock layer keeps its statistics in float16 if that is its dtype.
    stock_dtype = BatchNormalizationBase._param_dtype.fget
    BatchNormalizationBase._param_dtype = property(
        lambda self: self.dtype if strategy.in_ipu_scope() else stock_dtype(self)
    )

    iterate = DatasetV2.__iter__

    def iterate_on_the_host(self):
        if tf.executing_eagerly() and strategy.in_ipu_scope():
            return _Infeed(iterate(self))
        return iterate(self)

    DatasetV2.__iter__, DatasetV2.on_host = iterate_on_the_host, iterate


class _Infeed:
    """In a strategy's scope a dataset feeds the IPU, and the host cannot read it."""

    def __init__(self, iterator):
        self._iterator = iterator

    def __iter__(self):
        return self

    def __next__(self):
        if tf.executing_eagerly():
            raise RuntimeError("Only a function on the IPU can read an infeed.")
        return next(self._iterator)
