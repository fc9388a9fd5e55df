"""Reading timm's configs, which give an architecture's name and the arguments that change it."""

from __future__ import annotations

import re
from typing import Any, Callable, Sequence

from ipu_train.model.families.published import Config, Parameters, UnsupportedModelError

_RESNET_BLOCKS = {
    **dict.fromkeys(("18", "26"), (2, 2, 2, 2)),
    **dict.fromkeys(("34", "50"), (3, 4, 6, 3)),
    "101": (3, 4, 23, 3),
    "152": (3, 8, 36, 3),
    "200": (3, 24, 36, 3),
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
    "xxlarge": (384, (3, 4, 30, 3)),
}
_VIT_KEYS = ("width", "depth", "heads", "mlp_ratio")
_VIT_SIZES = {
    "tiny": (192, 12, 3, 4),
    "small": (384, 12, 6, 4),
    "base": (768, 12, 12, 4),
    "large": (1024, 24, 16, 4),
    "huge": (1280, 32, 16, 4),
    "giant": (1408, 40, 16, 48 / 11),
    "gigantic": (1664, 48, 16, 64 / 13),
}
# For each family, our names for the arguments that set its sizes.
_VIT_ARGUMENTS = {
    "embed_dim": "width",
    "depth": "depth",
    "num_heads": "heads",
    "patch_size": "patch",
    "mlp_ratio": "mlp_ratio",
}
_ARGUMENTS = {
    "resnet": {"layers": "blocks", "channels": "widths"},
    "convnext": {"depths": "blocks", "dims": "widths", "patch_size": "patch"},
    "vit": _VIT_ARGUMENTS,
    "dinov2": _VIT_ARGUMENTS,
    "mobilenetv3": {},
}
# These are read on their own, or change only how a network starts, trains or holds its weights.
_OTHER_ARGUMENTS = re.compile(
    r"in_chans|global_pool|num_classes|(dynamic_|strict_)?img_size|\w*drop\w*"
    r"|zero_init_last|head_init_scale|weight_init|fix_init|conv_mlp|qkv_bias"
)


def is_timms(config: Config) -> bool:
    return "architecture" in config


def image_size(config: Config) -> Sequence[int]:
    """The height and width that the model was saved for."""
    return _pixels(config)["input_size"][-2:]


def label_names(config: Config) -> object:
    return config.get("label_names") or _pixels(config).get("label_names")


def parameters(config: Config) -> Parameters:
    """Gives the model's `hf-params`."""
    arguments = config.get("model_args") or {}
    sizes = _of_name(config["architecture"])
    ours = _ARGUMENTS[sizes["family"]]
    for key, value in arguments.items():
        if key in ours:
            sizes[ours[key]] = value
        elif not _OTHER_ARGUMENTS.fullmatch(key):
            raise UnsupportedModelError(f"it has the argument {key}")
    if "mlp_ratio" in sizes:
        sizes["mlp_width"] = int(sizes["width"] * sizes.pop("mlp_ratio"))
    pool = arguments.get("global_pool", config.get("global_pool"))
    return {**sizes, **_pooling(sizes, pool), **_colours(config, arguments.get("in_chans", 3))}


def _pixels(config: Config) -> Config:
    return config.get("pretrained_cfg", config)


def _pooling(sizes: Parameters, pool: str | None) -> Parameters:
    """A model that was saved with no pooling, for its features, gets its family's own."""
    if not pool or pool == ("token" if "heads" in sizes else "avg"):
        return {}
    if (sizes["family"], pool) == ("vit", "avg"):
        return {"mean_pool": True}
    raise UnsupportedModelError(f"its global_pool is {pool}")


def _colours(config: Config, channels: int) -> dict[str, Any]:
    """A grey model is built in colour, with the same statistics for each."""
    if channels not in (1, 3):
        raise UnsupportedModelError(f"it takes images of {channels} channels")
    statistics = {key: _pixels(config)[key] for key in ("mean", "std")}
    return {key: x * 3 if len(x) == 1 else x for key, x in statistics.items()}


def _resnet(depth: str) -> Parameters:
    bottleneck = depth not in ("18", "34")
    return {"family": "resnet", "blocks": _RESNET_BLOCKS[depth], "bottleneck": bottleneck}


def _convnext(size: str) -> Parameters:
    width, blocks = _CONVNEXT_WIDTH_AND_BLOCKS[size]
    sizes = {"family": "convnext", "blocks": blocks, "widths": [width * 2**x for x in range(4)]}
    return {**sizes, "epsilon": 1e-5, "final_epsilon": 1e-5} if size == "xxlarge" else sizes


def _vit(size: str, patch: str) -> Parameters:
    return {"family": "vit", "patch": int(patch), **dict(zip(_VIT_KEYS, _VIT_SIZES[size]))}


def _dinov2(size: str, patch: str) -> Parameters:
    return {**_vit(size, patch), "family": "dinov2"}


def _mobilenet(size: str, percent: str) -> Parameters:
    return {"family": "mobilenetv3", "small": size == "small", "multiplier": int(percent) / 100}


_NAMES: dict[str, Callable[..., Parameters]] = {
    rf"resnet({'|'.join(_RESNET_BLOCKS)})": _resnet,
    rf"convnext_({'|'.join(_CONVNEXT_WIDTH_AND_BLOCKS)})": _convnext,
    rf"(?:vit|deit)_({'|'.join(_VIT_SIZES)})_patch(\d+)_\d+": _vit,
    r"vit_(small|base|large)_patch(\d+)_dinov2": _dinov2,
    r"mobilenetv3_(large|small)_(\d{3})": _mobilenet,
}


def _of_name(name: str) -> Parameters:
    for pattern, sizes in _NAMES.items():
        match = re.fullmatch(pattern, name)
        if match:
            return sizes(*match.groups())
    raise UnsupportedModelError(f"it is timm's {name}")
