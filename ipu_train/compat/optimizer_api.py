"""One name for each thing that the optimizers of Keras 2.6 and Keras 3 do differently."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ipu_train.compat.backends import Variable, backend
from ipu_train.compat.common import KERAS_3, keras
from ipu_train.lazy import tf

if TYPE_CHECKING or KERAS_3:
    from ipu_train.compat.keras3_optimizers import Keras3PenaltyHooks as PenaltyHooks
    from ipu_train.compat.keras3_optimizers import Keras3RuleHooks as RuleHooks
    from ipu_train.compat.keras3_optimizers import Keras3WrapperHooks as WrapperHooks
else:
    from ipu_train.compat.keras2_optimizers import Keras2PenaltyHooks as PenaltyHooks
    from ipu_train.compat.keras2_optimizers import Keras2RuleHooks as RuleHooks  # noqa: F401
    from ipu_train.compat.keras2_optimizers import Keras2WrapperHooks as WrapperHooks

# The attributes in which Keras keeps track of an optimizer's variables.
_BOOKKEEPING = (
    "built _lock _tracked _variables _learning_rate _var_to_optimizer_idx _trainable_variables "
    "_trainable_variables_indices _weight_decay_by_var_key _inner_optimizers _optimizer_map "
    "_update_uid loss_scale_factor"
    if KERAS_3
    else "_hyper _hypers_created _slots _slot_names _weights _iterations _update_uid _clipnorm_fn "
    "_deferred_slot_restorations _distribution_strategy _global_clipnorm_fn _clipvalue_fn "
    "_is_wrapped_by_loss_scale_optimizer"
).split()


def live_config(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    """Returns the config, but with a schedule as the object itself, which may have no config.

    A `MultiOptimizer`'s parts stay themselves too, as programs set their learning rates.
    """
    if is_several(optimizer):
        own = {name: getattr(optimizer, name) for name in ("loss_scale_factor", "name")}
        return {"optimizer_map": optimizer._optimizer_map, **own}
    holder = vars(optimizer) if KERAS_3 else optimizer._hyper
    key = "_learning_rate" if KERAS_3 else "learning_rate"
    schedule = holder.get(key)
    if not callable(schedule):
        return optimizer.get_config()
    holder[key] = 0.0
    try:
        return {**optimizer.get_config(), "learning_rate": schedule}
    finally:
        holder[key] = schedule


def from_live_config(
    kind: type[keras.optimizers.Optimizer], config: dict[str, object]
) -> keras.optimizers.Optimizer:
    return kind(**config) if "optimizer_map" in config else kind.from_config(config)


def settings_outside_config(optimizer: keras.optimizers.Optimizer) -> dict[str, object]:
    """Returns the optimizer's attributes, less Keras's bookkeeping."""
    own = {k: v for k, v in vars(optimizer).items() if k not in _BOOKKEEPING and "_self_" not in k}
    for name in () if KERAS_3 else optimizer._hyper.keys() - live_config(optimizer).keys():
        value = optimizer._hyper[name]
        own[name] = value.numpy().tolist() if isinstance(value, tf.Variable) else value
    return own


def base_variables(optimizer: keras.optimizers.Optimizer) -> list[Variable]:
    """Returns the optimizer's state, less what our wrappers add."""
    if not KERAS_3:
        optimizer.iterations  # noqa: B018 (it is made on first use)
    if isinstance(optimizer, WrapperHooks):
        return optimizer.base_state()
    return list(optimizer.variables if KERAS_3 else optimizer.weights)


def trained_keys(optimizer: keras.optimizers.Optimizer) -> list[str]:
    """Returns the keys of the variables that the optimizer has state for, in order."""
    return list(map(backend.key, optimizer._trainable_variables) if KERAS_3 else optimizer._slots)


def averages(optimizer: keras.optimizers.Optimizer) -> list[tuple[Variable, Variable]]:
    """Returns each moving average that Keras 3's `use_ema` keeps, with its weight."""
    kept = getattr(optimizer, "_model_variables_moving_average", ())
    weights = getattr(optimizer, "_trainable_variables", ())
    return [pair for pair in zip(kept, weights) if pair[0] is not None]


def is_several(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether it hands each variable to one of several optimizers."""
    return KERAS_3 and isinstance(optimizer, keras.optimizers.MultiOptimizer)


def with_penalty_hooks(optimizer_class: type) -> tuple[type, ...]:
    """Returns base classes, in the order that lets an update rule see the penalized gradients."""
    return (PenaltyHooks, optimizer_class) if KERAS_3 else (optimizer_class, PenaltyHooks)
