"""The image tower of SigLIP (Zhai et al., 2023) and SigLIP 2 (Tschannen et al., 2025).

It is a ViT with no class token, which pools its patches by attention. Our head sees the mean patch
too.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Callable, Sequence

from ipu_train.lazy import keras, np
from ipu_train.model.families import vit
from ipu_train.model.families.published import HALVES, HEAD, published_spec
from ipu_train.model.spec import Tensor, Weights
from ipu_train.model.starting import positions
from ipu_train.model.starting.pytorch import Layers, converted

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

MULTIPOOL = "siglip2_base_multipool"
#: How the names start of the tensors that only compare images with text.
TEXT_TENSORS = ("text_model", "logit")
_BASE_HEADS = 12
_BLOCK = r"encoder\.layers\.(\d+)\."
_LAYERS: Layers = {
    r"embeddings\.patch_embedding": "patches".format,
    _BLOCK + r"layer_norm1": "block{}_attention_norm".format,
    _BLOCK + r"self_attn\.q_proj": "block{}_query".format,
    _BLOCK + r"self_attn\.k_proj": "block{}_key".format,
    _BLOCK + r"self_attn\.v_proj": "block{}_value".format,
    _BLOCK + r"self_attn\.out_proj": "block{}_output".format,
    _BLOCK + r"layer_norm2": "block{}_mlp_norm".format,
    _BLOCK + r"mlp\.fc1": "block{}_expand".format,
    _BLOCK + r"mlp\.fc2": "block{}_reduce".format,
    r"post_layernorm": "final_norm".format,
    r"head\.attention\.out_proj": "pool_output".format,
    r"head\.layernorm": "pool_mlp_norm".format,
    r"head\.mlp\.fc1": "pool_expand".format,
    r"head\.mlp\.fc2": "pool_reduce".format,
    r"classifier": HEAD.format,
}


def siglip(
    factory: LayerFactory,
    x: Tensor,
    num_classes: int,
    depth: int = 12,
    width: int = 768,
    heads: int = _BASE_HEADS,
    mlp_width: int = 3072,
    patch: int = 16,
    epsilon: float = 1e-6,
    pooled_block: int | None = None,
) -> Tensor:
    """Builds the tower. The defaults are those of the base size.

    The head also sees the strongest and the mean patch after any `pooled_block`. The middle of the
    tower has the textures and plain shapes that its end abstracts from.
    """
    x = vit.embedding(factory, x, width, patch, has_class_token=False)
    early: list[Tensor] = []
    for number in range(depth):
        x = vit.block(factory, x, f"block{number}", heads, mlp_width, epsilon, tanh_gelu=True)
        if number == pooled_block:
            early = _pooled_patches(factory, x, epsilon)
    tokens = factory.layer_norm(x, "final_norm", epsilon)
    x = _attention_pool(factory, tokens, heads)
    y = factory.layer_norm(x, "pool_mlp_norm", epsilon)
    pooled = factory.add(x, factory.mlp(y, "pool", mlp_width, tanh_gelu=True), "pool_add")
    mean = factory.layer(keras.layers.GlobalAveragePooling2D, "mean_patch")(tokens)
    features = factory.layer(keras.layers.Concatenate, "features")([pooled, mean, *early])
    return factory.dense(features, HEAD, num_classes)


def _pooled_patches(factory: LayerFactory, tokens: Tensor, epsilon: float) -> list[Tensor]:
    layers = keras.layers
    plain = {"epsilon": epsilon, "center": False, "scale": False}
    tokens = factory.layer(layers.LayerNormalization, "tap_norm", **plain)(tokens)
    return [
        factory.layer(layers.GlobalMaxPooling2D, "strongest_early_patch")(tokens),
        factory.layer(layers.GlobalAveragePooling2D, "mean_early_patch")(tokens),
    ]


def _attention_pool(factory: LayerFactory, tokens: Tensor, heads: int) -> Tensor:
    """Attends with a query that is a weight, so each head's scores are linear in the tokens."""
    layers = keras.layers
    _, _, count, width = tokens.shape
    scores = factory.linear(tokens, "pool_scores", heads)
    scores = factory.layer(layers.Reshape, "pool_scores_split", (count, heads, 1))(scores)
    shares = factory.layer(layers.Softmax, "pool_shares", axis=1)(scores)
    # The pooling below gives a mean, where attention has a sum.
    shares = factory.layer(layers.Rescaling, "pool_shares_scale", float(count))(shares)
    values = factory.linear(tokens, "pool_value", width)
    values = factory.layer(layers.Reshape, "pool_split", (count, heads, width // heads))(values)
    x = factory.layer(layers.Multiply, "pool_weighted")([values, shares])
    x = factory.layer(layers.Reshape, "pool_join", (1, count, width))(x)
    x = factory.layer(layers.GlobalAveragePooling2D, "pool_mean")(x)
    return factory.linear(x, "pool_output", width)


def from_pytorch(tensors: Weights, image_size: Sequence[int], heads: int = _BASE_HEADS) -> Weights:
    """Renames the weights of `transformers`' tower, and resizes its positions."""
    weights = converted(tensors, _LAYERS)
    patch, _, _, width = weights["patches/kernel"].shape
    table = weights.pop("embeddings.position_embedding.weight")
    grid = [side // patch for side in image_size]
    table = positions.resized(table, positions.square_grid(table), grid, antialias=False)
    if f"{HEAD}/kernel" in weights:  # A classifier of `transformers` sees the mean patch alone.
        weights[f"{HEAD}/kernel"] = np.pad(weights[f"{HEAD}/kernel"], ((width, 0), (0, 0)))
    pool = _pool_weights(
        weights.pop("head.probe").ravel(),
        weights.pop("head.attention.in_proj_weight"),
        weights.pop("head.attention.in_proj_bias"),
        heads,
    )
    return {**weights, **vit.position_weights(table), **pool}


def _pool_weights(
    probe: np.ndarray, kernels: np.ndarray, biases: np.ndarray, heads: int
) -> Weights:
    """Folds the pool's query into its keys, given the three projections as PyTorch stacks them."""
    query_kernel, key_kernel, value_kernel = np.split(kernels, 3)
    query_bias, _, value_bias = np.split(biases, 3)
    query = (query_kernel @ probe.astype(np.float64) + query_bias).reshape(heads, -1)
    scores = np.einsum("hd,hdc->ch", query, key_kernel.reshape(*query.shape, -1))
    return {
        "pool_scores/kernel": (scores / query.shape[1] ** 0.5).astype(np.float32),
        # The keys' bias adds the same to each token's score, which a softmax ignores.
        "pool_scores/bias": np.zeros(heads, np.float32),
        "pool_value/kernel": value_kernel.T,
        "pool_value/bias": value_bias,
    }


_SOURCE = "google/siglip2-base-patch16-224@75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
_BUILDERS: dict[str, Callable[..., Tensor]] = {
    "siglip2_base": siglip,
    MULTIPOOL: partial(siglip, pooled_block=6),
}
SPECS = [
    published_spec(name, build, 16, _SOURCE, from_pytorch, HALVES, HALVES, TEXT_TENSORS)
    for name, build in _BUILDERS.items()
]
