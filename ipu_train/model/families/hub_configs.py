"""Turning the config of a timm or `transformers` model into arguments for one of our families."""

from __future__ import annotations

import logging
from typing import Any, Mapping, Sequence

from ipu_train.model.families import timm_configs
from ipu_train.model.families.published import (
    HALVES,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Config,
    Parameters,
    UnsupportedModelError,
)
from ipu_train.model.starting import hub
from ipu_train.model.starting.repository import Repository, UnreachableError

log = logging.getLogger(__name__)

_PROCESSOR = "preprocessor_config.json"
# The entries of a config that choose a variant, with the values that our families have.
_PLAIN = {
    "num_channels": 3,
    "use_swiglu_ffn": False,
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
    "vision_use_head": True,
}
_ACTIVATIONS = {
    "resnet": "relu",
    "convnext": "gelu",
    "vit": "gelu",
    "dinov2": "gelu",
    "siglip": "gelu_pytorch_tanh",
}
# A SigLIP's config leaves out what has the default value.
_SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
}


def describe(files: hub.ModelFolder | Repository) -> tuple[Parameters, Sequence[int]]:
    """Reads a model's `hf-params` from its config, with its published height and width."""
    config: Config = hub.read_config(files)
    if timm_configs.is_timms(config):
        return timm_configs.parameters(config), timm_configs.image_size(config)
    config = _image_tower(config)
    sizes = _of_transformers(config)
    processor = _processor(files)
    size = processor.get("crop_size") or processor.get("size") or config.get("image_size", 224)
    return {**sizes, **_colours(processor, sizes["family"])}, _sides(size)


def _sides(size: int | Sequence[int] | Mapping[str, int]) -> Sequence[int]:
    if isinstance(size, Mapping):
        height = size.get("height") or size["shortest_edge"]
        return height, size.get("width") or height
    return size if isinstance(size, Sequence) else (size, size)


def class_names(config: Config) -> tuple[str, ...]:
    """Lists the classes that the model's head was trained on, if its config names them."""
    names = config.get("id2label") or timm_configs.label_names(config)
    if isinstance(names, Mapping):
        names = [names.get(str(number)) for number in range(len(names))]
    return tuple(map(str, names)) if isinstance(names, list) else ()


def _image_tower(config: Config) -> Config:
    if config.get("model_type") not in ("siglip", "siglip_vision_model"):
        return config
    return {**_SIGLIP_DEFAULTS, **config.get("vision_config", config), "model_type": "siglip"}


def _processor(files: hub.ModelFolder | Repository) -> Config:
    try:
        return hub.read_json(files, _PROCESSOR) or {}
    except UnreachableError:
        log.warning(
            "No %s of %s is cached, and the hub is out of reach. Pixels are normalized as is "
            "usual for its family.",
            _PROCESSOR,
            files.name,
        )
        return {}


def _colours(processor: Config, family: str) -> dict[str, Any]:
    """Gives each colour's mean and standard deviation, as shares of 255."""
    mean, std = (HALVES, HALVES) if family in ("vit", "siglip") else (IMAGENET_MEAN, IMAGENET_STD)
    mean, std = processor.get("image_mean", mean), processor.get("image_std", std)
    if not processor.get("do_normalize", True):
        mean, std = (0, 0, 0), (1, 1, 1)
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = 255 * factor
    return {"mean": [x / white for x in mean], "std": [x / white for x in std]}


def _of_transformers(config: Config) -> Parameters:
    family = config.get("model_type")
    if family not in _ACTIVATIONS:
        raise UnsupportedModelError(f"its model type is {family}")
    for key, value in {**_PLAIN, "hidden_act": _ACTIVATIONS[family]}.items():
        if config.get(key, value) != value:
            raise UnsupportedModelError(f"its {key} is {config[key]}")
    epsilon = config.get("layer_norm_eps", 1e-6 if family == "dinov2" else 1e-12)
    if family == "resnet":
        bottleneck = config["layer_type"] == "bottleneck"
        return {
            "family": family,
            "blocks": config["depths"],
            "widths": [x // 4 if bottleneck else x for x in config["hidden_sizes"]],
            "stem_width": config["embedding_size"],
            "bottleneck": bottleneck,
        }
    if family == "convnext":
        return {
            "family": family,
            "blocks": config["depths"],
            "widths": config["hidden_sizes"],
            "patch": config["patch_size"],
            "layer_scale": config.get("layer_scale_init_value", 1e-6) > 0,
            "final_epsilon": epsilon,
        }
    width = config["hidden_size"]
    mlp_width = width * config["mlp_ratio"] if family == "dinov2" else config["intermediate_size"]
    return {
        "family": family,
        "depth": config["num_hidden_layers"],
        "width": width,
        "heads": config["num_attention_heads"],
        "mlp_width": int(mlp_width),
        "patch": config["patch_size"],
        "epsilon": epsilon,
    }
