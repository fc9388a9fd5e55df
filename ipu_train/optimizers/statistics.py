"""An optimizer's dealings with batch norms, whichever way their moments reach it."""

from __future__ import annotations

import warnings
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import keras_api
from ipu_train.normalization import pooling
from ipu_train.normalization.carriers import carrier_of
from ipu_train.normalization.recording import Recorder, recorder_behind, recorder_of
from ipu_train.optimizers.watch import Watch


class Statistics:
    """A source of moments is a `Recorder`, or a layer that sends them as gradients."""

    def __init__(
        self, batch: BatchConfig, steps: int, momentum: float | None, watch: Watch | None
    ) -> None:
        #: The highest momentum of a layer that had its initial statistics at the first step.
        self.momentum_of_new_layers: float | None = None
        self._micro_batch_size = batch.micro_batch_size
        # Micro-batches that were averaged before they reached us count too.
        self._averaged = batch.gradient_accumulation_count // steps
        self._momentum = momentum
        self._watch = watch

    def recorders(self, variables: Sequence[Any]) -> list[Recorder]:
        """Those of the optimizer's model, and of any other layer whose weights it is given."""
        found: list[Recorder | None] = [*self._watch.recorders()] if self._watch else []
        for variable in variables:
            carrier = carrier_of(variable)
            found.append(recorder_of(carrier.layer) if carrier else recorder_behind(variable))
        return [recorder for recorder in dict.fromkeys(found) if recorder]

    def gather(self, pairs: Sequence[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
        """The sources, and for each the sums of one micro-batch on this replica."""
        for late in self._watch.find_batch_norms() if self._watch else ():
            warnings.warn(
                f"Layer {late.layer.name!r} was made during the training step, too late for its "
                "statistics to be deferred. Call the model once before ipu_train.prepare.",
                stacklevel=2,
            )
        sums = self._carried_sums(pairs)
        recorders = self.recorders([variable for _, variable in pairs])
        sums.update({x: x.take() for x in recorders if x.layer.trainable})
        self.note_new_layers([_layer_of(source) for source in sums])
        return list(sums), list(sums.values())

    def note_new_layers(self, layers: Sequence[Any]) -> None:
        if self.momentum_of_new_layers is None:
            with tf.init_scope():
                momenta = [self._momentum_of(layer) for layer in layers if _is_untrained(layer)]
                self.momentum_of_new_layers = max(map(float, momenta), default=0.0)

    def commit(self, sources: Sequence[Any], sums: Sequence[Any]) -> None:
        for source, total in zip(sources, sums):
            momentum = self._momentum_of(_layer_of(source))
            if isinstance(source, Recorder):
                source.commit(total, momentum)
            else:
                pooled = pooling.from_sums(total, tf.convert_to_tensor(source.moving_mean))
                pooled = pooled._replace(count=pooled.count * self._averaged)
                pooling.move_statistics(source, pooled, momentum)

    def drop(self, sources: Sequence[Any], sums: Sequence[Any]) -> None:
        for source, total in zip(sources, sums):
            if isinstance(source, Recorder):
                source.drop(total)

    def _carried_sums(self, pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
        found: dict[Any, dict[bool, tf.Tensor]] = {}
        for gradient, variable in pairs:
            carrier = carrier_of(variable)
            if carrier and gradient is not None and not recorder_of(carrier.layer):
                found.setdefault(carrier.layer, {})[carrier.is_mean] = gradient
        sums = {}
        for layer, moments in found.items():
            if len(moments) != 2:
                raise ValueError(
                    f"Pass both moving statistics of layer {layer.name!r}, or neither."
                )
            carried = layer.carried_moments(
                moments[True], moments[False], self._micro_batch_size, repair=bool(self._watch)
            )
            sums[layer] = pooling.to_sums(carried)
        return sums

    def _momentum_of(self, layer: Any) -> Any:
        return layer.momentum if self._momentum is None else self._momentum


def _layer_of(source: Any) -> Any:
    return source.layer if isinstance(source, Recorder) else source


def _is_untrained(layer: Any) -> bool:
    return not (layer.built and np.any(keras_api.tf_variable(layer.moving_mean).numpy()))
