"""The Keras optimizer that applies an `UpdateRule`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence, Union

import tensorflow as tf

from ipu_train.compat import GradientPairs, Variable, backend, keras, keras_api, optimizer_api
from ipu_train.optimizers import float16
from ipu_train.optimizers.penalties import L1L2Avg
from ipu_train.optimizers.rules import RULES
from ipu_train.optimizers.rules.base import AVERAGE, Parameter, UpdateRule

LearningRate = Union[float, keras.optimizers.schedules.LearningRateSchedule]
#: Gives the same values as some tensors of one shape, by a quicker way.
Fusion = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]
_SETTINGS = "l2 decoupled_decay rounding saturate seed kernel_penalty weight_ema".split()


class _WeightState(NamedTuple):
    number: int
    name: str
    slots: list[tf.Variable]


class _Untracked:
    """A plain object, so that Keras neither tracks the slots a second time nor saves the rest."""

    def __init__(self) -> None:
        self.states: dict[str, _WeightState] = {}
        self.hidden_kernels: set[str] = set()
        self.rate_factors: dict[str, float] = {}
        self.overall: tf.Tensor | None = None
        self.fusion: Fusion = list


class RuleOptimizer(optimizer_api.RuleHooks):
    """Steps each weight by `rule`, in float32, and adds what all rules share.

    `l2` adds `l2 * w` to each gradient, and `decoupled_decay` takes that times the learning rate
    off each weight. `kernel_penalty` holds the arguments of an `L1L2Avg` on each kernel.
    `rounding` keeps weights at float16 values: `nearest`, `stochastic` (from `seed`), or `device`,
    a plain cast that an IPU rounds as it is configured to. With a `weight_ema` above 0, each weight
    has one more slot: its moving average at that decay, which starts from its initial value.
    """

    def __init__(
        self,
        rule: UpdateRule,
        learning_rate: LearningRate,
        l2: float = 0.0,
        decoupled_decay: float = 0.0,
        rounding: str | None = None,
        saturate: bool = True,
        seed: int = 0,
        kernel_penalty: Mapping[str, float] | None = None,
        weight_ema: float = 0.0,
        **kwargs: object,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.rule = rule
        self.needs_roles = rule.needs_roles
        self.l2 = l2
        self.decoupled_decay = decoupled_decay
        self.rounding = rounding
        self.saturate = saturate
        self.seed = seed
        self.kernel_penalty = kernel_penalty and dict(kernel_penalty)
        self.weight_ema = weight_ema
        self._untracked = _Untracked()

    @property
    def all_slot_names(self) -> tuple[str, ...]:
        return (*self.rule.slot_names, AVERAGE) if self.weight_ema else self.rule.slot_names

    def set_hidden_kernels(self, variables: Sequence[Variable]) -> None:
        """Names the weights that mix the channels of a layer other than the head."""
        self._untracked.hidden_kernels = set(map(backend.key, variables))

    def set_rate_factors(self, factors: Iterable[tuple[Variable, float]]) -> None:
        """Sets what the learning rate is multiplied by for each of these weights."""
        self._untracked.rate_factors = {backend.key(x): factor for x, factor in factors}

    def set_fusion(self, fusion: Fusion) -> None:
        """Has each weight and its slots pass through `fusion` before they are written."""
        self._untracked.fusion = fusion

    def create_slots(self, variables: Sequence[Variable]) -> None:
        states = self._untracked.states
        for variable in variables:
            key = backend.key(variable)
            number = len(states)
            if key not in states:
                slots = [
                    self.add_float32_slot(f"{name}_{number}", variable.shape)
                    for name in self.all_slot_names
                ]
                states[key] = _WeightState(number, keras_api.variable_path(variable), slots)

    def slots_of(self, variable: Variable) -> dict[str, tf.Variable]:
        """Returns a variable's slots by name. One that is not trained has none."""
        state = self._untracked.states.get(backend.key(variable))
        return dict(zip(self.all_slot_names, state.slots)) if state else {}

    def before_update(self, pairs: GradientPairs) -> None:
        """Shows the rule all reduced and clipped gradients, ahead of the first `step`."""
        self._untracked.overall = self.rule.overall(self._parameter(v, g) for g, v in pairs)

    def update_variable(
        self, variable: tf.Variable, gradient: tf.Tensor, learning_rate: tf.Tensor
    ) -> tf.Operation:
        """Writes one weight and its slots."""
        state = self._untracked.states[backend.key(variable)]
        parameter = self._parameter(variable, gradient)._replace(overall=self._untracked.overall)
        learning_rate = tf.cast(tf.convert_to_tensor(learning_rate), tf.float32)
        learning_rate *= self._untracked.rate_factors.get(backend.key(variable), 1.0)
        change, slots = self.rule.step(parameter, learning_rate)
        if self.decoupled_decay:
            change -= learning_rate * self.decoupled_decay * parameter.weight
        weight = self._rounded(parameter.weight + change, state.number, parameter.updates)
        weight = tf.cast(weight, variable.dtype)
        if self.weight_ema:
            average = tf.where(tf.equal(parameter.updates, 0), parameter.weight, state.slots[-1])
            gap = average - tf.cast(weight, tf.float32)
            slots = [*slots, average - (1 - self.weight_ema) * gap]
        written = zip([variable, *state.slots], self._untracked.fusion([weight, *slots]))
        return tf.group([target.assign(value) for target, value in written])

    def get_config(self) -> dict[str, object]:
        own = {name: getattr(self, name) for name in _SETTINGS}
        return {**super().get_config(), **own, **self._rule_config()}

    def _rule_config(self) -> dict[str, object]:
        return asdict(self.rule)

    def _parameter(self, variable: Variable, gradient: tf.Tensor) -> Parameter:
        state = self._untracked.states[backend.key(variable)]
        weight, gradient = (
            tf.cast(tf.convert_to_tensor(x), tf.float32) for x in (variable, gradient)
        )
        if self.l2:
            gradient += self.l2 * weight
        if self.kernel_penalty and weight.shape.rank > 1:
            gradient += L1L2Avg(**self.kernel_penalty).gradient(weight)
        slots = [tf.identity(x) for x in state.slots[: len(self.rule.slot_names)]]
        updates = tf.convert_to_tensor(self.iterations)
        is_hidden = backend.key(variable) in self._untracked.hidden_kernels
        return Parameter(state.name, weight, gradient, slots, updates, is_hidden)

    def _rounded(self, weight: tf.Tensor, index: int, updates: tf.Tensor) -> tf.Tensor:
        if self.rounding == "stochastic":
            # Every replica draws the same numbers, so their weights stay equal.
            stream = tf.constant(self.seed * 2**16 + index, tf.int64)
            seed = tf.stack([stream, tf.cast(updates, tf.int64)])
            return float16.round_stochastically(weight, seed, self.saturate)
        if self.rounding == "nearest":
            return float16.round_to_nearest(weight, self.saturate)
        return tf.cast(weight, tf.float16) if self.rounding == "device" else weight


@keras.utils.register_keras_serializable("ipu_train")
class RecipeOptimizer(RuleOptimizer):
    """Applies one of `RULES`, given by its name and its fields."""

    def __init__(self, rule_name: str, fields: Mapping[str, object], **kwargs: Any) -> None:
        super().__init__(RULES[rule_name](**fields), **kwargs)
        self.rule_name = rule_name

    def _rule_config(self) -> dict[str, object]:
        return {"rule_name": self.rule_name, "fields": asdict(self.rule)}
