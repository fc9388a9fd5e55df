"""Counting the examples of each micro-batch, so that a short one counts for less in its update."""

from __future__ import annotations

import contextlib
import weakref
from typing import Iterator

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import (
    Array,
    Variable,
    backend,
    copies_of,
    keras,
    keras_api,
    ops,
    override,
    sublayers,
    tree,
)
from ipu_train.compat.overriding import Args, Kwargs, Method


class ExampleCounter:
    """Learns what a model's latest loss is a mean over, from the calls that lead to that loss.

    The compiled loss knows best. Failing that, the model's inputs tell, or those of its parts.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._is_on = False
        # The graphs whose current step has made a training call. Eager mode counts as one.
        self._training_in: weakref.WeakSet[object] = weakref.WeakSet()
        # How many calls of the model and of its step are under way.
        self._depth = 0
        self._parts: weakref.WeakSet[keras.layers.Layer] = weakref.WeakSet()
        # It is negative until it is known.
        self._divisor = backend.hidden_variable(model, "loss_divisor", (), "float32", -1)
        self._largest_step = backend.hidden_variable(model, "largest_step", (), "float32", 0)
        self._largest_call = backend.hidden_variable(model, "largest_call", (), "float32", 0)

    def start(self) -> None:
        """Counts from now on, as an update of several micro-batches needs."""
        self._is_on = True
        if not backend.is_stateless:
            self._follow_parts()

    def end_step(self) -> None:
        self._training_in.discard(backend.current_trace())

    def share(self, batch: BatchConfig) -> Array:
        """Returns the share of a whole micro-batch that this replica's latest one had."""
        if not backend.is_in_reach(self._divisor):
            return 1.0
        divisor = backend.read(self._divisor)
        whole = batch.micro_batch_size * backend.replicas_per_call(batch)
        return backend.static(ops.where(divisor < 0, 1.0, divisor / whole))

    def take_batch_sizes(self, batch: BatchConfig) -> list[int]:
        """Returns and resets a replica's largest batch in a step, and in a call of the model."""
        sizes = []
        for variable in (self._largest_step, self._largest_call):
            most = int(max(x.numpy() for x in copies_of(variable)))
            sizes.append(most // backend.replicas_per_call(batch))
            variable.assign(0)
        self._divisor.assign(-1)
        return [size for size in sizes if size]

    def note_step(self, data: object) -> None:
        self._note_examples(data, self._largest_step)

    @backend.untraced
    def note_call(self, args: Args, kwargs: Kwargs) -> bool:
        """Counts a training call's examples. Returns whether the call is the first of its step."""
        training = kwargs.get("training")
        graph = backend.current_trace()
        is_first = graph not in self._training_in
        # After a training call, another in the same step is for a log or a target.
        if not (self._may_count(training) and (training is True or is_first)):
            return False
        # On JAX this may be within `keras.remat`, from which only a constant can get out.
        largest = None if backend.is_stateless else self._largest_call
        self._note_examples((args, *kwargs.values()), largest)
        if training is True:
            self._training_in.add(graph)
        return is_first

    @backend.untraced
    def note_loss(
        self,
        x: object = None,
        y: object = None,
        y_pred: object = None,
        sample_weight: object = None,
        training: object = True,
    ) -> None:
        """Notes what the compiled loss divides by, given the arguments of `compute_loss`."""
        if self._may_count(None):
            divisor = keras_api.loss_divisor(self._model.loss, y, y_pred, sample_weight)
            if divisor is not None:
                backend.assign(self._divisor, divisor)

    @contextlib.contextmanager
    def ignoring_parts(self) -> Iterator[None]:
        """Meanwhile, the calls of the model's parts count no examples."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _follow_parts(self) -> None:
        """Counts the examples of a loop that calls the model's parts, and never the model."""
        reference = weakref.ref(self)  # A part may outlive this model.

        def note_call(_: object, call: Method, args: Args, kwargs: Kwargs) -> object:
            counter = reference()
            if counter:
                counter._note_part(args, kwargs)
            return call(*args, **kwargs)

        model = self._model
        is_graph = isinstance(model, keras.Model) and keras_api.is_plain_graph_model(model)
        for part in sublayers(model):
            if part not in self._parts and (isinstance(part, keras.Model) or not is_graph):
                self._parts.add(part)
                override(part, "call", note_call)

    @backend.untraced
    def _note_part(self, args: Args, kwargs: Kwargs) -> None:
        is_counted = self._depth or backend.current_trace() in self._training_in
        if not is_counted and self._may_count(kwargs.get("training")):
            self._note_examples((args, *kwargs.values()), None)

    @backend.untraced
    def _note_examples(self, data: object, largest: Variable | None) -> None:
        """Counts the examples along the first axis of the first input, as Keras does."""
        examples = next((x for x in map(backend.length, tree.flatten(data)) if x is not None), None)
        if examples is not None:
            examples = backend.scalar(examples)
            backend.assign(self._divisor, examples)
            if largest is not None:
                backend.assign(largest, ops.maximum(backend.read(largest), examples))

    def _may_count(self, training: object) -> bool:
        """Whether this call trains. Inference must write no variable, or it cannot be exported."""
        is_training = training is True or backend.is_differentiating()
        return self._is_on and is_training and not keras_api.calls_leave_no_trace()
