"""Tiny models as `transformers` and timm save them, and what they compute, in float64 NumPy."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

WIDTH, HEADS, PATCH, DEPTH, SIDE = 8, 2, 4, 2, 16
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
_TIMM_PIXELS = {"input_size": [3, SIDE, SIDE], "mean": MEAN, "std": STD}
_SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": DEPTH}
_SIZES.update(patch_size=PATCH, layer_norm_eps=1e-6)
CONFIGS = {
    "dinov2": {"model_type": "dinov2", "mlp_ratio": 4, **_SIZES},
    "vit": {"model_type": "vit", "intermediate_size": 4 * WIDTH, **_SIZES},
    "timm_vit": {
        "architecture": "vit_tiny_patch4_16",
        "model_args": {"embed_dim": WIDTH, "depth": DEPTH, "num_heads": HEADS},
        "pretrained_cfg": _TIMM_PIXELS,
    },
    "timm_convnext": {
        "architecture": "convnext_atto",
        "model_args": {"depths": [1, 1], "dims": [WIDTH, 2 * WIDTH]},
        "pretrained_cfg": _TIMM_PIXELS,
    },
}
# A block's two norms, the attention's output and the two layers of its MLP.
_BLOCKS = {
    "dinov2": "norm1 norm2 attention.output.dense mlp.fc1 mlp.fc2",
    "vit": "layernorm_before layernorm_after attention.output.dense "
    "intermediate.dense output.dense",
    "timm_vit": "norm1 norm2 attn.proj mlp.fc1 mlp.fc2",
}


class Network:
    """Draws each tensor as the forward pass first asks for it, in PyTorch's layout."""

    def __init__(self, kind):
        self.kind, self.tensors, self._generator = kind, {}, np.random.default_rng(0)

    def features(self, pixels):
        x = (np.float64(pixels) / 255 - MEAN) / STD
        return self._convnext(x) if self.kind == "timm_convnext" else self._transformer(x)

    def save(self, folder, **changes):
        """Gives its model name."""
        folder = Path(folder)
        folder.mkdir(parents=True)
        self.features(np.zeros((1, SIDE, SIDE, 3)))
        prefix = "vit." if self.kind == "vit" else ""
        save_file = pytest.importorskip("safetensors.numpy").save_file
        save_file({prefix + x: y for x, y in self.tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({**CONFIGS[self.kind], **changes}))
        processor = {"image_mean": MEAN, "image_std": STD, "size": {"height": SIDE, "width": SIDE}}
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
        x *= (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
        return self._linear(x, second, width, 4 * width, *ones)

    def _convnext(self, x):
        x = self._norm(self._patches(x, "stem.0", WIDTH, 4), "stem.1")
        for stage, width in enumerate((WIDTH, 2 * WIDTH)):
            if stage:
                x = self._norm(x, "stages.1.downsample.0")
                x = self._patches(x, "stages.1.downsample.1", width, 2)
            name, side = f"stages.{stage}.blocks.0", x.shape[1]
            kernel = self._tensor(f"{name}.conv_dw.weight", width, 1, 7, 7)
            padded = np.pad(x, [(0, 0), (3, 3), (3, 3), (0, 0)])
            y = self._tensor(f"{name}.conv_dw.bias", width)
            for row, column in np.ndindex(7, 7):
                y = y + padded[:, row:, column:][:, :side, :side] * kernel[:, 0, row, column]
            y = self._mlp(self._norm(y, f"{name}.norm"), f"{name}.mlp.fc1", f"{name}.mlp.fc2", 1, 1)
            x = x + y * self._tensor(f"{name}.gamma", width)
        return self._norm(x.mean((1, 2)), "head.norm")

    def _transformer(self, x):
        is_timm, count = self.kind == "timm_vit", len(x)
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
        x = self._norm(x, "norm" if is_timm else "layernorm")
        return np.c_[x[:, 0], x[:, 1:].mean(1)] if self.kind == "dinov2" else x[:, 0]

    def _attention(self, x, block):
        if self.kind == "timm_vit":
            parts = np.split(self._linear(x, f"{block}.attn.qkv", 3 * WIDTH), 3, -1)
        else:
            names = (f"{block}.attention.attention.{y}" for y in ("query", "key", "value"))
            parts = [self._linear(x, name, WIDTH) for name in names]
        query, key, value = (y.reshape(len(x), -1, HEADS, WIDTH // HEADS) for y in parts)
        odds = np.exp(np.einsum("bqhc,bkhc->bhqk", query, key) / (WIDTH // HEADS) ** 0.5)
        shares = odds / odds.sum(-1, keepdims=True)
        return np.einsum("bhqk,bkhc->bqhc", shares, value).reshape(x.shape)

    def _scaled(self, x, name):
        return x * self._tensor(f"{name}.lambda1", WIDTH) if self.kind == "dinov2" else x
