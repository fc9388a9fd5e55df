"""The model families, a file each. Importing this table does not load TensorFlow."""

from __future__ import annotations

from typing import Any

from ipu_train.config.values import Choice, text
from ipu_train.errors import UserError, suggestion
from ipu_train.model.families import (
    cifar_resnet,
    convnext,
    dinov2,
    hugging_face,
    keras_applications,
    resnet,
    speedrun,
    spiking_resnet,
    toy,
    users_code,
    vit,
    wide_resnet,
)
from ipu_train.model.spec import ModelSpec

_FAMILIES = (
    *(toy, cifar_resnet, resnet, speedrun, spiking_resnet, wide_resnet),
    *(convnext, vit, dinov2),
)
BUILT_IN = {spec.name: spec for family in _FAMILIES for spec in family.SPECS}


def spec_of(name: str) -> ModelSpec:
    """Runs none of the user's code."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name.startswith(keras_applications.PREFIX):
        return keras_applications.spec(name)
    if name.startswith(hugging_face.PREFIX):
        return hugging_face.spec(name)
    if ":" in name:
        return users_code.spec(name)
    raise UserError(f"Unknown model {name!r}.{suggestion(name, BUILT_IN)}")


def model_name(raw: Any) -> str:
    """Parses the option. From Python, it may be the function itself."""
    if callable(raw):
        return users_code.NamedFunction.of(raw)
    name = text(raw)
    if all(name.rpartition(":")):
        return name
    if name.rstrip(":").endswith(".py"):
        raise ValueError(f"name the function too, as in {name.rstrip(':')}:build")
    try:
        return Choice(*BUILT_IN)(name)
    except ValueError:
        raise ValueError(
            f"expected one of {', '.join(BUILT_IN)}, or hf:NAME, keras:NAME or FILE.py:FUNCTION."
            + suggestion(name, BUILT_IN)
        ) from None
