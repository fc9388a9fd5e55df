"""Follows a model through training, for what its optimizers cannot tell from the gradients."""

from __future__ import annotations

import inspect
import warnings
import weakref
from typing import TYPE_CHECKING, Any, Callable

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import (
    Array,
    Variable,
    all_layers,
    backend,
    copies_of,
    forget_traces,
    is_keras_own,
    keras,
    keras_api,
    ops,
    override,
    tree,
)
from ipu_train.normalization import in_place
from ipu_train.normalization.recording import Recorder, recorder_of
from ipu_train.optimizers import review, stateless
from ipu_train.optimizers.originals import check_originals

if TYPE_CHECKING:
    from ipu_train.optimizers.weight_update import WeightUpdate

_ATTRIBUTE = "_training_watch"
# The gradients of a sum, or of an unreduced loss, are already in proportion to the examples.
_SUMMED = ("sum", "none", None)
_TOO_LATE = (
    "Layer {!r} was made during the training step, too late for its statistics to be deferred. "
    "Call the model once before ipu_train.prepare."
)


class Watch:
    """Knows a model's batch norms, the size of its latest micro-batch, and when `fit` ends."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._updates: weakref.WeakSet[WeightUpdate] = weakref.WeakSet()
        self._records_moments = False
        self._pools = False
        #: Those of the optimizer that it was last given.
        self._momentum: float | None = None
        self._batch = BatchConfig(gradient_accumulation_count=1)
        self.is_fitting = False
        #: False from a step's first call of the model until it calls a compiled loss that is a sum.
        self.uses_compiled_loss = True
        self._followed_losses: weakref.WeakSet[keras.losses.Loss] = weakref.WeakSet()
        #: The optimizers that `prepare` was given, and has made others from.
        self.superseded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._seen: weakref.WeakSet[keras.layers.Layer] = weakref.WeakSet()
        # The graphs whose current step has made a training call. Eager mode counts as one.
        self._training_in: weakref.WeakSet[Any] = weakref.WeakSet()
        # What the latest loss is a mean over. It is negative until that is known.
        self._divisor = backend.hidden_variable(model, "loss_divisor", (), "float32", -1)
        self._largest_step = backend.hidden_variable(model, "largest_step", (), "float32", 0)
        self._largest_call = backend.hidden_variable(model, "largest_call", (), "float32", 0)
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
    def of(cls, model: Any) -> Watch:
        return vars(model).get(_ATTRIBUTE) or cls(model)

    def serve(self, update: WeightUpdate) -> None:
        """Takes on a `WeightUpdate`. Once one has had several micro-batches, the model pools."""
        self._updates.add(update)
        self._pools |= update.batch.num_micro_batches_per_weight_update > 1
        self._momentum, self._batch = update.options.bn_momentum, update.batch
        if update.options.prepared_model is not None:
            self._records_moments = True
            for layer in all_layers(self.model):
                forget_traces(layer)
        self.take_charge()

    @backend.untraced
    def take_charge(self) -> None:
        """Gives the layers this model's settings, as a part of it may have been prepared too."""
        for recorder in self.find_batch_norms() if self._records_moments else ():
            self._configure(recorder)

    @backend.untraced
    def find_batch_norms(self, warn_of_new: bool = False) -> list[Recorder]:
        """The recorders of its built batch norms. In a prepared model, new ones get one."""
        layers = all_layers(self.model)
        for layer in layers if self._records_moments else ():
            if layer not in self._seen:
                self._seen.add(layer)
                self._meet(layer, warn_of_new)
        recorders = [recorder for recorder in map(recorder_of, layers) if recorder]
        may_build = not keras_api.calls_leave_no_trace()
        for recorder in recorders if self._records_moments else ():
            recorder.pools |= self._pools
            if recorder.layer.built and may_build:
                recorder.build()
        return [recorder for recorder in recorders if recorder.layer.built]

    def weight(self, batch: BatchConfig) -> Array:
        """How much this replica's latest gradients count. A whole micro-batch counts 1."""
        self._training_in.discard(backend.current_trace())
        is_alone = batch.num_micro_batches_per_weight_update == 1
        if is_alone or has_summed_loss(self.model, batch) or not backend.is_in_reach(self._divisor):
            return 1.0
        divisor = backend.read(self._divisor)
        whole = batch.micro_batch_size * backend.replicas_per_call(batch)
        return backend.static(ops.where(divisor < 0, 1.0, divisor / whole))

    def with_penalties_shared(self, loss: Array) -> Array:
        """The same value. If micro-batches add up, they share the penalties' gradient."""
        batch, model = self._batch, self.model
        if batch.gradient_accumulation_count == 1 or "sum" not in _reductions(model):
            return loss
        # Keras has divided them by the number of replicas.
        excess = (1 - 1 / batch.gradient_accumulation_count) / backend.replicas_in_sync()
        for penalty in model.losses:
            penalty = ops.sum(ops.cast(penalty, loss.dtype))
            loss = loss - excess * (penalty - ops.stop_gradient(penalty))
        return loss

    def _meet(self, layer: keras.layers.Layer, is_late: bool) -> None:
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

    def _look_again_once_built(self, layer: Any) -> None:
        """A layer's `build` may make batch norms, which its first call would run."""

        def first_call(layer: Any, call: Any, args: Any, kwargs: Any) -> Any:
            self.find_batch_norms()
            if layer.built:
                undo()
            return call(*args, **kwargs)

        undo = override(layer, "call", first_call)

    @backend.untraced
    def _note_call(self, args: Any, kwargs: Any) -> None:
        self.find_batch_norms()
        training, graph = kwargs.get("training"), backend.current_trace()
        # After a training call, another in the same step is for a log or a target.
        if self._may_count(training) and (training is True or graph not in self._training_in):
            if graph not in self._training_in:
                self._follow_compiled_losses()
            # On JAX this may be within `keras.remat`, from which only a constant can get out.
            largest = None if backend.is_stateless else self._largest_call
            self._note_examples((args, *kwargs.values()), largest)
            if training is True:
                self._training_in.add(graph)

    def _follow_compiled_losses(self) -> None:
        """A loop may train by a mean of its own, in a model that is compiled only to evaluate."""

        def note_use(_: object, call: Callable[..., Array], args: Any, kwargs: Any) -> Array:
            self.uses_compiled_loss = True
            return call(*args, **kwargs)

        self.uses_compiled_loss = False
        for loss in tree.flatten(getattr(self.model, "loss", None)):
            if getattr(loss, "reduction", "mean") in _SUMMED and loss not in self._followed_losses:
                self._followed_losses.add(loss)
                override(loss, "call", note_use)

    @backend.untraced
    def _note_examples(self, data: Any, largest: Variable | None) -> None:
        """By the first axis of the first input, as Keras counts them."""
        examples = next((x for x in map(backend.length, tree.flatten(data)) if x is not None), None)
        if examples is not None:
            examples = backend.scalar(examples)
            backend.assign(self._divisor, examples)
            if largest is not None:
                backend.assign(largest, ops.maximum(backend.read(largest), examples))

    @backend.untraced
    def _note_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> None:
        """With the arguments of `compute_loss`."""
        if self._may_count(None):
            divisor = keras_api.loss_divisor(self.model.loss, y, y_pred, sample_weight)
            if divisor is not None:
                backend.assign(self._divisor, divisor)

    def _may_count(self, training: Any) -> bool:
        """Inference has to write no variable, or it could not be exported."""
        is_training = training is True or backend.is_differentiating()
        return self._pools and is_training and not keras_api.calls_leave_no_trace()

    def _take_batch_sizes(self) -> list[int]:
        """The most examples that a replica has had in a step, and in a call of the model."""
        sizes = []
        for variable in (self._largest_step, self._largest_call):
            most = int(max(x.numpy() for x in copies_of(variable)))
            sizes.append(most // backend.replicas_per_call(self._batch))
            variable.assign(0)
        self._divisor.assign(-1)
        return [size for size in sizes if size]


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


def _call(model: Any, call: Any, args: Any, kwargs: Any) -> Any:
    Watch.of(model)._note_call(args, kwargs)
    return call(*args, **kwargs)


def _train_step(model: Any, train_step: Any, args: Any, kwargs: Any) -> Any:
    watch = Watch.of(model)
    watch.take_charge()
    watch._note_examples((args, kwargs), watch._largest_step)
    return train_step(*args, **kwargs)


def _stateless_step(model: Any, train_step: Any, args: Any, kwargs: Any) -> Any:
    watch = Watch.of(model)
    watch.take_charge()
    state, data = inspect.signature(train_step).bind(*args, **kwargs).args
    (non_trainable,) = stateless.run_on(
        lambda: watch._note_examples(data, watch._largest_step),
        (model.non_trainable_variables, state[1]),
    )
    state = (state[0], non_trainable, state[2], state[3])
    if getattr(model.optimizer, "weight_update", None) in watch._updates:
        return stateless.step_with_update(model, train_step, state, data)
    return stateless.step_with_plain_optimizer(
        model, watch.find_batch_norms(), train_step, state, data
    )


def _compute_loss(model: Any, compute_loss: Any, args: Any, kwargs: Any) -> Any:
    watch = Watch.of(model)
    watch._note_loss(*args, **kwargs)
    return watch.with_penalties_shared(compute_loss(*args, **kwargs))


def _fit(model: Any, fit: Any, args: Any, kwargs: Any) -> Any:
    check_originals(model)
    watch = Watch.of(model)
    review.review_optimizer(getattr(model, "optimizer", None), watch.superseded)
    reviews = [update.review for update in watch._updates]
    norms = [layer for layer in all_layers(model) if recorder_of(layer) and layer.trainable]
    for each in reviews:
        each.start(norms)
    given = inspect.signature(fit).bind(*args, **kwargs)
    review.add_schedule_check(getattr(model, "optimizer", None), given.arguments)
    watch._take_batch_sizes()
    watch.is_fitting = True
    try:
        with backend.fitting(model):
            history = fit(*given.args, **given.kwargs)
    finally:
        watch.is_fitting = False
    sizes = watch._take_batch_sizes()
    used = [each for each in reviews if each.has_advanced()]
    for each in used:
        each.finish(sizes)
    if not used:
        review.review_fit_by_another_optimizer(watch.find_batch_norms())
    return history
