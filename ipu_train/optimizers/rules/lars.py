"""LARS (You et al., 2017): SGD with a learning rate for each layer."""

from __future__ import annotations

import re
from typing import Any, ClassVar, Mapping, Sequence

import tensorflow as tf

from ipu_train import arguments
from ipu_train.compat import keras
from ipu_train.optimizers.rules.base import Parameter, Slots
from ipu_train.optimizers.rules.sgd import SGD

# Graphcore's class inherits these arguments, and uses none of them.
_WITHOUT_EFFECT = (
    "optimizer_compute_precisions",
    "outline_apply_gradients",
    "outline_apply_gradients_kwargs",
)


@keras.utils.register_keras_serializable("ipu_train")
class LARS(SGD):
    """SGD whose learning rate is scaled per weight by a trust ratio, as MLPerf defines it.

    Vectors (gamma, beta and biases) get neither the ratio nor `lars_decay`.
    """

    defaults: ClassVar = {**SGD.defaults, "lars_decay": 0.0, "eeta": 0.001, "epsilon": 0.0}

    @classmethod
    def arguments_from(cls, parameters: Mapping[str, Any], global_batch: int) -> dict[str, Any]:
        # Keras 3 has an argument weight_decay of its own.
        return {{"weight_decay": "lars_decay"}.get(key, key): x for key, x in parameters.items()}

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        if self._adapts(parameter):
            weight, gradient = parameter.weight, parameter.gradient
            decay, eeta = self._decay(parameter), self._settings["eeta"]
            weight_norm, gradient_norm = tf.norm(weight), tf.norm(gradient)
            # An IPU may trap a division by zero, even one whose result is dropped.
            defined = tf.minimum(weight_norm, gradient_norm) > 0
            divisor = gradient_norm + decay * weight_norm + self._settings["epsilon"]
            trust_ratio = eeta * weight_norm / tf.where(defined, divisor, 1.0)
            learning_rate *= tf.where(defined, trust_ratio, 1.0)
            parameter = parameter._replace(gradient=gradient + decay * weight)
        return super().step(parameter, learning_rate)

    def _adapts(self, parameter: Parameter) -> bool:
        return bool(parameter.weight.shape.rank > 1)

    def _decay(self, parameter: Parameter) -> float:
        return float(self._settings["lars_decay"])


@keras.utils.register_keras_serializable("ipu_train")
class LARSIpuOptimizer(LARS):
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

    defaults: ClassVar = {
        **LARS.defaults,
        "exclude_from_weight_decay": (),
        "exclude_from_layer_adaptation": (),
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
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
        super().__init__(
            learning_rate,
            momentum=arguments.number("momentum", momentum, most=1),
            lars_decay=arguments.number("weight_decay", weight_decay),
            eeta=arguments.number("eeta", eeta),
            epsilon=arguments.number("epsilon", epsilon or keras.backend.epsilon()),
            name=name,
            exclude_from_weight_decay=_patterns(exclude_from_weight_decay),
            exclude_from_layer_adaptation=_patterns(exclude_from_layer_adaptation),
            nesterov=bool(use_nesterov),
            **kwargs,
        )

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config["weight_decay"] = config.pop("lars_decay")
        config["use_nesterov"] = config.pop("nesterov")
        return config

    def _adapts(self, parameter: Parameter) -> bool:
        return not self._excludes("exclude_from_layer_adaptation", parameter)

    def _decay(self, parameter: Parameter) -> float:
        excluded = self._excludes("exclude_from_weight_decay", parameter)
        return 0.0 if excluded else super()._decay(parameter)

    def _excludes(self, setting: str, parameter: Parameter) -> bool:
        # Keras 3 may put the model's name in front of the layer's.
        names = parameter.name, "/".join(parameter.name.split("/")[-2:])
        return any(re.search(x, name) for x in self._settings[setting] for name in names)


def _patterns(given: Sequence[str] | None) -> list[str]:
    patterns = [given] if isinstance(given, str) else given or ()
    return [re.compile(pattern).pattern for pattern in patterns]
