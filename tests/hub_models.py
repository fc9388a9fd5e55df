"""Tiny models as `transformers` and timm save them, and what they compute, in float64 NumPy."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

WIDTH, HEADS, PATCH, DEPTH, SIDE = 8, 2, 4, 2, 16
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
_SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": DEPTH}
_SIZES.update(patch_size=PATCH, layer_norm_eps=1e-6)


def timm_config(architecture, global_pool="avg", in_chans=3, size=(SIDE, SIDE), **arguments):
    """The entries of a config from timm 1.0.32's `save_for_hf`, for a model of two classes."""
    is_vit = "vit" in architecture
    current = {"num_classes": 2, "in_chans": in_chans, "global_pool": global_pool}
    return {
        "architecture": architecture,
        "num_classes": 2,
        "global_pool": global_pool,
        "model_args": {**arguments, **current, **({"img_size": list(size)} if is_vit else {})},
        "pretrained_cfg": {
            "custom_load": False,
            "input_size": [in_chans, *size],
            "fixed_input_size": is_vit,
            "interpolation": "bicubic",
            "crop_pct": 0.875,
            "crop_mode": "center",
            "mean": MEAN[:in_chans],
            "std": STD[:in_chans],
            "num_classes": 2,
            "pool_size": None,
        },
    }


def timm_vit_config(global_pool="token", **changes):
    sizes = {"embed_dim": WIDTH, "depth": DEPTH, "num_heads": HEADS, "patch_size": PATCH}
    return timm_config("vit_tiny_patch16_224", global_pool, **sizes, **changes)


CONFIGS = {
    "dinov2": {"model_type": "dinov2", "mlp_ratio": 4, **_SIZES},
    "vit": {"model_type": "vit", "intermediate_size": 4 * WIDTH, **_SIZES},
    "siglip": {
        "model_type": "siglip",
        "text_config": {"model_type": "siglip_text_model"},
        "vision_config": {
            "model_type": "siglip_vision_model",
            "intermediate_size": 4 * WIDTH,
            **_SIZES,
        },
    },
    "timm_vit": timm_vit_config(),
    "timm_mean_vit": timm_vit_config("avg"),
    "timm_convnext": timm_config("convnext_atto", depths=[1, 1], dims=[WIDTH, 2 * WIDTH]),
    "timm_resnet": timm_config("resnet18", layers=[1, 1], channels=[WIDTH, 2 * WIDTH]),
    "timm_mobilenet": timm_config("mobilenetv3_small_050"),
}
# timm's mobilenetv3_small_050: each block's size and stride, and its inner, gate's and own widths.
_MOBILENET = {
    "0.0": (3, 2, 16, 8, 8),
    "1.0": (3, 2, 40, 0, 16),
    "1.1": (3, 1, 56, 0, 16),
    "2.0": (5, 2, 64, 16, 24),
    "2.1": (5, 1, 144, 40, 24),
    "2.2": (5, 1, 144, 40, 24),
    "3.0": (5, 1, 72, 24, 24),
    "3.1": (5, 1, 72, 24, 24),
    "4.0": (5, 2, 144, 40, 48),
    "4.1": (5, 1, 288, 72, 48),
    "4.2": (5, 1, 288, 72, 48),
}
# A block's two norms, the attention's output and the two layers of its MLP.
_BLOCKS = {
    "dinov2": "norm1 norm2 attention.output.dense mlp.fc1 mlp.fc2",
    "vit": "layernorm_before layernorm_after attention.output.dense "
    "intermediate.dense output.dense",
    "timm_vit": "norm1 norm2 attn.proj mlp.fc1 mlp.fc2",
    "timm_mean_vit": "norm1 norm2 attn.proj mlp.fc1 mlp.fc2",
}


def _relu(x):
    return np.maximum(x, 0)


def _hard_sigmoid(x):
    return np.clip(x + 3, 0, 6) / 6


def _hard_swish(x):
    return x * _hard_sigmoid(x)


def _windows(x, size, stride):
    """Gives `[images, rows, columns, channels, size, size]`, with zeros on all sides."""
    padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    _, height, width, _ = x.shape
    shifts = [padded[:, i : i + height, j : j + width] for i, j in np.ndindex(size, size)]
    return np.stack(shifts, -1).reshape(*x.shape, size, size)[:, ::stride, ::stride]


def _attend(query, key, value):
    parts = (x.reshape(len(x), -1, HEADS, WIDTH // HEADS) for x in (query, key, value))
    query, key, value = parts
    odds = np.exp(np.einsum("bqhc,bkhc->bhqk", query, key) / (WIDTH // HEADS) ** 0.5)
    shares = odds / odds.sum(-1, keepdims=True)
    return np.einsum("bhqk,bkhc->bqhc", shares, value).reshape(len(query), -1, WIDTH)


class Network:
    """Draws each tensor as the forward pass first asks for it, in PyTorch's layout."""

    def __init__(self, kind):
        self.kind, self.tensors, self._generator = kind, {}, np.random.default_rng(0)

    def features(self, pixels):
        x = (np.float64(pixels) / 255 - MEAN) / STD
        forward = {
            "timm_convnext": self._convnext,
            "timm_resnet": self._resnet,
            "timm_mobilenet": self._mobilenet,
            "siglip": self._siglip,
        }
        return forward.get(self.kind, self._transformer)(x)

    def save(self, folder, **changes):
        """Gives its model name."""
        folder = Path(folder)
        folder.mkdir(parents=True)
        self.features(np.zeros((1, SIDE, SIDE, 3)))
        prefix = {"vit": "vit.", "siglip": "vision_model."}.get(self.kind, "")
        tensors = {prefix + name: x for name, x in self.tensors.items()}
        if self.kind == "siglip":
            tensors["logit_scale"] = np.ones(1, np.float32)
            tensors["text_model.head.weight"] = np.ones((100, 100), np.float32)
        save_file = pytest.importorskip("safetensors.numpy").save_file
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({**CONFIGS[self.kind], **changes}))
        processor = {"image_mean": MEAN, "image_std": STD, "size": {"height": SIDE, "width": SIDE}}
        if not self.kind.startswith("timm"):
            (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        return f"hf:{folder}"

    def _tensor(self, name, *shape):
        spread = np.prod(shape[1:]) ** -0.5
        return self.tensors.setdefault(name, np.float32(self._generator.normal(0, spread, shape)))

    def _linear(self, x, name, width, *shape):
        weight = self._tensor(f"{name}.weight", width, *(shape or x.shape[-1:]))
        return x @ weight.reshape(width, -1).T + self._tensor(f"{name}.bias", width)

    def _norm(self, x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        scale, offset = (self._tensor(f"{name}.{y}", x.shape[-1]) for y in ("weight", "bias"))
        return x * scale + offset

    def _patches(self, x, name, width, size):
        count, side, _, channels = x.shape
        x = x.reshape(count, side // size, size, side // size, size, channels)
        x = x.transpose(0, 1, 3, 5, 2, 4).reshape(count, side // size, side // size, -1)
        return self._linear(x, name, width, channels, size, size)

    def _mlp(self, x, first, second, *ones):
        width = x.shape[-1]
        x = self._linear(x, first, 4 * width, width, *ones)
        if self.kind == "siglip":
            x *= (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
        else:
            x *= (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
        return self._linear(x, second, width, 4 * width, *ones)

    def _conv(self, x, name, width, size, stride=1):
        """It is depthwise if it has no `width`."""
        windows = _windows(x, size, stride)
        if width is None:
            kernel = self._tensor(f"{name}.weight", x.shape[-1], 1, size, size)
            return (windows * kernel[:, 0]).sum((-2, -1))
        kernel = self._tensor(f"{name}.weight", width, x.shape[-1], size, size)
        return np.tensordot(windows, kernel, ((3, 4, 5), (1, 2, 3)))

    def _batch_norm(self, x, name):
        width = x.shape[-1]
        scale, offset, mean = (
            self._tensor(f"{name}.{y}", width) for y in ("weight", "bias", "running_mean")
        )
        variance = np.float32(self._generator.uniform(0.5, 2, width))
        variance = self.tensors.setdefault(f"{name}.running_var", variance)
        self.tensors[f"{name}.num_batches_tracked"] = np.array(7)
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + offset

    def _resnet(self, x):
        x = _relu(self._batch_norm(self._conv(x, "conv1", 64, 7, 2), "bn1"))
        x = _windows(x, 3, 2).max((-2, -1))
        for stage in (1, 2):
            name, width = f"layer{stage}.0", stage * WIDTH
            y = self._conv(x, f"{name}.conv1", width, 3, stage)
            y = self._conv(_relu(self._batch_norm(y, f"{name}.bn1")), f"{name}.conv2", width, 3)
            x = self._conv(x, f"{name}.downsample.0", width, 1, stage)
            x = self._batch_norm(x, f"{name}.downsample.1") + self._batch_norm(y, f"{name}.bn2")
            x = _relu(x)
        return x.mean((1, 2))

    def _mobilenet(self, x):
        x = _hard_swish(self._batch_norm(self._conv(x, "conv_stem", 16, 3, 2), "bn1"))
        for place, sizes in _MOBILENET.items():
            x = self._inverted_residual(x, f"blocks.{place}", *sizes)
        x = self._batch_norm(self._conv(x, "blocks.5.0.conv", 288, 1), "blocks.5.0.bn1")
        return _hard_swish(self._linear(_hard_swish(x).mean((1, 2)), "conv_head", 1024, 288, 1, 1))

    def _inverted_residual(self, x, name, size, stride, inner, gate, width):
        activate = _relu if name < "blocks.2" else _hard_swish
        norms = (f"{name}.bn{number}" for number in (1, 2, 3))
        is_first = name == "blocks.0.0"
        y = x
        if not is_first:
            y = activate(self._batch_norm(self._conv(y, f"{name}.conv_pw", inner, 1), next(norms)))
        y = self._conv(y, f"{name}.conv_dw", None, size, stride)
        y = activate(self._batch_norm(y, next(norms)))
        if gate:
            z = self._linear(y.mean((1, 2)), f"{name}.se.conv_reduce", gate, inner, 1, 1)
            z = self._linear(_relu(z), f"{name}.se.conv_expand", inner, gate, 1, 1)
            y = y * _hard_sigmoid(z)[:, None, None]
        y = self._conv(y, f"{name}.conv_pw" if is_first else f"{name}.conv_pwl", width, 1)
        y = self._batch_norm(y, next(norms))
        return x + y if stride == 1 and x.shape == y.shape else y

    def _siglip(self, x):
        x = self._patches(x, "embeddings.patch_embedding", WIDTH, PATCH).reshape(len(x), -1, WIDTH)
        x += self._tensor("embeddings.position_embedding.weight", *x.shape[1:])
        for name in (f"encoder.layers.{number}" for number in range(DEPTH)):
            y = self._norm(x, f"{name}.layer_norm1")
            y = _attend(*(self._linear(y, f"{name}.self_attn.{z}_proj", WIDTH) for z in "qkv"))
            x = x + self._linear(y, f"{name}.self_attn.out_proj", WIDTH)
            y = self._norm(x, f"{name}.layer_norm2")
            x = x + self._mlp(y, f"{name}.mlp.fc1", f"{name}.mlp.fc2")
        x = self._norm(x, "post_layernorm")
        probe = self._tensor("head.probe", 1, 1, WIDTH).repeat(len(x), 0)
        kernels = np.split(self._tensor("head.attention.in_proj_weight", 3 * WIDTH, WIDTH), 3)
        biases = np.split(self._tensor("head.attention.in_proj_bias", 3 * WIDTH), 3)
        y = _attend(*(z @ w.T + b for z, w, b in zip((probe, x, x), kernels, biases)))
        y = self._linear(y, "head.attention.out_proj", WIDTH)
        y = y + self._mlp(self._norm(y, "head.layernorm"), "head.mlp.fc1", "head.mlp.fc2")
        return np.c_[y[:, 0], x.mean(1)]

    def _convnext(self, x):
        x = self._norm(self._patches(x, "stem.0", WIDTH, 4), "stem.1")
        for stage, width in enumerate((WIDTH, 2 * WIDTH)):
            if stage:
                x = self._norm(x, "stages.1.downsample.0")
                x = self._patches(x, "stages.1.downsample.1", width, 2)
            name = f"stages.{stage}.blocks.0"
            y = self._conv(x, f"{name}.conv_dw", None, 7)
            y = y + self._tensor(f"{name}.conv_dw.bias", width)
            y = self._mlp(self._norm(y, f"{name}.norm"), f"{name}.mlp.fc1", f"{name}.mlp.fc2", 1, 1)
            x = x + y * self._tensor(f"{name}.gamma", width)
        return self._norm(x.mean((1, 2)), "head.norm")

    def _transformer(self, x):
        is_timm = self.kind.startswith("timm")
        count = len(x)
        stem = "patch_embed.proj" if is_timm else "embeddings.patch_embeddings.projection"
        x = self._patches(x, stem, WIDTH, PATCH).reshape(count, -1, WIDTH)
        token = self._tensor("cls_token" if is_timm else "embeddings.cls_token", 1, 1, WIDTH)
        x = np.concatenate([token.repeat(count, 0), x], axis=1)
        x += self._tensor(
            "pos_embed" if is_timm else "embeddings.position_embeddings", *x[:1].shape
        )
        for number in range(DEPTH):
            block = f"blocks.{number}" if is_timm else f"encoder.layer.{number}"
            before, after, output, *mlp = (f"{block}.{y}" for y in _BLOCKS[self.kind].split())
            y = self._linear(self._attention(self._norm(x, before), block), output, WIDTH)
            x = x + self._scaled(y, f"{block}.layer_scale1")
            x = x + self._scaled(self._mlp(self._norm(x, after), *mlp), f"{block}.layer_scale2")
        if self.kind == "timm_mean_vit":
            return self._norm(x[:, 1:].mean(1), "fc_norm")
        x = self._norm(x, "norm" if is_timm else "layernorm")
        return np.c_[x[:, 0], x[:, 1:].mean(1)] if self.kind == "dinov2" else x[:, 0]

    def _attention(self, x, block):
        if self.kind.startswith("timm"):
            parts = np.split(self._linear(x, f"{block}.attn.qkv", 3 * WIDTH), 3, -1)
        else:
            names = (f"{block}.attention.attention.{y}" for y in ("query", "key", "value"))
            parts = [self._linear(x, name, WIDTH) for name in names]
        return _attend(*parts)

    def _scaled(self, x, name):
        return x * self._tensor(f"{name}.lambda1", WIDTH) if self.kind == "dinov2" else x
