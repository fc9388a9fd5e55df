"""A strict stand-in for the Poplar SDK 3.4, on stock TensorFlow 2.6.3.

It has only what ipu-train calls, and refuses what the SDK refuses. It computes on the CPU, and so
shows nothing of an IPU's memory, speed, rounding or distributed batch norm.

As a pytest plugin, it runs any test that imports the SDK: `pytest -p tests.ipu_double.plugin FILE`.
"""

import functools
import sys
import types

import tensorflow as tf

from tests.ipu_double import config, model_options, strategy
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
        "getInstanceIndex": lambda: 0,
        "getNumInstances": lambda: 1,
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

    extended = type("Functional", (ModelExecution, Functional), {})
    initialize = Functional.__init__

    @functools.wraps(initialize)
    def initialize_and_extend(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        strategies = (strategy.IPUStrategyV1, strategy.PopDistStrategy)
        if type(self) is Functional and isinstance(tf.distribute.get_strategy(), strategies):
            self.__class__ = extended
            self.sdk = model_options.Recorded()

    Functional.__init__ = initialize_and_extend
