"""Hooks on a model's `call`, `train_step` and `fit`, for what gradients cannot tell."""

from __future__ import annotations

import inspect
import warnings
import weakref
from typing import Any, Callable

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import (
    Array,
    all_layers,
    backend,
    forget_traces,
    is_keras_own,
    keras,
    keras_api,
    ops,
    override,
    tree,
)
from ipu_train.compat.overriding import Args, Kwargs, Method
from ipu_train.normalization import in_place
from ipu_train.normalization.recording import Recorder, recorder_of
from ipu_train.optimizers import review, stateless
from ipu_train.optimizers.counting import ExampleCounter
from ipu_train.optimizers.originals import check_originals

_ATTRIBUTE = "_training_hooks"
# The gradients of a sum, or of an unreduced loss, are already in proportion to the examples.
_SUMMED = ("sum", "none", None)
_TOO_LATE = (
    "Layer {!r} was made during the training step, too late for its statistics to be deferred. "
    "Call the model once before ipu_train.prepare."
)


class ModelHooks:
    """Tracks a model's batch norms, the size of its latest micro-batch, and when `fit` ends."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._reviews: weakref.WeakSet[review.FitReview] = weakref.WeakSet()
        self._records_moments = False
        self._pools = False
        #: The momentum and batch of the optimizer that it was last given.
        self._momentum: float | None = None
        self._batch = BatchConfig(gradient_accumulation_count=1)
        self.is_fitting = False
        #: False from a step's first call of the model until it calls a compiled loss that is a sum.
        self.uses_compiled_loss = True
        #: Whether this step has penalties that would add up over the micro-batches of such a sum.
        self.has_unshared_penalties = False
        #: Whether the shared penalties include some that a call made, as from its activations.
        self.shares_call_penalties = False
        self._followed_losses: weakref.WeakSet[keras.losses.Loss] = weakref.WeakSet()
        #: The optimizers that `prepare` was given, and has made others from.
        self.superseded: weakref.WeakSet[keras.optimizers.Optimizer] = weakref.WeakSet()
        self._seen: weakref.WeakSet[keras.layers.Layer] = weakref.WeakSet()
        self.examples = ExampleCounter(model)
        vars(model)[_ATTRIBUTE] = self
        override(model, "call", _call)
        if isinstance(model, keras.Model):
            override(model, "train_step", _stateless_step if backend.is_stateless else _train_step)
            override(model, "fit", _fit)
            # Keras 2.6 has none, and what a model's own does is not known.
            stock = getattr(keras.Model, "compute_loss", None)
            if stock and type(model).compute_loss is stock:
                override(model, "compute_loss", _compute_loss)

    @classmethod
    def of(cls, model: keras.Model) -> ModelHooks:
        return vars(model).get(_ATTRIBUTE) or cls(model)

    def register(self, fit_review: review.FitReview) -> None:
        """Registers an optimizer. Once one has several micro-batches an update, the model pools."""
        self._reviews.add(fit_review)
        self._momentum = fit_review.options.bn_momentum
        self._batch = fit_review.batch
        self._pools |= self._batch.num_micro_batches_per_weight_update > 1
        if fit_review.options.prepared_model is not None:
            self._records_moments = True
            for layer in all_layers(self.model):
                forget_traces(layer)
        if self._pools:
            self.examples.start()
        self.configure_layers()

    @backend.untraced
    def configure_layers(self) -> None:
        """Gives the layers this model's settings, as a part of it may have been prepared too."""
        if self._records_moments:
            for recorder in self.find_batch_norms():
                self._configure(recorder)

    @backend.untraced
    def find_batch_norms(self, warn_of_new: bool = False) -> list[Recorder]:
        """Returns the recorders of the built batch norms. In a prepared model, new ones get one."""
        layers = all_layers(self.model)
        for layer in layers:
            if self._records_moments and layer not in self._seen:
                self._seen.add(layer)
                self._register_layer(layer, warn_of_new)
        recorders = [recorder for recorder in map(recorder_of, layers) if recorder]
        may_build = not keras_api.calls_leave_no_trace()
        if self._records_moments:
            for recorder in recorders:
                recorder.pools |= self._pools
                if recorder.layer.built and may_build:
                    recorder.build()
        return [recorder for recorder in recorders if recorder.layer.built]

    def weight(self, batch: BatchConfig) -> Array:
        """Returns how much this replica's latest gradients count: 1 for a whole micro-batch."""
        self.examples.end_step()
        is_alone = batch.num_micro_batches_per_weight_update == 1
        if is_alone or has_summed_loss(self.model, batch):
            return 1.0
        return self.examples.share(batch)

    def shares_penalties(self) -> bool:
        """Whether each micro-batch of the compiled loss takes only its share of the penalties."""
        return self._batch.gradient_accumulation_count > 1 and "sum" in _reductions(self.model)

    def with_penalties_shared(self, loss: Array) -> Array:
        """Returns the loss, with the penalties' gradient split over micro-batches that add up."""
        batch = self._batch
        model = self.model
        self.has_unshared_penalties = False
        if not self.shares_penalties():
            return loss
        penalties = model.losses
        self.shares_call_penalties = len(penalties) > len(keras_api.weight_penalties(model))
        # Keras has divided them by the number of replicas.
        excess = (1 - 1 / batch.gradient_accumulation_count) / backend.replicas_in_sync()
        for penalty in penalties:
            penalty = ops.sum(ops.cast(penalty, loss.dtype))
            loss = loss - excess * (penalty - ops.stop_gradient(penalty))
        return loss

    def _register_layer(self, layer: keras.layers.Layer, is_late: bool) -> None:
        if in_place.can_defer(layer):
            if recorder_of(layer) is None:
                self._configure(in_place.start_recording(layer))
                if is_late:
                    warnings.warn(_TOO_LATE.format(layer.name), stacklevel=2)
        elif in_place.is_batch_norm(layer):
            in_place.warn_unpooled(layer, "has renorm=True")
        elif backend.wraps_batch_norm(layer):
            in_place.warn_unpooled(layer, "wraps a batch norm that is not Keras's")
        elif not (layer.built or layer is self.model or is_keras_own(type(layer))):
            self._look_again_once_built(layer)

    def _configure(self, recorder: Recorder) -> None:
        recorder.momentum = self._momentum
        recorder.replicas = backend.replicas_per_call(self._batch)

    def _look_again_once_built(self, layer: keras.layers.Layer) -> None:
        """Looks for batch norms again at the layer's first call, as its `build` may make some."""

        def first_call(_: object, call: Method, args: Args, kwargs: Kwargs) -> object:
            self.find_batch_norms()
            if layer.built:
                undo()
            return call(*args, **kwargs)

        undo = override(layer, "call", first_call)

    @backend.untraced
    def _note_call(self, args: Args, kwargs: Kwargs) -> bool:
        """Returns whether the call is the first of a training step."""
        self.find_batch_norms()
        starts_step = self.examples.note_call(args, kwargs)
        if starts_step:
            self._follow_compiled_losses()
        return starts_step

    def _follow_compiled_losses(self) -> None:
        """Notes whether this step calls a compiled sum, as a loop may train by another loss."""

        def note_use(_: object, call: Method, args: Args, kwargs: Kwargs) -> object:
            self.uses_compiled_loss = True
            return call(*args, **kwargs)

        self.uses_compiled_loss = False
        for loss in tree.flatten(getattr(self.model, "loss", None)):
            if getattr(loss, "reduction", "mean") in _SUMMED and loss not in self._followed_losses:
                self._followed_losses.add(loss)
                override(loss, "call", note_use)


def has_summed_loss(model: keras.Model | None, batch: BatchConfig) -> bool:
    """Whether it trains by compiled losses that are sums over the examples, and not means."""
    if model is not None and not getattr(vars(model).get(_ATTRIBUTE), "uses_compiled_loss", True):
        return False
    summed = {reduction in _SUMMED for reduction in _reductions(model)}
    if len(summed) > 1 and batch.gradient_accumulation_count > 1:
        raise ValueError(
            "The model is compiled with one loss that is a sum over examples and another that is "
            "a mean, so its micro-batches can be neither added nor averaged. Give all the same "
            "reduction, and balance them with loss_weights."
        )
    return summed == {True}


def _reductions(model: keras.Model | None) -> list[str | None]:
    losses = tree.flatten(getattr(model, "loss", None))
    return [getattr(loss, "reduction", "mean") for loss in losses if loss is not None]


def _call(model: keras.Model, call: Method, args: Args, kwargs: Kwargs) -> object:
    hooks = ModelHooks.of(model)
    starts_step = hooks._note_call(args, kwargs)
    with hooks.examples.ignoring_parts():
        outputs = call(*args, **kwargs)
    if starts_step and any(reduction in _SUMMED for reduction in _reductions(model)):
        hooks.has_unshared_penalties = bool(model.losses)
    return outputs


def _train_step(model: keras.Model, train_step: Method, args: Args, kwargs: Kwargs) -> object:
    hooks = ModelHooks.of(model)
    hooks.configure_layers()
    hooks.examples.note_step((args, kwargs))
    with hooks.examples.ignoring_parts():
        return train_step(*args, **kwargs)


def _stateless_step(
    model: keras.Model, train_step: Callable[..., Any], args: Args, kwargs: Kwargs
) -> object:
    hooks = ModelHooks.of(model)
    hooks.configure_layers()
    state, data = inspect.signature(train_step).bind(*args, **kwargs).args
    (non_trainable,) = stateless.run_on(
        lambda: hooks.examples.note_step(data),
        (model.non_trainable_variables, state[1]),
    )
    state = (state[0], non_trainable, state[2], state[3])
    update = getattr(model.optimizer, "weight_update", None)
    if update and update.review in hooks._reviews:
        return stateless.step_with_update(model, train_step, state, data)
    return stateless.step_with_plain_optimizer(
        model, hooks.find_batch_norms(), train_step, state, data
    )


def _compute_loss(model: keras.Model, compute_loss: Method, args: Args, kwargs: Kwargs) -> object:
    hooks = ModelHooks.of(model)
    hooks.examples.note_loss(*args, **kwargs)
    return hooks.with_penalties_shared(compute_loss(*args, **kwargs))


def _fit(model: keras.Model, fit: Method, args: Args, kwargs: Kwargs) -> object:
    check_originals(model)
    hooks = ModelHooks.of(model)
    review.review_optimizer(getattr(model, "optimizer", None), hooks.superseded)
    reviews = list(hooks._reviews)
    norms = [layer for layer in all_layers(model) if recorder_of(layer) and layer.trainable]
    for each in reviews:
        each.start(norms)
    given = inspect.signature(fit).bind(*args, **kwargs)
    review.add_schedule_check(getattr(model, "optimizer", None), given.arguments)
    hooks.examples.take_batch_sizes(hooks._batch)
    hooks.is_fitting = True
    try:
        with backend.fitting(model):
            history = fit(*given.args, **given.kwargs)
    finally:
        hooks.is_fitting = False
    sizes = hooks.examples.take_batch_sizes(hooks._batch)
    used = [each for each in reviews if each.has_advanced()]
    for each in used:
        each.finish(sizes)
    if not used:
        review.review_fit_by_another_optimizer(hooks.find_batch_norms())
    return history
