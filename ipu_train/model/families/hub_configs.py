"""Turning the config of a timm or `transformers` model into arguments for one of our families."""

from __future__ import annotations

import re
from typing import Any, Dict, Mapping

from ipu_train.errors import UserError
from ipu_train.model.families.published import HALVES, IMAGENET_MEAN, IMAGENET_STD
from ipu_train.model.starting import hub

CONFIG = "config.json"
Config = Mapping[str, Any]
#: Keyword arguments for a family's function, as `hf-params` holds them.
Parameters = Dict[str, Any]

# The entries of a config that choose a variant, with the values that our families have.
_PLAIN = {
    "num_channels": 3,
    "use_swiglu_ffn": False,
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
# timm's configs give only a name, which stands for these sizes.
_RESNET_BLOCKS = {
    **dict.fromkeys(("18", "26"), (2, 2, 2, 2)),
    **dict.fromkeys(("34", "50"), (3, 4, 6, 3)),
    "101": (3, 4, 23, 3),
    "152": (3, 8, 36, 3),
}
_CONVNEXT_WIDTH_AND_BLOCKS = {
    "atto": (40, (2, 2, 6, 2)),
    "femto": (48, (2, 2, 6, 2)),
    "pico": (64, (2, 2, 6, 2)),
    "nano": (80, (2, 2, 8, 2)),
    "tiny": (96, (3, 3, 9, 3)),
    "small": (96, (3, 3, 27, 3)),
    "base": (128, (3, 3, 27, 3)),
    "large": (192, (3, 3, 27, 3)),
    "xlarge": (256, (3, 3, 27, 3)),
}
_VIT_WIDTH_DEPTH_AND_HEADS = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
_TIMM_ARGUMENTS = {
    "embed_dim": "width",
    "depth": "depth",
    "num_heads": "heads",
    "patch_size": "patch",
    "dims": "widths",
    "depths": "blocks",
    "layers": "blocks",
}
_TIMM_ARGUMENTS_OF_NO_EFFECT = re.compile(r"img_size|num_classes|\w*drop\w*")


def describe(source: str) -> tuple[Parameters, int]:
    """Reads a model's `hf-params` from its config, with the image size it was published for."""
    config = hub.read_json(source, CONFIG)
    if config is None:
        raise UserError(f"{source} has no {CONFIG}. Name a model of timm or transformers.")
    if "architecture" in config:
        pixels = config.get("pretrained_cfg", config)
        colours = {"mean": pixels["mean"], "std": pixels["std"]}
        return {**_of_timm(source, config), **colours}, pixels["input_size"][-1]
    sizes = _of_transformers(source, config)
    processor = hub.read_json(source, "preprocessor_config.json") or {}
    mean, std = (HALVES, HALVES) if sizes["family"] == "vit" else (IMAGENET_MEAN, IMAGENET_STD)
    mean, std = processor.get("image_mean", mean), processor.get("image_std", std)
    if not processor.get("do_normalize", True):
        mean, std = (0, 0, 0), (1, 1, 1)
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = 255 * factor
    colours = {"mean": [x / white for x in mean], "std": [x / white for x in std]}
    size = processor.get("crop_size") or processor.get("size") or config.get("image_size", 224)
    side = size.get("height") or size["shortest_edge"] if isinstance(size, dict) else size
    return {**sizes, **colours}, side


def _of_transformers(source: str, config: Config) -> Parameters:
    family = config.get("model_type")
    if family not in ("resnet", "convnext", "vit", "dinov2"):
        raise _unsupported(source, f"its model type is {family}")
    plain = {**_PLAIN, "hidden_act": "relu" if family == "resnet" else "gelu"}
    for key, value in plain.items():
        if config.get(key, value) != value:
            raise _unsupported(source, f"its {key} is {config[key]}")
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
    mlp_width = config["intermediate_size"] if family == "vit" else width * config["mlp_ratio"]
    return {
        "family": family,
        "depth": config["num_hidden_layers"],
        "width": width,
        "heads": config["num_attention_heads"],
        "mlp_width": int(mlp_width),
        "patch": config["patch_size"],
        "epsilon": epsilon,
    }


def _of_timm(source: str, config: Config) -> Parameters:
    sizes = _of_timm_name(config["architecture"])
    if sizes is None:
        raise _unsupported(source, f"it is timm's {config['architecture']}")
    pool = "token" if "heads" in sizes else "avg"
    if config.get("global_pool", pool) != pool:
        raise _unsupported(source, f"its global_pool is {config['global_pool']}")
    for key, value in config.get("model_args", {}).items():
        if _TIMM_ARGUMENTS.get(key) in sizes:
            sizes[_TIMM_ARGUMENTS[key]] = value
        elif not _TIMM_ARGUMENTS_OF_NO_EFFECT.fullmatch(key):
            raise _unsupported(source, f"it has the argument {key}")
    return {**sizes, "mlp_width": 4 * sizes["width"]} if "heads" in sizes else sizes


def _of_timm_name(name: str) -> Parameters | None:
    match = re.fullmatch(r"resnet(\d+)", name)
    if match and match[1] in _RESNET_BLOCKS:
        bottleneck = match[1] not in ("18", "34")
        return {"family": "resnet", "blocks": _RESNET_BLOCKS[match[1]], "bottleneck": bottleneck}
    match = re.fullmatch(r"convnext_(\w+)", name)
    if match and match[1] in _CONVNEXT_WIDTH_AND_BLOCKS:
        width, blocks = _CONVNEXT_WIDTH_AND_BLOCKS[match[1]]
        return {"family": "convnext", "blocks": blocks, "widths": [width * 2**x for x in range(4)]}
    match = re.fullmatch(r"vit_([a-z]+)_patch(\d+)_(\d+|dinov2)", name)
    if match and match[1] in _VIT_WIDTH_DEPTH_AND_HEADS:
        sizes = dict(zip(("width", "depth", "heads"), _VIT_WIDTH_DEPTH_AND_HEADS[match[1]]))
        family = "dinov2" if match[3] == "dinov2" else "vit"
        return {"family": family, "patch": int(match[2]), **sizes}
    return None


def _unsupported(source: str, reason: str) -> UserError:
    return UserError(
        f"hf:{source} cannot be built, since {reason}. Name a plain ResNet, ConvNeXt, ViT or "
        "DINOv2 of timm or transformers."
    )
