"""Copying a functional or Sequential model, with another kind of batch norm in it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Sequence

from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.compat.poplar import is_pipelined
from ipu_train.normalization.batch_norm import BatchNormIPU, is_stock_batch_norm
from ipu_train.normalization.carriers import carrier_of
from ipu_train.normalization.td_batch_norm import TdBatchNorm
from ipu_train.optimizers.originals import remember_original
from ipu_train.rewrites import fidelity

if TYPE_CHECKING:
    from typing import TypeAlias

Layer: TypeAlias = keras.layers.Layer
StockBatchNorm = keras.layers.BatchNormalization
_SWAPPABLE = (StockBatchNorm, BatchNormIPU, TdBatchNorm)
_IN_PLACE = "ipu_train.prepare(model, optimizer, batch_config) needs no copy and no swapped layers."


class Converter:
    """`replace` makes a new layer for one that `selects`. `remedy` is for a layer out of reach."""

    def __init__(
        self, selects: Callable[[Layer], bool], replace: Callable[[Layer], Layer], remedy: str
    ) -> None:
        self._selects = selects
        self._replace = replace
        self._remedy = remedy
        self._copies: dict[int, tuple[Layer, Layer]] = {}

    def convert(self, model: keras.Model) -> keras.Model:
        if not _is_mere_graph(model):
            raise self._opaque(model)
        converted = self._copy_of(model)
        pairs = [(x, y) for x, y in self._copies.values() if y is not x and not _is_mere_graph(x)]
        tied = fidelity.tied_weight(self._copies.values(), pairs)
        if tied is not None:
            raise self._cannot_copy(model, f"its layers share {keras_api.variable_path(tied)!r}")
        for original, copy in pairs:
            self._copy_weights(original, copy)
        if len(model.weights) != len(converted.weights):
            raise self._cannot_copy(model, "it has weights outside its graph")
        # Outermost first, since setting the flag passes it down.
        for original, copy in reversed(self._copies.values()):
            if _is_mere_graph(original):
                keras_api.set_own_trainable(copy, original.trainable)
            elif copy is not original:
                _copy_frozen(original, copy)
                remember_original(copy, original)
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
        if _is_mere_graph(layer):
            return keras_api.clone_graph(layer, self._copy_of)
        if self._selects(layer) and type(layer) in _SWAPPABLE:
            return self._replace(layer)
        if any(map(self._selects, all_layers(layer))):
            raise self._opaque(layer)
        # A config holds neither a Lambda's globals nor an adapted vocabulary.
        if isinstance(layer, keras.layers.Lambda) or hasattr(layer, "get_vocabulary"):
            return layer
        try:
            copy = type(layer).from_config(layer.get_config())
        except (NotImplementedError, TypeError, ValueError) as error:
            if not layer.weights:
                return layer
            raise self._cannot_copy(
                layer,
                f"{type(layer).__name__} needs a get_config method that returns its "
                "constructor's arguments",
            ) from error
        fidelity.carry_attributes(layer, copy)
        return copy

    def _copy_weights(self, original: Layer, copy: Layer) -> None:
        if original.weights and not copy.built:
            keras_api.build_like(copy, original)
        # Keras 2.6 orders weights by whether they are frozen.
        _copy_frozen(original, copy)
        difference = None if self._selects(original) else fidelity.difference(original, copy)
        if difference:
            raise self._cannot_copy(original, difference)
        if not original.weights:
            return
        weights = original.get_weights()
        if isinstance(original, TdBatchNorm) and is_stock_batch_norm(copy):
            weights[: int(original.scale)] = [original.scale_and_offset()[0].numpy()]
        copy.set_weights(weights)
        for layer in all_layers(copy):
            if hasattr(layer, "finalize_state"):
                layer.finalize_state()

    def _opaque(self, layer: Layer) -> ValueError:
        methods = fidelity.own_methods(layer) if keras_api.is_graph_model(layer) else []
        if methods:
            return self._cannot_copy(layer, f"a copy would lack its own {', '.join(methods)}")
        return ValueError(
            f"{layer.name!r} is of the subclassed type {type(layer).__name__}, whose layers "
            f"cannot be swapped from outside. {self._remedy} {_IN_PLACE}"
        )

    def _cannot_copy(self, layer: Layer, reason: str) -> ValueError:
        return ValueError(f"{layer.name!r} cannot be copied: {reason}. {_IN_PLACE}")


def _is_mere_graph(layer: Layer) -> bool:
    return keras_api.is_graph_model(layer) and not fidelity.own_methods(layer)


def _copy_frozen(original: Layer, copy: Layer) -> None:
    for source, target in zip(all_layers(original), all_layers(copy)):
        target.trainable = source.trainable
    if len(original.weights) == len(copy.weights):
        for source, target in zip(original.weights, copy.weights):
            if not (carrier_of(source) or carrier_of(target)):
                keras_api.copy_trainable_flag(source, target)


def _copy_stages(
    originals: Sequence[keras.layers.Layer], copies: Sequence[keras.layers.Layer]
) -> None:
    """Between two lists of the SDK's pipeline stage assignments."""
    for original, copy in zip(originals, copies):
        if original.is_nested_model:
            _copy_stages(original.pipeline_stage_assignments, copy.pipeline_stage_assignments)
        else:
            copy.pipeline_stage = original.pipeline_stage
