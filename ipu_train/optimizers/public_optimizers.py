"""The update rules that the library offers as Keras optimizers of their own."""

from __future__ import annotations

import math
import re
from typing import Any, Sequence

import tensorflow as tf

from ipu_train import arguments
from ipu_train.compat import keras
from ipu_train.optimizers.rule_optimizer import LearningRate, RuleOptimizer
from ipu_train.optimizers.rules.lars import LARS
from ipu_train.optimizers.rules.sign import AddSign, PowerSign

# Graphcore's class inherits these arguments, and uses none of them.
_WITHOUT_EFFECT = (
    "optimizer_compute_precisions",
    "outline_apply_gradients",
    "outline_apply_gradients_kwargs",
)


@keras.utils.register_keras_serializable("ipu_train")
class LARSIpuOptimizer(RuleOptimizer):
    """LARS with the arguments of Graphcore's class of this name. It runs on any device.

    Each weight `w` takes a momentum step along `g + weight_decay * w`, with the learning rate
    times `eeta * |w| / (|g| + weight_decay * |w| + epsilon)`. Norms and state are float32.

    Args:
        learning_rate: A number or a Keras schedule.
        momentum: The share of the velocity that each update keeps.
        weight_decay: The coefficient of `w` above.
        eeta: The trust coefficient.
        epsilon: Guards the division. 0 stands for Keras's own, 1e-7.
        name: The optimizer's name.
        exclude_from_weight_decay: Regular expressions. A weight whose name, such as
            `conv1/kernel`, holds a match is not decayed.
        exclude_from_layer_adaptation: The same, for weights that get neither ratio nor decay.
        use_nesterov: Whether the momentum is Nesterov's.
        **kwargs: Those of the installed Keras's optimizers. Keras 3 has no `decay` or
            `gradient_transformers`.

    Example:
        ipu_train.LARSIpuOptimizer(2.0, exclude_from_layer_adaptation=["beta", "gamma", "bias"])
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 0.0001,
        eeta: float = 0.001,
        epsilon: float = 0.0,
        name: str = "LARSOptimizer",
        exclude_from_weight_decay: Sequence[str] | None = None,
        exclude_from_layer_adaptation: Sequence[str] | None = None,
        use_nesterov: bool = False,
        **kwargs: Any,
    ) -> None:
        for unused in _WITHOUT_EFFECT:
            kwargs.pop(unused, None)
        learning_rate, momentum, weight_decay, eeta, epsilon = (
            float(x) if isinstance(x, tf.Tensor) else x
            for x in (kwargs.pop("lr", learning_rate), momentum, weight_decay, eeta, epsilon)
        )
        rule = LARS(
            momentum=arguments.number("momentum", momentum, most=1),
            nesterov=bool(use_nesterov),
            weight_decay=arguments.number("weight_decay", weight_decay),
            eeta=arguments.number("eeta", eeta),
            epsilon=arguments.number("epsilon", epsilon or keras.backend.epsilon()),
            exclude_from_weight_decay=_patterns(exclude_from_weight_decay),
            exclude_from_layer_adaptation=_patterns(exclude_from_layer_adaptation),
        )
        super().__init__(rule, learning_rate, name=name, **kwargs)

    def get_config(self) -> dict[str, object]:
        config = super().get_config()
        config["use_nesterov"] = config.pop("nesterov")
        return config


@keras.utils.register_keras_serializable("ipu_train")
class AddSignClip(RuleOptimizer):
    """AddSign (Bello et al., 2017), with a soft limit on the length of a step.

    With `m = mu * m + g`, the direction is `d = g * (alpha + sign(g) * sign(m))`, and the step is
    `-learning_rate * d / (1 + softplus(|d| / clip - 1))`. The norm is over all weights together.

    Args:
        learning_rate: A number or a Keras schedule.
        mu: The decay of the gradients' history `m`.
        alpha: The gain before the signs' agreement, 1 or -1, is added.
        clip: No step is longer than this times the learning rate.
        **kwargs: Those of any Keras optimizer, such as `global_clipnorm`.

    Example:
        optimizer = ipu_train.AddSignClip(learning_rate=0.1, clip=2.0)
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        mu: float = 0.9,
        alpha: float = 1.0,
        clip: float = 1.0,
        **kwargs: Any,
    ) -> None:
        mu, clip = arguments.number("mu", mu, most=1), arguments.positive("clip", clip)
        rule = AddSign(mu, arguments.number("alpha", alpha), clip)
        super().__init__(rule, learning_rate, **kwargs)


@keras.utils.register_keras_serializable("ipu_train")
class PowerSignClip(RuleOptimizer):
    """PowerSign (Bello et al., 2017), with a soft limit on the length of a step.

    With `m = mu * m + g`, the direction is `d = g * alpha ** (sign(g) * sign(m))`, and the step is
    `-learning_rate * d / (1 + softplus(|d| / clip - 1))`. The norm is over all weights together.

    Args:
        learning_rate: A number or a Keras schedule.
        mu: The decay of the gradients' history `m`.
        alpha: The gain where the signs agree. Where they differ, it is `1 / alpha`.
        clip: No step is longer than this times the learning rate.
        **kwargs: Those of any Keras optimizer, such as `global_clipnorm`.

    Example:
        optimizer = ipu_train.PowerSignClip(learning_rate=0.1, clip=2.0)
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        mu: float = 0.9,
        alpha: float = math.e,
        clip: float = 1.0,
        **kwargs: Any,
    ) -> None:
        mu, clip = arguments.number("mu", mu, most=1), arguments.positive("clip", clip)
        rule = PowerSign(mu, arguments.positive("alpha", alpha), clip)
        super().__init__(rule, learning_rate, **kwargs)


def _patterns(given: Sequence[str] | None) -> list[str]:
    """Returns the regular expressions as a list, and refuses one that does not compile."""
    patterns = [given] if isinstance(given, str) else given or ()
    return [re.compile(pattern).pattern for pattern in patterns]
