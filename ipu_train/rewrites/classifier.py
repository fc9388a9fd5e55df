"""A run's classifier: its architecture, rewritten into the form that the engine expects."""

from __future__ import annotations

from typing import Any

from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.errors import UserError
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import Architecture
from ipu_train.model.layers.noise import NoisePlacer
from ipu_train.rewrites.backbone import features_in
from ipu_train.rewrites.blending import blended_model
from ipu_train.rewrites.deferred import deferred
from ipu_train.rewrites.flattened import flattened, giving_logits, with_noise
from ipu_train.rewrites.stock import stock
from ipu_train.tasks.base import FIRST_FINAL_LAYER, Task


def flat_classifier(
    architecture: Architecture, noise: NoisePlacer | None = None, **kwargs: Any
) -> keras.Model:
    """One graph from pixels in 0-255 to logits. `kwargs` go to `Architecture.build`."""
    model = _with_head(architecture, noise, **kwargs)
    if not architecture.gives_features:
        return model
    features = features_in(model, architecture.spec.head)
    if features is None:
        raise UserError("embed needs a functional model whose head is called once.")
    return keras.Model(model.input, features, name=model.name)


def _with_head(architecture: Architecture, noise: NoisePlacer | None, **kwargs: Any) -> keras.Model:
    if architecture.members:
        return blended_model(architecture, noise=noise, **kwargs)
    if not architecture.spec.brings_own_layers:
        return architecture.build(noise=noise, **kwargs)
    model = architecture.build(**kwargs)
    with keras_api.building_afresh(None):
        takes_logarithm = architecture.task.takes_log_probabilities
        model = giving_logits(flattened(model), architecture.undoes_sigmoid, takes_logarithm)
        if noise:
            model = with_noise(model, noise, model_weights.head_of(model, architecture.spec.head))
    return model


def deferred_classifier(architecture: Architecture, **kwargs: Any) -> keras.Model:
    """The classifier for training, which leaves the moving statistics to the optimizer."""
    return _with_confined_modes(deferred(flat_classifier(architecture, **kwargs)))


def stock_classifier(
    architecture: Architecture,
    weights: model_weights.Weights,
    policy: str = "float32",
    for_user: bool = False,
) -> keras.Model:
    """Builds the classifier for inference and saving, with Keras's own batch norms.

    Only one that is `for_user` has the initializers with which a clone of it could be trained.
    """
    model = stock(flat_classifier(architecture, policy=policy, is_blank=not for_user))
    model_weights.load(model, weights)
    return _with_confined_modes(model)


def with_final_layers(classifier: keras.Model, task: Task) -> keras.Model:
    """The model that the user gets: its logits are calibrated, and its values in their units."""
    outputs = task.final_layers(classifier.output)
    if outputs is classifier.output:
        return classifier
    return keras.Model(classifier.input, outputs, name=classifier.name)


def without_final_layers(saved: keras.Model) -> keras.Model:
    if not any(layer.name == FIRST_FINAL_LAYER for layer in saved.layers):
        return saved
    return keras.Model(saved.input, saved.get_layer(FIRST_FINAL_LAYER).input, name=saved.name)


def _with_confined_modes(model: keras.Model) -> keras.Model:
    for layer in all_layers(model):
        keras_api.confine_training_mode(layer)
    return model
