"""`hf:OWNER/NAME[@REVISION]` and `hf:FOLDER`: a network of timm or `transformers` in our families.

Naming one reads its config into the option `hf-params`. A run stores that, so it opens and resumes
without the hub.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from ipu_train.config.option import option
from ipu_train.config.recipes import as_text
from ipu_train.config.values import Choice, ListOf, boolean, integer, mapping, number, positive
from ipu_train.errors import UserError
from ipu_train.model.families import (
    convnext,
    dinov2,
    hub_configs,
    mobilenet,
    published,
    resnet,
    siglip,
    timm_configs,
    vit,
)
from ipu_train.model.spec import (
    ModelSpec,
    PublishedWeights,
    Tensor,
    Weights,
    refuse_other_norms,
)
from ipu_train.model.starting import hub
from ipu_train.model.starting.repository import Prefixes

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

PREFIX = "hf:"
_FAMILIES: dict[str, tuple[Callable[..., Tensor], Callable[..., Weights]]] = {
    "resnet": (resnet.resnet, resnet.from_pytorch),
    "convnext": (convnext.convnext, convnext.from_pytorch),
    "vit": (vit.vit, vit.from_pytorch),
    "dinov2": (dinov2.dinov2, dinov2.from_pytorch),
    "siglip": (siglip.siglip, siglip.from_pytorch),
    "mobilenetv3": (mobilenet.mobilenet_v3, mobilenet.from_pytorch),
}
_WIDTH = integer(1, 16_384)
_COUNT = integer(1, 256)
_parse = mapping(
    family=Choice(*_FAMILIES),
    mean=ListOf(number()),
    std=ListOf(positive),
    blocks=ListOf(_COUNT),
    widths=ListOf(_WIDTH),
    **dict.fromkeys(("width", "stem_width", "mlp_width"), _WIDTH),
    **dict.fromkeys(("depth", "heads", "patch"), _COUNT),
    **dict.fromkeys(("bottleneck", "layer_scale", "mean_pool", "small"), boolean),
    multiplier=number(0.1, 8),
    **dict.fromkeys(("epsilon", "final_epsilon"), positive),
)


@dataclass(frozen=True)
class HuggingFaceSettings:
    hf_params: dict[str, object] | None = option(
        None,
        _parse,
        "An hf: model's family, sizes and pixel normalization. They are read from its config.",
    )

    def check(self) -> None:
        if self.hf_params and not {"family", "mean", "std"} <= set(self.hf_params):
            raise UserError("hf-params is incomplete. Leave it out, to use the model's config.")


def spec(name: str) -> ModelSpec:
    source = name[len(PREFIX) :]
    return ModelSpec(
        name,
        _build,
        published.HEAD,
        lambda sizes: sizes["patch"] if "heads" in sizes else 32,
        HuggingFaceSettings,
        preprocess=published.in_colour,
        pretrained=partial(_weights, source),
        implied_options=partial(_implied_options, source),
        check_norm=partial(refuse_other_norms, name),
    )


def has_other_weights(version: Mapping[str, Any], parameters: published.Parameters) -> bool:
    """Whether the folder that a run began with has other weights now. It never asks the hub."""
    if version["revision"]:
        return False
    try:
        tensors = hub.read_tensors(hub.ModelFolder(version["source"]), _skipped(parameters))
    except UserError:  # A run that has begun needs them no more.
        return False
    return hub.digest_of(tensors) != version["digest"]


def _implied_options(source: str) -> dict[str, object]:
    try:
        parameters, image_size = hub_configs.describe(hub.locate(source))
        # The option's parser takes text, and checks the limits.
        parsed = _parse(as_text(parameters))
        height, width = (integer(4, 4096)(str(side)) for side in image_size)
    except published.UnsupportedModelError as reason:
        raise UserError(
            f"hf:{source} cannot be built, since {reason}. Name a plain ResNet, ConvNeXt, ViT or "
            "DINOv2 of timm or transformers, timm's MobileNetV3, or transformers' SigLIP."
        ) from None
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The config of {source} is incomplete or invalid ({error}). Download it again."
        ) from None
    return {
        "hf-params": parsed,
        "image-size": height if height == width else f"{height}x{width}",
        "init-from": "pretrained",
    }


def _build(
    factory: LayerFactory,
    images: Tensor,
    num_classes: int,
    family: str,
    mean: Sequence[float],
    std: Sequence[float],
    **sizes: object,
) -> Tensor:
    factory.symmetric_padding = True
    build, _ = _FAMILIES[family]
    return build(factory, published.normalized(images, mean, std), num_classes, **sizes)


def _weights(
    source: str, image_size: Sequence[int], parameters: published.Parameters
) -> PublishedWeights:
    files = hub.locate(source)
    config = hub.read_config(files)
    convert = _conversion(config, parameters)
    found = published.published_weights(files, convert, image_size, _skipped(parameters))
    # A head that was trained on as many classes, but other ones, must not pass for ours.
    return found._replace(classes=hub_configs.class_names(config))


def _skipped(parameters: published.Parameters) -> Prefixes:
    return siglip.TEXT_TENSORS if parameters["family"] == "siglip" else ()


def _conversion(
    config: published.Config, parameters: published.Parameters
) -> published.WeightConversion:
    """Gives the family's conversion, with the sizes that the tensors' shapes do not show."""
    _, convert = _FAMILIES[parameters["family"]]
    if parameters["family"] == "siglip":
        return partial(convert, heads=parameters["heads"])
    if "heads" in parameters and timm_configs.is_timms(config):
        return partial(convert, trained_size=timm_configs.image_size(config))
    return convert
