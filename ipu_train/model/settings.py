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
from ipu_train.model.families import AUTO, BUILT_IN, dinov2, hugging_face, model_name, spec_of
from ipu_train.model.spec import DEFERRED_MOMENTUM, PUBLISHED, ModelSpec, NoiseOptions, NormLayer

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
# Whoever gives one of these expects the network to be trained.
_OF_TRAINING = frozenset(("num-epochs", "learning-rate", "layer-decay", "patience"))
#: The options that say how to train one network, which `effort` decides for each of its own.
OF_ONE_NETWORK = _OF_TRAINING | {"tune-below", "freeze-backbone", "pipeline-splits"}
# What each effort means for one network: the value of `tune-below`.
_TUNING_BY_EFFORT = {"quick": 0.0, "best": 1.0}
_PUBLISHED_MODELS = [name for name, spec in BUILT_IN.items() if spec.pretrained]
# Each family that has parameters, by the dataclass that declares its one option.
_SPECS = (*BUILT_IN.values(), hugging_face.spec("hf:NAME"))
_FAMILIES = {spec.parameters: spec for spec in _SPECS if spec.parameters}


@dataclass(frozen=True)
class NoiseSettings:
    title = "Noise"

    noise_injector: NoiseOptions | None = option(
        None,
        mapping(**_NOISE, absolute=boolean),
        "Add noise in training. Keys: scale (1), uniform (false), absolute (false), forwards "
        "(true), backwards (false), and after, the layers that it follows (by default it precedes "
        "the head).",
    )
    noise_multiplier: NoiseOptions | None = option(
        None,
        mapping(**_NOISE),
        "Multiply by noise in training. Keys: scale (1), uniform (false), forwards (true), "
        "backwards (true), and after, as in noise-injector.",
    )


@dataclass(frozen=True)
class ModelSettings:
    title = "Model"

    model_name: str = option(
        "toy_model",
        model_name,
        "The network: hf:OWNER/NAME or hf:FOLDER from Hugging Face, keras:NAME from "
        "keras.applications, your own FILE.py:FUNCTION or MODULE:FUNCTION, auto to let effort or "
        f"init-from decide, or one of {', '.join(BUILT_IN)}.",
    )
    family_parameters: tuple[Any, ...] = parts(*_FAMILIES)
    norm_layer: NormLayer = option(
        {"name": "custom_batch_norm", "momentum": DEFERRED_MOMENTUM},
        mapping(
            name=Choice(*_NORM_KEYS),
            momentum=number(most=1),
            num_groups=integer(),
            channels_per_group=integer(),
        ),
        "A built-in network's normalization. Its name is custom_batch_norm (one momentum step per "
        "update), batch_norm (one per micro-batch, as in Keras) or group_norm. Batch norms take "
        "momentum; group_norm takes num_groups or channels_per_group.",
    )
    pixel_norm: str | None = option(
        None,
        Choice("unit", "per_image", "imagenet", "none"),
        "unit divides pixels by 255, per_image standardizes each image, imagenet uses ImageNet's "
        "statistics (unit for grey images), and none keeps 0 to 255. By default the data set's, "
        "or none if your own model scales its pixels.",
    )
    recalibrate_batches: int | None = option(
        None,
        integer(0, 1_000_000),
        "Measure batch norm's statistics again after training, on this many micro-batches; 0 "
        "never does. By default only a short run does.",
    )
    init_from: str | None = option(
        None,
        text,
        "Starting weights: a run directory, checkpoint or Keras file, or pretrained (also "
        "imagenet) for the published ones.",
    )
    fit_head: bool = option(
        False,
        boolean,
        "Before training, fit a new head (last layer) to the frozen features of init-from, or of "
        "your own pretrained model.",
    )
    tune_below: float | None = option(
        None,
        number(most=1),
        "With fit-head, train the whole network only if the head's cross-validated score (0 to 1) "
        "is below this. The result is kept only if it beats the head on unseen training images. 0 "
        "never trains, 1 always does, and null trains without that test.",
    )
    effort: str | None = option(
        None,
        Choice("quick", "normal", "best"),
        "How many models finetune tries. quick fits a head to DINOv2-small. normal adds a head on "
        "SigLIP 2 and a fully trained ResNet-18, and best adds more. With model-name, quick means "
        "tune-below 0 and best 1.",
    )
    distill: str | None = option(
        None,
        Choice(*_PUBLISHED_MODELS),
        "Deliver this network, trained to imitate the model that finetune selects.",
    )
    freeze_backbone: bool = option(False, boolean, "Train only the head, the last layer.")
    freeze_batch_norm: bool | None = option(
        None,
        boolean,
        "Keep batch norm's starting statistics, scales and offsets. By default on only with "
        "fit-head and your own pretrained model.",
    )
    layer_decay: float = option(
        1.0,
        number(most=1),
        "Multiply the learning rate by this for each block below the head, so early layers change "
        "less.",
    )
    noise: NoiseSettings = part(NoiseSettings)

    @property
    def spec(self) -> ModelSpec:
        return spec_of(self.model_name)

    @property
    def searches(self) -> bool:
        """Whether the run tries several backbones."""
        is_open = self.model_name == AUTO and self.init_from in PUBLISHED
        return is_open and self.effort in ("normal", "best")

    @property
    def tunes(self) -> bool:
        """Whether training has to beat the fitted head."""
        return self.fit_head and self.tune_below is not None

    @property
    def parameters(self) -> dict[str, Any]:
        """The chosen family's parameters, such as `spiking-params`."""
        own = dict(zip(_FAMILIES, self.family_parameters)).get(self.spec.parameters or object)
        return (astuple(own)[0] if own else None) or {}

    @staticmethod
    def displace(values: dict[str, Any], given: dict[str, Any]) -> None:
        if "init-from" in given and not given["init-from"]:
            values.update({"freeze-batch-norm": None, "layer-decay": 1.0})
            if values["model-name"] in (AUTO, dinov2.MULTIPOOL):  # They need their weights.
                values.update({"model-name": "resnet18", "image-size": 128})
        _displace_effort(values, given)
        for declaration in _FAMILIES:
            (name,) = options_of(declaration)
            if "model-name" in given and spec_of(given["model-name"]).parameters is not declaration:
                values[name] = None
            elif given.get(name) and values[name]:
                given[name] = {**values[name], **given[name]}
        # A stored run has its family's parameters, and so all else that its name implied.
        if "model-name" in given and not any(given.get(*options_of(x)) for x in _FAMILIES):
            implied = dict(spec_of(given["model-name"]).implied_options())
            if values["init-from"] or "init-from" in given:
                implied.pop("init-from", None)
            given.update({name: x for name, x in implied.items() if given.get(name) is None})

    def check(self) -> None:
        norm = self.norm_layer
        spec = self.spec
        if "name" not in norm:
            raise UserError(f"norm-layer needs a name: one of {', '.join(_NORM_KEYS)}.")
        check_keys("norm-layer", norm, norm["name"], _NORM_KEYS[norm["name"]])
        if norm["name"] == "group_norm" and len(norm) != 2:
            raise UserError(
                "norm-layer: group_norm needs one of num_groups and channels_per_group."
            )
        spec.check_norm(norm)
        self._check_fine_tuning()
        for (declaration, family), given in zip(_FAMILIES.items(), self.family_parameters):
            if astuple(given)[0] and declaration is not spec.parameters:
                (name,) = options_of(declaration)
                raise UserError(f"{name} needs model-name {family.name}.")
        # The user's own function may load its weights.
        if not self.init_from and not spec.is_users_code:
            if self.freeze_backbone:
                raise UserError("freeze-backbone would keep random weights: give init-from too.")
            if self.freeze_batch_norm:
                raise UserError("freeze-batch-norm needs trained statistics: give init-from too.")

    def _check_fine_tuning(self) -> None:
        if self.model_name == AUTO and not self.init_from:
            raise UserError("model-name auto needs init-from, as --config finetune has it.")
        for name, value in (("effort", self.effort), ("distill", self.distill)):
            if value and not self.tunes:
                raise UserError(
                    f"{name} needs fit-head and a number for tune-below, as --config finetune has."
                )


def _displace_effort(values: dict[str, Any], given: dict[str, Any]) -> None:
    """Lets `effort` and the options for one network's training take each other's place."""
    if not OF_ONE_NETWORK.isdisjoint(given) or given.get("fit-head") is False:
        values["effort"] = None
    if values["tune-below"] is None:
        return
    if not _OF_TRAINING.isdisjoint(given):
        values["tune-below"] = 1.0
    elif given.get("effort") in _TUNING_BY_EFFORT:
        values["tune-below"] = _TUNING_BY_EFFORT[given["effort"]]
