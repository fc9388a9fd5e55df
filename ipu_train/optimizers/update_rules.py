"""The recipes' optimizers.

Keras 2.6 has no AdamW, LARS or decoupled decay, and the generations place RMSprop's epsilon
differently. Writing each rule once makes a recipe mean the same on every device.
"""

from __future__ import annotations

from typing import Any, ClassVar, Mapping, Sequence

import tensorflow as tf

from ipu_train.compat import generation, keras
from ipu_train.optimizers import float16
from ipu_train.optimizers.penalties import L1L2Avg

Slots = Sequence[tf.Tensor]


class _Untracked:
    """A plain object, so that Keras neither tracks the slots a second time nor saves the rest."""

    divisor: tf.Tensor

    def __init__(self) -> None:
        self.slots: dict[str, tuple[int, list[tf.Variable]]] = {}


class UpdateRule(generation.RuleHooks):
    """An optimizer given by `step`, a pure function in float32.

    `l2` adds `l2 * w` to each gradient, and `decoupled_decay` takes `rate * decay * w` off each
    weight. `kernel_penalty` holds the arguments of an `L1L2Avg` on all weights but vectors.
    `rounding` keeps weights at float16 values: `nearest`, `stochastic` (from `seed`), or `device`,
    a plain cast that an IPU rounds as it is configured to.
    """

    defaults: ClassVar[dict[str, Any]]
    slot_names: tuple[str, ...]

    def __init__(
        self,
        learning_rate: Any = 0.01,
        l2: float = 0.0,
        decoupled_decay: float = 0.0,
        rounding: str | None = None,
        saturate: bool = True,
        seed: int = 0,
        kernel_penalty: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        own = {name: kwargs.pop(name, default) for name, default in self.defaults.items()}
        super().__init__(learning_rate=learning_rate, **kwargs)
        shared = {
            "l2": l2,
            "decoupled_decay": decoupled_decay,
            "rounding": rounding,
            "saturate": saturate,
            "seed": seed,
            "kernel_penalty": kernel_penalty and dict(kernel_penalty),
        }
        self._settings = {**shared, **own}
        self._untracked = _Untracked()

    def step(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor
    ) -> tuple[tf.Tensor, Slots]:
        """What to add to the weight, and the new slots."""
        raise NotImplementedError

    def survey(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Sees all reduced and clipped gradients, with their variables, before the first `step`."""

    def create_slots(self, variables: Sequence[Any]) -> None:
        table = self._untracked.slots
        for variable in variables:
            key, index = generation.variable_key(variable), len(table)
            if key not in table:
                names = [f"{name}_{index}" for name in self.slot_names]
                table[key] = index, [self.add_float32_slot(name, variable.shape) for name in names]

    def slots_of(self, variable: Any) -> dict[str, tf.Variable]:
        """Empty for a variable that is not trained."""
        _, slots = self._untracked.slots.get(generation.variable_key(variable), (0, []))
        return dict(zip(self.slot_names, slots))

    def update_variable(self, variable: tf.Variable, gradient: Any, rate: Any) -> tf.Operation:
        index, slots = self._untracked.slots[generation.variable_key(variable)]
        weight, gradient, old_slots = self._operands(variable, gradient)
        rate = tf.cast(tf.convert_to_tensor(rate), tf.float32)
        change, new_slots = self.step(weight, gradient, old_slots, rate)
        if self._settings["decoupled_decay"]:
            change -= rate * self._settings["decoupled_decay"] * weight
        weight = tf.cast(self._rounded(weight + change, index), variable.dtype)
        return tf.group([x.assign(new) for x, new in zip([variable, *slots], [weight, *new_slots])])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._settings}

    def _operands(self, variable: tf.Variable, gradient: Any) -> tuple[tf.Tensor, tf.Tensor, Slots]:
        """The weight, its gradient with the penalties', and its slots, all in float32."""
        weight, gradient = (
            tf.cast(tf.convert_to_tensor(x), tf.float32) for x in (variable, gradient)
        )
        if self._settings["l2"]:
            gradient += self._settings["l2"] * weight
        if self._settings["kernel_penalty"] and weight.shape.rank > 1:
            gradient += L1L2Avg(**self._settings["kernel_penalty"]).gradient(weight)
        return weight, gradient, [tf.identity(x) for x in self.slots_of(variable).values()]

    def _rounded(self, weight: tf.Tensor, index: int) -> tf.Tensor:
        rounding, saturate = self._settings["rounding"], self._settings["saturate"]
        if rounding == "stochastic":
            # Every replica draws the same numbers, so their weights stay equal.
            stream = tf.constant(self._settings["seed"] * 2**16 + index, tf.int64)
            seed = tf.stack([stream, tf.cast(self.step_count(), tf.int64)])
            return float16.round_stochastically(weight, seed, saturate)
        if rounding == "nearest":
            return float16.round_to_nearest(weight, saturate)
        return tf.cast(weight, tf.float16) if rounding == "device" else weight


@keras.utils.register_keras_serializable("ipu_train")
class SGD(UpdateRule):
    """`v = momentum * v - rate * g`, then `w += v`; Nesterov's looks one step further ahead."""

    defaults: ClassVar = {"momentum": 0.0, "nesterov": False}

    @property
    def slot_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("velocity",) if self._settings["momentum"] else ()

    def step(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor
    ) -> tuple[tf.Tensor, Slots]:
        descent = -rate * gradient
        if not slots:
            return descent, ()
        momentum = self._settings["momentum"]
        velocity = momentum * slots[0] + descent
        change = momentum * velocity + descent if self._settings["nesterov"] else velocity
        return change, [velocity]


@keras.utils.register_keras_serializable("ipu_train")
class LARS(SGD):
    """SGD whose rate is scaled per weight by a trust ratio, as MLPerf defines it.

    Vectors (gamma, beta and biases) get neither the ratio nor `lars_decay`.
    """

    defaults: ClassVar = {**SGD.defaults, "lars_decay": 0.0, "eeta": 0.001, "epsilon": 0.0}

    def step(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor
    ) -> tuple[tf.Tensor, Slots]:
        if weight.shape.rank > 1:
            decay, eeta, epsilon = (self._settings[x] for x in ("lars_decay", "eeta", "epsilon"))
            weight_norm, gradient_norm = tf.norm(weight), tf.norm(gradient)
            # An IPU may trap a division by zero, even one whose result is dropped.
            defined = tf.minimum(weight_norm, gradient_norm) > 0
            divisor = tf.where(defined, gradient_norm + decay * weight_norm + epsilon, 1.0)
            rate *= tf.where(defined, eeta * weight_norm / divisor, 1.0)
            gradient += decay * weight
        return super().step(weight, gradient, slots, rate)


@keras.utils.register_keras_serializable("ipu_train")
class AdamW(UpdateRule):
    """Adam as Keras computes it; `decoupled_decay` makes it AdamW."""

    defaults: ClassVar = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}
    slot_names = ("mean", "mean_square")

    def step(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor
    ) -> tuple[tf.Tensor, Slots]:
        beta_1, beta_2, epsilon = (self._settings[x] for x in ("beta_1", "beta_2", "epsilon"))
        count = tf.cast(self.step_count() + 1, tf.float32)
        mean = beta_1 * slots[0] + (1 - beta_1) * gradient
        mean_square = beta_2 * slots[1] + (1 - beta_2) * tf.square(gradient)
        rate *= tf.sqrt(1 - beta_2**count) / (1 - beta_1**count)
        change = -rate * tf.math.divide_no_nan(mean, tf.sqrt(mean_square) + epsilon)
        return change, [mean, mean_square]


@keras.utils.register_keras_serializable("ipu_train")
class RMSprop(UpdateRule):
    """`v = momentum * v - rate * g / sqrt(mean_square + epsilon)`, then `w += v`."""

    defaults: ClassVar = {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7}
    slot_names = ("velocity", "mean_square")

    def step(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Slots, rate: tf.Tensor
    ) -> tuple[tf.Tensor, Slots]:
        rho, momentum, epsilon = (self._settings[x] for x in ("rho", "momentum", "epsilon"))
        mean_square = rho * slots[1] + (1 - rho) * tf.square(gradient)
        descent = -rate * tf.math.divide_no_nan(gradient, tf.sqrt(mean_square + epsilon))
        velocity = momentum * slots[0] + descent
        return velocity, [velocity, mean_square]
