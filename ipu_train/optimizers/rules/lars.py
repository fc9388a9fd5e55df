"""LARS (You et al., 2017): SGD with a learning rate for each layer."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import ClassVar, Sequence

from ipu_train.config.values import number
from ipu_train.lazy import tf
from ipu_train.optimizers.rules.base import Change, Parameter, pickled_here
from ipu_train.optimizers.rules.sgd import SGD

__getattr__ = pickled_here("LARSIpuOptimizer")


@dataclass(frozen=True)
class LARS(SGD):
    """SGD whose learning rate is scaled per weight by a trust ratio, as MLPerf defines it."""

    weight_decay: float = 0.0
    eeta: float = 0.001
    epsilon: float = 0.0
    #: Patterns for the names of weights that are not decayed.
    exclude_from_weight_decay: Sequence[str] = ()
    #: The same, for those that get neither ratio nor decay. None stands for all vectors.
    exclude_from_layer_adaptation: Sequence[str] | None = None

    parsers: ClassVar = {
        **SGD.parsers,
        **dict.fromkeys(("weight_decay", "eeta", "epsilon"), number()),
    }

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> Change:
        name, weight, gradient = parameter[:3]
        excluded = self.exclude_from_layer_adaptation
        if weight.shape.rank < 2 if excluded is None else _matches(excluded, name):
            return super().step(parameter, learning_rate)
        decay = 0.0 if _matches(self.exclude_from_weight_decay, name) else self.weight_decay
        weight_norm, gradient_norm = tf.norm(weight), tf.norm(gradient)
        # An IPU may trap a division by zero, even one whose result is dropped.
        defined = tf.minimum(weight_norm, gradient_norm) > 0
        divisor = gradient_norm + decay * weight_norm + self.epsilon
        trust_ratio = self.eeta * weight_norm / tf.where(defined, divisor, 1.0)
        learning_rate *= tf.where(defined, trust_ratio, 1.0)
        return super().step(parameter._replace(gradient=gradient + decay * weight), learning_rate)


def _matches(patterns: Sequence[str], path: str) -> bool:
    # Keras 3 may put the model's name in front of the layer's.
    names = path, "/".join(path.split("/")[-2:])
    return any(re.search(pattern, name) for pattern in patterns for name in names)
