"""Follows a model through training, for what its optimizers cannot tell from the gradients."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import tensorflow as tf

from ipu_train.compat import (
    all_layers,
    copies_of,
    forget_traces,
    is_keras_own,
    is_tape_recording,
    keras,
    keras_api,
    override,
    replica_variable,
)
from ipu_train.normalization import in_place
from ipu_train.normalization.recording import Recorder, recorder_of
from ipu_train.optimizers import review
from ipu_train.optimizers.originals import check_originals

_ATTRIBUTE = "_training_watch"
# The gradients of a sum, or of an unreduced loss, are already in proportion to the examples.
_SUMMED = ("sum", "none", None)


class Watch:
    """Knows a model's batch norms, the size of its latest micro-batch, and when `fit` ends."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._updates: weakref.WeakSet[Any] = weakref.WeakSet()
        self._records_moments = False
        self._pools = False
        self._momentum: float | None = None
        self.is_fitting = False
        #: The optimizers that `prepare` was given, and has made others from.
        self.superseded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._seen: set[int] = set()
        # The graphs whose current step has made a training call. Eager mode counts as one.
        self._training_in: weakref.WeakSet[Any] = weakref.WeakSet()
        # What the latest loss is a mean over. It is negative until that is known.
        self._divisor = replica_variable("loss_divisor", (), tf.float32, -1)
        self._largest_step = replica_variable("largest_step", (), tf.float32)
        self._largest_call = replica_variable("largest_call", (), tf.float32)
        vars(model)[_ATTRIBUTE] = self
        override(model, "call", _call)
        if isinstance(model, keras.Model):
            override(model, "train_step", _train_step)
            override(model, "fit", _fit)
            if hasattr(model, "compute_loss"):
                override(model, "compute_loss", _compute_loss)

    @classmethod
    def of(cls, model: Any) -> Watch:
        return vars(model).get(_ATTRIBUTE) or cls(model)

    def serve(self, update: Any) -> None:
        """Takes on a `WeightUpdate`. Once one has had several micro-batches, the model pools."""
        self._updates.add(update)
        self._pools |= update.batch.num_micro_batches_per_weight_update > 1
        self._momentum = update.options.bn_momentum
        if update.options.prepared_model is not None:
            self._records_moments = True
            for layer in all_layers(self.model):
                forget_traces(layer)
        self.take_charge()

    @tf.autograph.experimental.do_not_convert
    def take_charge(self) -> None:
        """Gives the layers this model's momentum, as a part of it may have been prepared too."""
        self.find_batch_norms()
        for recorder in map(recorder_of, all_layers(self.model) if self._records_moments else ()):
            if recorder:
                recorder.momentum = self._momentum

    @tf.autograph.experimental.do_not_convert
    def find_batch_norms(self) -> list[Recorder]:
        """Makes those that are new record their moments, and returns their recorders."""
        found = []
        for layer in all_layers(self.model) if self._records_moments else ():
            is_new = id(layer) not in self._seen
            self._seen.add(id(layer))
            if in_place.can_defer(layer):
                if recorder_of(layer) is None:
                    found.append(in_place.start_recording(layer))
                    found[-1].momentum = self._momentum
                recorder = in_place.start_recording(layer)
                recorder.pools |= self._pools
                if layer.built and not keras_api.calls_leave_no_trace():
                    recorder.build()
            elif is_new and in_place.is_batch_norm(layer):
                in_place.warn_unpooled(layer, "has renorm=True")
            elif is_new and not (layer.built or layer is self.model or is_keras_own(type(layer))):
                self._look_again_once_built(layer)
        return found

    def recorders(self) -> list[Recorder]:
        recorders = (recorder_of(layer) for layer in all_layers(self.model) if layer.built)
        return [recorder for recorder in recorders if recorder]

    def weight(self, micro_batch_size: int) -> tf.Tensor:
        """How much this replica's latest gradients count. A whole micro-batch counts 1."""
        self._training_in.discard(tf.compat.v1.get_default_graph())
        losses = tf.nest.flatten(getattr(self.model, "loss", None))
        if any(getattr(loss, "reduction", "mean") in _SUMMED for loss in losses):
            return tf.ones(())
        divisor = tf.identity(self._divisor)
        return tf.where(divisor < 0, 1.0, divisor / micro_batch_size)

    def _look_again_once_built(self, layer: Any) -> None:
        """A layer's `build` may make batch norms, which its first call would run."""

        def first_call(layer: Any, call: Any, args: Any, kwargs: Any) -> Any:
            self.find_batch_norms()
            if layer.built:
                undo()
            return call(*args, **kwargs)

        undo = override(layer, "call", first_call)

    @tf.autograph.experimental.do_not_convert
    def _note_call(self, args: Any, kwargs: Any) -> None:
        self.find_batch_norms()
        training, graph = kwargs.get("training"), tf.compat.v1.get_default_graph()
        # After a training call, another in the same step is for a log or a target.
        if self._may_count(training) and (training is True or graph not in self._training_in):
            self._note_examples((args, *kwargs.values()), self._largest_call)
            if training is True:
                self._training_in.add(graph)

    @tf.autograph.experimental.do_not_convert
    def _note_examples(self, data: Any, largest: tf.Variable) -> None:
        """By the first axis of the first input, as Keras counts them."""
        examples = next((x for x in map(_length, tf.nest.flatten(data)) if x is not None), None)
        if examples is not None:
            largest.assign(tf.maximum(largest, examples))
            self._divisor.assign(examples)

    @tf.autograph.experimental.do_not_convert
    def _note_loss(self, compute_loss: Any, args: Any, kwargs: Any) -> None:
        if type(self.model).compute_loss is keras.Model.compute_loss and self._may_count(None):
            given = inspect.signature(compute_loss).bind(*args, **kwargs).arguments
            values = (given.get(name) for name in ("y", "y_pred", "sample_weight"))
            divisor = keras_api.loss_divisor(self.model.loss, *values)
            if divisor is not None:
                self._divisor.assign(divisor)

    def _may_count(self, training: Any) -> bool:
        """Inference has to write no variable, or it could not be exported."""
        is_training = training is True or is_tape_recording()
        return self._pools and is_training and not keras_api.calls_leave_no_trace()

    def _take_batch_sizes(self) -> list[int]:
        """The most examples that a replica has had in a step, and in a call of the model."""
        sizes = []
        for variable in (self._largest_step, self._largest_call):
            sizes.append(int(max(x.numpy() for x in copies_of(variable))))
            variable.assign(0)
        self._divisor.assign(-1)
        return [size for size in sizes if size]


def _call(model: Any, call: Any, args: Any, kwargs: Any) -> Any:
    Watch.of(model)._note_call(args, kwargs)
    return call(*args, **kwargs)


def _train_step(model: Any, train_step: Any, args: Any, kwargs: Any) -> Any:
    watch = Watch.of(model)
    watch.take_charge()
    watch._note_examples((args, kwargs), watch._largest_step)
    return train_step(*args, **kwargs)


def _compute_loss(model: Any, compute_loss: Any, args: Any, kwargs: Any) -> Any:
    Watch.of(model)._note_loss(compute_loss, args, kwargs)
    return compute_loss(*args, **kwargs)


def _fit(model: Any, fit: Any, args: Any, kwargs: Any) -> Any:
    check_originals(model)
    watch = Watch.of(model)
    review.review_optimizer(getattr(model, "optimizer", None), watch.superseded)
    before = {update: update.progress() for update in watch._updates}
    norms = [layer for layer in all_layers(model) if recorder_of(layer) and layer.trainable]
    for update in before if norms else ():
        # An eager step would move their statistics before the optimizer first sees them.
        update.statistics.note_new_layers(norms)
    watch._take_batch_sizes()
    watch.is_fitting = True
    try:
        history = fit(*args, **kwargs)
    finally:
        watch.is_fitting = False
    sizes = watch._take_batch_sizes()
    used = [update for update in before if update.progress() != before[update]]
    for update in used:
        review.review_fit(update, before[update], sizes)
    if not used:
        review.review_fit_by_another_optimizer(watch.recorders())
    return history


def _length(value: Any) -> tf.Tensor | None:
    if isinstance(value, tf.RaggedTensor):
        return tf.cast(value.nrows(), tf.float32)
    if (tf.is_tensor(value) or hasattr(value, "ndim")) and tf.TensorShape(value.shape).rank != 0:
        return tf.cast(tf.shape(value)[0], tf.float32)
    return None
