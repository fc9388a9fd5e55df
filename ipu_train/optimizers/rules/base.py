"""What every update rule shares.

Keras 2.6 has no AdamW, LARS or decoupled decay, and the generations place RMSprop's epsilon
differently. Writing each rule once makes a recipe mean the same on every device.
"""

from __future__ import annotations

from typing import Any, ClassVar, Iterable, Mapping, NamedTuple, Sequence

import tensorflow as tf

from ipu_train.compat import keras_api, optimizer_api
from ipu_train.optimizers import float16
from ipu_train.optimizers.penalties import L1L2Avg

Slots = Sequence[tf.Tensor]
#: The slot that holds a weight's moving average.
AVERAGE = "average"


class Parameter(NamedTuple):
    """One weight, its gradient with the penalties' terms, and its slots, all in float32.

    `is_hidden_kernel` is known only to a rule that `needs_roles`.
    """

    name: str
    weight: tf.Tensor
    gradient: tf.Tensor
    slots: Slots
    is_hidden_kernel: bool = False


class _State(NamedTuple):
    number: int
    name: str
    slots: list[tf.Variable]


class _Untracked:
    """A plain object, so that Keras neither tracks the slots a second time nor saves the rest."""

    divisor: tf.Tensor

    def __init__(self) -> None:
        self.states: dict[str, _State] = {}
        self.hidden_kernels: set[str] = set()
        self.rate_factors: dict[str, float] = {}


class UpdateRule(optimizer_api.RuleHooks):
    """An optimizer given by `step`, a pure function in float32.

    `l2` adds `l2 * w` to each gradient, and `decoupled_decay` takes that times the learning rate
    off each weight. `kernel_penalty` holds the arguments of an `L1L2Avg` on each kernel.
    `rounding` keeps weights at float16 values: `nearest`, `stochastic` (from `seed`), or `device`,
    a plain cast that an IPU rounds as it is configured to. With a `weight_ema` above 0, each weight
    has one more slot: its moving average at that decay, which starts from its initial value.
    """

    defaults: ClassVar[dict[str, Any]]
    slot_names: tuple[str, ...]
    needs_roles: ClassVar[bool] = False

    def __init__(
        self,
        learning_rate: Any = 0.01,
        l2: float = 0.0,
        decoupled_decay: float = 0.0,
        rounding: str | None = None,
        saturate: bool = True,
        seed: int = 0,
        kernel_penalty: Mapping[str, float] | None = None,
        weight_ema: float = 0.0,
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
            **({"weight_ema": weight_ema} if weight_ema else {}),
        }
        self._settings = {**shared, **own}
        self._untracked = _Untracked()

    @classmethod
    def arguments_from(cls, parameters: Mapping[str, Any], global_batch: int) -> dict[str, Any]:
        """The constructor's arguments for a recipe's `optimizer-params`."""
        return dict(parameters)

    @property
    def all_slot_names(self) -> tuple[str, ...]:
        return (*self.slot_names, *[AVERAGE] * ("weight_ema" in self._settings))

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        """What to add to the weight, and the new slots."""
        raise NotImplementedError

    def before_update(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Sees all reduced and clipped gradients, with their variables, before the first `step`."""

    def set_hidden_kernels(self, variables: Sequence[Any]) -> None:
        """The weights that mix the channels of a layer other than the head."""
        self._untracked.hidden_kernels = set(map(keras_api.variable_key, variables))

    def set_rate_factors(self, factors: Iterable[tuple[tf.Variable, float]]) -> None:
        """What the learning rate is multiplied by for each of these weights."""
        self._untracked.rate_factors = {keras_api.variable_key(x): y for x, y in factors}

    def create_slots(self, variables: Sequence[Any]) -> None:
        states = self._untracked.states
        for variable in variables:
            key, number = keras_api.variable_key(variable), len(states)
            if key not in states:
                slots = [
                    self.add_float32_slot(f"{name}_{number}", variable.shape)
                    for name in self.all_slot_names
                ]
                states[key] = _State(number, keras_api.variable_path(variable), slots)

    def slots_of(self, variable: Any) -> dict[str, tf.Variable]:
        """Empty for a variable that is not trained."""
        state = self._untracked.states.get(keras_api.variable_key(variable))
        return dict(zip(self.all_slot_names, state.slots)) if state else {}

    def update_variable(
        self, variable: tf.Variable, gradient: Any, learning_rate: Any
    ) -> tf.Operation:
        state = self._untracked.states[keras_api.variable_key(variable)]
        parameter = self._parameter(variable, gradient)
        learning_rate = tf.cast(tf.convert_to_tensor(learning_rate), tf.float32)
        learning_rate *= self._untracked.rate_factors.get(keras_api.variable_key(variable), 1.0)
        change, slots = self.step(parameter, learning_rate)
        if self._settings["decoupled_decay"]:
            change -= learning_rate * self._settings["decoupled_decay"] * parameter.weight
        weight = tf.cast(self._rounded(parameter.weight + change, state.number), variable.dtype)
        if "weight_ema" in self._settings:
            is_first = tf.equal(self.step_count(), 0)
            average = tf.where(is_first, parameter.weight, state.slots[-1])
            gap = average - tf.cast(weight, tf.float32)
            slots = [*slots, average - (1 - self._settings["weight_ema"]) * gap]
        written = zip([variable, *state.slots], [weight, *slots])
        return tf.group([target.assign(value) for target, value in written])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._settings}

    def _parameter(self, variable: tf.Variable, gradient: Any) -> Parameter:
        state = self._untracked.states[keras_api.variable_key(variable)]
        weight, gradient = (
            tf.cast(tf.convert_to_tensor(x), tf.float32) for x in (variable, gradient)
        )
        if self._settings["l2"]:
            gradient += self._settings["l2"] * weight
        if self._settings["kernel_penalty"] and weight.shape.rank > 1:
            gradient += L1L2Avg(**self._settings["kernel_penalty"]).gradient(weight)
        slots = [tf.identity(x) for x in state.slots[: len(self.slot_names)]]
        is_hidden = keras_api.variable_key(variable) in self._untracked.hidden_kernels
        return Parameter(state.name, weight, gradient, slots, is_hidden)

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
