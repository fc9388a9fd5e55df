"""The options of the model."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import Any

from ipu_train.config.option import option, options_of, part, parts
from ipu_train.config.values import (
    Choice,
    ListOf,
    Parser,
    boolean,
    check_keys,
    integer,
    mapping,
    number,
    text,
)
from ipu_train.errors import UserError
from ipu_train.model.families import BUILT_IN, model_name, spec_of
from ipu_train.model.spec import DEFERRED_MOMENTUM, ModelSpec

_NORM_KEYS = {
    "custom_batch_norm": ("name", "momentum"),
    "batch_norm": ("name", "momentum"),
    "group_norm": ("name", "num_groups", "channels_per_group"),
}
_NOISE: dict[str, Parser] = {
    "scale": number(),
    "uniform": boolean,
    "forwards": boolean,
    "backwards": boolean,
    "after": ListOf(text),
}
# Each family that has parameters, by the dataclass that declares its one option.
_FAMILIES = {spec.parameters: spec for spec in BUILT_IN.values() if spec.parameters}


@dataclass(frozen=True)
class NoiseSettings:
    title = "Noise"

    noise_injector: dict[str, Any] | None = option(
        None,
        mapping(**_NOISE, absolute=boolean),
        "Added noise: scale (1), uniform (false), absolute (false), forwards (true), backwards "
        "(false), and after, the layers that it follows (the last before the head).",
    )
    noise_multiplier: dict[str, Any] | None = option(
        None,
        mapping(**_NOISE),
        "Multiplied noise: scale (1), uniform (false), forwards (true), backwards (true), after.",
    )


@dataclass(frozen=True)
class ModelSettings:
    title = "Model"

    model_name: str = option(
        "toy_model",
        model_name,
        "The network: a built-in one, keras:NAME from keras.applications, or your own as "
        f"FILE.py:FUNCTION or MODULE:FUNCTION. The built-in ones are {', '.join(BUILT_IN)}.",
    )
    family_parameters: tuple[Any, ...] = parts(*_FAMILIES)
    norm_layer: dict[str, Any] = option(
        {"name": "custom_batch_norm", "momentum": DEFERRED_MOMENTUM},
        mapping(
            name=Choice(*_NORM_KEYS),
            momentum=number(most=1),
            num_groups=integer(),
            channels_per_group=integer(),
        ),
        "The norm of a built-in network. name: custom_batch_norm (deferred) or batch_norm (stock "
        "behaviour), with momentum; or group_norm, with num_groups or channels_per_group.",
    )
    pixel_norm: str | None = option(
        None,
        Choice("unit", "per_image", "imagenet", "none"),
        "Divide by 255, standardize each image, standardize each colour as in ImageNet (for grey "
        "images, unit), or leave the pixels from 0 to 255. The data set's own if not given.",
    )
    recalibrate_batches: int | None = option(
        None,
        integer(0),
        "Micro-batches over which to measure the statistics afresh after training; 0 for never. "
        "If not given, only a run too short for its momentum does.",
    )
    init_from: str | None = option(
        None,
        text,
        "Starting weights: a run directory, a checkpoint, a Keras file, or imagenet.",
    )
    freeze_backbone: bool = option(False, boolean, "Train only the head.")
    noise: NoiseSettings = part(NoiseSettings)

    @property
    def spec(self) -> ModelSpec:
        return spec_of(self.model_name)

    @property
    def parameters(self) -> dict[str, Any]:
        """Those of the chosen family."""
        own = dict(zip(_FAMILIES, self.family_parameters)).get(self.spec.parameters or object)
        return (astuple(own)[0] if own else None) or {}

    @staticmethod
    def displace(values: dict[str, Any], given: dict[str, Any]) -> None:
        for declaration in _FAMILIES:
            (name,) = options_of(declaration)
            if "model-name" in given and spec_of(given["model-name"]).parameters is not declaration:
                values[name] = None
            elif given.get(name) and values[name]:
                given[name] = {**values[name], **given[name]}

    def check(self) -> None:
        norm, spec = self.norm_layer, self.spec
        if "name" not in norm:
            raise UserError(f"norm-layer needs a name: one of {', '.join(_NORM_KEYS)}.")
        check_keys("norm-layer", norm, norm["name"], _NORM_KEYS[norm["name"]])
        if norm["name"] == "group_norm" and len(norm) != 2:
            raise UserError(
                "norm-layer: group_norm needs one of num_groups and channels_per_group."
            )
        spec.check_norm(norm)
        for (declaration, family), given in zip(_FAMILIES.items(), self.family_parameters):
            if astuple(given)[0] and declaration is not spec.parameters:
                (name,) = options_of(declaration)
                raise UserError(f"{name} needs model-name {family.name}.")
        # The user's own function may load its weights.
        if self.freeze_backbone and not self.init_from and not spec.is_users_code:
            raise UserError("freeze-backbone would keep random weights: give init-from too.")
