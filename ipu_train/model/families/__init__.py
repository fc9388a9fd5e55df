"""The model families, a file each. Importing this table does not load TensorFlow."""

from __future__ import annotations

from importlib import import_module

from ipu_train.config.values import Choice, text
from ipu_train.errors import UserError, suggestion
from ipu_train.model.families import blend, dinov2, hugging_face, keras_applications, users_code
from ipu_train.model.spec import ModelSpec

#: The `model-name` that leaves the choice to `finetune`, or to the run that `init-from` names.
AUTO = "auto"

_FILES = """
    toy cifar_resnet resnet speedrun spiking_resnet wide_resnet convnext mobilenet vit dinov2 siglip
""".split()
BUILT_IN: dict[str, ModelSpec] = {
    spec.name: spec for file in _FILES for spec in import_module(f"{__name__}.{file}").SPECS
}


def spec_of(name: str) -> ModelSpec:
    """Finds the spec for a value of `model-name`, and runs none of the user's code."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name == AUTO:
        return BUILT_IN[dinov2.MULTIPOOL]
    if name == blend.NAME:
        return blend.SPEC
    if name.startswith(keras_applications.PREFIX):
        return keras_applications.spec(name)
    if name.startswith(hugging_face.PREFIX):
        return hugging_face.spec(name)
    if ":" in name:
        return users_code.spec(name)
    raise UserError(f"Unknown model {name!r}.{suggestion(name, BUILT_IN)}")


def model_name(raw: object) -> str:
    """Parses the option. From Python, it may be the function itself."""
    if callable(raw):
        return users_code.NamedFunction.of(raw)
    name = text(raw)
    if all(name.rpartition(":")):
        return name
    if name.rstrip(":").endswith(".py"):
        raise ValueError(f"name the function too, as in {name.rstrip(':')}:build")
    try:
        return Choice(AUTO, *BUILT_IN)(name)
    except ValueError:
        raise ValueError(
            f"expected one of {', '.join(BUILT_IN)}, or hf:NAME, keras:NAME or FILE.py:FUNCTION."
            + suggestion(name, BUILT_IN)
        ) from None
