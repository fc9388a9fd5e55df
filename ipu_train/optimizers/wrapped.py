"""The one subclass behind every wrapper, and how it is saved, loaded and pickled."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, Sequence

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import (
    Array,
    all_layers,
    backend,
    keras,
    model_being_loaded,
    ops,
    optimizer_api,
)
from ipu_train.compat.common import TWO_LOSS_SCALES, inert_loss_scale_optimizer
from ipu_train.optimizers import stateless
from ipu_train.optimizers.classes import CustomObjects, check_optimizer_class, optimizer_class_named
from ipu_train.optimizers.l2 import L2Regularized, add_l2_regularization
from ipu_train.optimizers.loss_scale import DYNAMIC, initial_scale
from ipu_train.optimizers.options import UpdateOptions
from ipu_train.optimizers.snapshot import CONFIG_KEY, Snapshot
from ipu_train.optimizers.weight_update import WeightUpdate

# Saved files name every wrapped class by this.
_SAVED_CLASS_NAME = "IpuTrainOptimizer"
_InertLossScaleOptimizer = inert_loss_scale_optimizer()


class WrappedOptimizer(optimizer_api.WrapperHooks):
    """What every wrapped class adds to its base."""

    _base: type
    _options: UpdateOptions
    _model_is_float16: bool

    def __init__(self, *args: object, **kwargs: object) -> None:
        if kwargs.get("loss_scale_factor"):
            raise ValueError(TWO_LOSS_SCALES.format(other="loss_scale_factor"))
        if kwargs.get("gradient_accumulation_steps"):
            raise ValueError(
                "Keras's gradient_accumulation_steps cannot be combined with these wrappers. "
                "Remove it, set the count in the BatchConfig, and use prepare, wrap_optimizer or "
                "add_gradient_accumulation_to_optimizer."
            )
        super().__init__(*args, **kwargs)
        options = self._options
        if optimizer_api.is_several(self) and backend.replicas_in_sync() > 1:
            raise ValueError(
                "A MultiOptimizer would sum the gradients over replicas a second time. Prepare "
                "each of its optimizers, and apply them in a training step of your own."
            )
        float16 = keras.mixed_precision.global_policy().compute_dtype == "float16"
        if options.loss_scale is None and (float16 or self._model_is_float16):
            options = dataclasses.replace(options, loss_scale=DYNAMIC)
        self.weight_update = WeightUpdate(self, options)

    @staticmethod
    def trained_model() -> keras.Model | None:
        """Returns the model that the class was made for, if there was one."""
        return None

    def __getattr__(self, name: str) -> object:
        # For code that unwraps any LossScaleOptimizer. Keras's loader would follow a property.
        if name == "inner_optimizer":
            return self
        return getattr(super(), "__getattr__", self.__getattribute__)(name)

    def scale_loss(self, loss: Array) -> Array:
        """Returns the loss to take gradients of."""
        return self.weight_update.scale_loss(loss)

    def flush(self) -> None:
        """Applies the micro-batches that are waiting, if any, as one smaller update.

        Call it outside any compiled step and `strategy.run`, such as after `fit`.
        """
        self.weight_update.flush()

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Array],
        grads: Sequence[Array],
        trainable_variables: Sequence[Array],
        non_trainable_variables: Sequence[Array] | None = None,
    ) -> tuple[list[Array], ...]:
        """On JAX, takes one micro-batch. Returns the trainable variables, then the optimizer's.

        Given the prepared model's `non_trainable_variables`, as its forward pass returned them, it
        returns those as a third list. A model with batch norms needs this.
        """
        if not backend.is_stateless:
            raise ValueError("stateless_apply is for the JAX backend. Call apply instead.")
        if not self.built:
            raise ValueError("Call optimizer.build(model.trainable_variables) first.")
        groups = [
            (self.weight_update.variables, trainable_variables),
            (self.variables, optimizer_variables),
        ]
        if non_trainable_variables is not None:
            model = self.trained_model()
            if model is None:
                raise ValueError("Only an optimizer from prepare takes non_trainable_variables.")
            groups.append((model.non_trainable_variables, non_trainable_variables))
        return stateless.run_on(lambda: self.apply(grads), *groups)

    @property
    def loss_scale(self) -> Array:
        """The current scale; 1 without loss scaling."""
        state = self.weight_update.loss_scale
        initial = initial_scale(self.weight_update.options.loss_scale)
        return ops.copy(backend.read(state.scale)) if state else ops.cast(initial, "float32")

    @property
    def skipped_updates(self) -> Array:
        """How many updates were skipped for gradients or moments that were not finite."""
        state = self.weight_update.loss_scale
        if state is None:
            return ops.zeros((), backend.widest_integer)
        return ops.copy(backend.read(state.skipped_updates))

    def get_config(self) -> dict[str, object]:
        options = dataclasses.asdict(self.weight_update.options)
        if options["batch"]:
            del options["batch"]["global_batch_size"]
        if options["prepared_model"] is None:
            del options["prepared_model"], options["needs_model"]
        options["base"] = keras.utils.get_registered_name(self._base)
        return {**super().get_config(), CONFIG_KEY: options}

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: CustomObjects = None
    ) -> WrappedOptimizer:
        config = dict(config)
        if CONFIG_KEY not in config:
            with keras.utils.custom_object_scope(custom_objects or {}):
                return super().from_config(config)
        options = dict(config.pop(CONFIG_KEY))
        name = options.pop("base")
        base = getattr(cls, "_base", None) or optimizer_class_named(name, custom_objects)
        if base is L2Regularized:
            base = L2Regularized.class_of(config, custom_objects)
        batch = options.pop("batch")
        if batch:
            options["batch"] = BatchConfig(**batch)
        model = cls.trained_model() or _loaded_model(options.get("prepared_model"))
        return wrapped_class(base, model, **options).from_config(config, custom_objects)

    def __reduce__(self) -> tuple[object, ...]:
        base = self._base
        recipe: tuple[type, float | None] = (base, None)
        if issubclass(base, L2Regularized):
            recipe = (base._unregularized, base.l2_regularization)
        return _unpickled, (*recipe, self.weight_update.options, Snapshot.of(self))


keras.utils.get_custom_objects()[_SAVED_CLASS_NAME] = WrappedOptimizer


def _unpickled(
    base: type, l2: float | None, options: UpdateOptions, snapshot: Snapshot
) -> WrappedOptimizer:
    base = base if l2 is None else add_l2_regularization(base, l2)
    return snapshot.restore(wrapped_class(base, **vars(options)))


def _loaded_model(name: str | None) -> keras.Model | None:
    """Returns the model that Keras is loading, or the part of it that was prepared."""
    model = model_being_loaded()
    parts = [] if model is None else all_layers(model)
    return next((part for part in parts if part.name == name), model)


def wrapped_class(
    optimizer_class: type,
    model: keras.Model | None = None,
    model_is_float16: bool = False,
    **changes: Any,
) -> type[WrappedOptimizer]:
    """Returns a subclass with these `UpdateOptions` changed, for `model` if one is given."""
    check_optimizer_class(optimizer_class)
    if issubclass(optimizer_class, WrappedOptimizer):
        bases: tuple[type, ...] = (optimizer_class,)
        base, options = optimizer_class._base, optimizer_class._options
        model_is_float16 |= optimizer_class._model_is_float16
    elif issubclass(optimizer_class, keras.mixed_precision.LossScaleOptimizer):
        raise ValueError(
            TWO_LOSS_SCALES.format(other="Keras's LossScaleOptimizer")
            + " If compile has added it for mixed_float16, pass its inner_optimizer."
        )
    else:
        optimizer_class = backend.implementation_of(optimizer_class)
        bases = (WrappedOptimizer, optimizer_class, _InertLossScaleOptimizer)
        base, options = optimizer_class, UpdateOptions()
    if options.batch not in (None, changes.get("batch") or options.batch):
        raise ValueError(
            f"The wrappers got different batches, {options.batch} and {changes['batch']}. "
            "Pass the same BatchConfig to each."
        )
    attributes = {
        "__module__": __name__,
        "_base": base,
        "_options": dataclasses.replace(options, **changes),
        "_model_is_float16": model_is_float16,
    }
    if model is not None:
        attributes["trained_model"] = staticmethod(weakref.ref(model))
    return type(_SAVED_CLASS_NAME, bases, attributes)
