"""Copying a functional or Sequential model, with another kind of batch norm in it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Sequence

from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.compat.poplar import is_pipelined
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.td_batch_norm import TdBatchNorm

if TYPE_CHECKING:
    from typing import TypeAlias

Layer: TypeAlias = keras.layers.Layer
StockBatchNorm = keras.layers.BatchNormalization
_SWAPPABLE = (StockBatchNorm, BatchNormIPU, TdBatchNorm)


class Converter:
    """`replace` makes a new layer for one of `kind`. `remedy` is for a layer out of reach."""

    def __init__(self, kind: type, replace: Callable[[Layer], Layer], remedy: str) -> None:
        self._kind = kind
        self._replace = replace
        self._remedy = remedy
        self._copies: dict[int, tuple[Layer, Layer]] = {}

    def convert(self, model: keras.Model) -> keras.Model:
        if not keras_api.is_graph_model(model):
            raise self._opaque(model)
        converted = self._copy_of(model)
        for original, copy in self._copies.values():
            if copy is not original and not keras_api.is_graph_model(original):
                copy_weights(original, copy)
        # Outermost first, since setting the flag passes it down.
        for original, copy in reversed(self._copies.values()):
            if keras_api.is_graph_model(original):
                keras_api.set_own_trainable(copy, original.trainable)
            else:
                for source, target in zip(all_layers(original), all_layers(copy)):
                    target.trainable = source.trainable
        if is_pipelined(model) and hasattr(converted, "set_pipeline_stage_assignment"):
            assignments = converted.get_pipeline_stage_assignment()
            _copy_stages(model.get_pipeline_stage_assignment(), assignments)
            converted.set_pipeline_stage_assignment(assignments)
        return converted

    def _copy_of(self, layer: Layer) -> Layer:
        # Keras 3 also passes bare operations, such as a sum.
        if not isinstance(layer, keras.layers.Layer):
            return layer
        if id(layer) not in self._copies:
            self._copies[id(layer)] = (layer, self._copy(layer))
        return self._copies[id(layer)][1]

    def _copy(self, layer: Layer) -> Layer:
        if keras_api.is_graph_model(layer):
            return keras_api.clone_graph(layer, self._copy_of)
        if isinstance(layer, self._kind) and type(layer) in _SWAPPABLE:
            return self._replace(layer)
        if any(isinstance(inner, self._kind) for inner in all_layers(layer)):
            raise self._opaque(layer)
        # A config holds neither a Lambda's globals nor an adapted vocabulary.
        if isinstance(layer, keras.layers.Lambda) or hasattr(layer, "get_vocabulary"):
            return layer
        try:
            return type(layer).from_config(layer.get_config())
        except (NotImplementedError, TypeError, ValueError) as error:
            if not layer.weights:
                return layer
            raise ValueError(
                f"Layer {layer.name!r} cannot be copied: give {type(layer).__name__} a "
                "get_config method that returns its constructor's arguments."
            ) from error

    def _opaque(self, layer: Layer) -> ValueError:
        return ValueError(
            f"{layer.name!r} is of the subclassed type {type(layer).__name__}, whose layers "
            f"cannot be swapped from outside. {self._remedy}"
        )


def _copy_stages(originals: Sequence[Any], copies: Sequence[Any]) -> None:
    """Between two lists of the SDK's pipeline stage assignments."""
    for original, copy in zip(originals, copies):
        if original.is_nested_model:
            _copy_stages(original.pipeline_stage_assignments, copy.pipeline_stage_assignments)
        else:
            copy.pipeline_stage = original.pipeline_stage


def copy_weights(original: Layer, copy: Layer) -> None:
    if not original.weights:
        return
    if not copy.built:
        keras_api.build_like(copy, original)
    # Keras 2.6 orders weights by whether they are frozen.
    for source, target in zip(all_layers(original), all_layers(copy)):
        target.trainable = source.trainable
    weights = original.get_weights()
    if isinstance(original, TdBatchNorm) and isinstance(copy, StockBatchNorm):
        weights[: int(original.scale)] = [original.scale_and_offset()[0].numpy()]
    copy.set_weights(weights)
    for layer in all_layers(copy):
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
