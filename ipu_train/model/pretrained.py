"""ImageNet weights from timm (Wightman et al., "ResNet strikes back", 2021), under our names."""

from __future__ import annotations

import re
from typing import Mapping

import numpy as np

from ipu_train.errors import UserError
from ipu_train.model.weights import Weights

REPOSITORIES = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
_NORM_WEIGHTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_LAYERS = {"conv1": "conv1_conv", "bn1": "conv1_bn", "fc": "predictions"}
_SHORTCUT = {"downsample.0": "conv0", "downsample.1": "bn0"}


def imagenet_weights(model_name: str) -> Weights:
    if model_name not in REPOSITORIES:
        raise UserError(f"init-from imagenet needs model-name {' or '.join(REPOSITORIES)}.")
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
    except ImportError:
        raise UserError(
            'init-from imagenet needs an extra: pip install ".[pretrained]" in the checkout.'
        ) from None
    repository = REPOSITORIES[model_name]
    try:
        path = hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The hub's errors share no base with its HTTP client's.
        raise UserError(
            f"Cannot download {repository} from Hugging Face ({type(error).__name__}). Fetch it on "
            "a connected machine, and point HF_HOME at a copy of that machine's cache."
        ) from None
    return from_timm(load_file(path))


def from_timm(tensors: Mapping[str, np.ndarray]) -> Weights:
    weights = {}
    for key, values in tensors.items():
        module, _, kind = key.rpartition(".")
        if kind == "num_batches_tracked":
            continue
        layer = _layer_name(module)
        if layer.endswith("_bn"):
            weights[f"{layer}/{_NORM_WEIGHTS[kind]}"] = values
        elif kind == "bias":
            weights[f"{layer}/bias"] = values
        else:
            # PyTorch puts output and input channels first, Keras last and the other way round.
            weights[f"{layer}/kernel"] = np.moveaxis(values, (0, 1), (-1, -2))
    return weights


def _layer_name(module: str) -> str:
    if module in _LAYERS:
        return _LAYERS[module]
    stage, block, part = re.findall(r"layer(\d)\.(\d+)\.(.+)", module)[0]
    part = _SHORTCUT.get(part, part)
    return f"conv{int(stage) + 1}_block{int(block) + 1}_{part[-1]}_{part[:-1]}"
