"""The Vision Transformer (Dosovitskiy et al., 2021).

Its tokens are an image one row high, so that stock layers can crop, pool and scale them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ipu_train.lazy import keras, np
from ipu_train.model.families.published import HALVES, HEAD, published_spec
from ipu_train.model.spec import PER_CHANNEL, Tensor, Weights
from ipu_train.model.starting import positions
from ipu_train.model.starting.pytorch import Layers, converted

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

_EPSILON = 1e-6
_PROJECTIONS = ("query", "key", "value")
_BLOCK = r"(?:blocks|encoder\.layer)\.(\d+)\."
_LAYERS: Layers = {
    r"patch_embed\.proj|embeddings\.patch_embeddings\.projection": "patches".format,
    _BLOCK + r"(?:norm1|layernorm_before)": "block{}_attention_norm".format,
    _BLOCK + r"(?:attn|attention\.attention)\.(qkv|query|key|value)": "block{}_{}".format,
    _BLOCK + r"(?:attn\.proj|attention\.output\.dense)": "block{}_output".format,
    _BLOCK + r"(?:norm2|layernorm_after)": "block{}_mlp_norm".format,
    _BLOCK + r"(?:mlp\.fc1|intermediate\.dense)": "block{}_expand".format,
    _BLOCK + r"(?:mlp\.fc2|output\.dense)": "block{}_reduce".format,
    _BLOCK + r"(?:ls|layer_scale)(\d)\.\w+": ("block{}_scale{}" + PER_CHANNEL).format,
    r"norm|layernorm": "final_norm".format,
    r"fc_norm": "mean_patch_norm".format,
    r"head|classifier": HEAD.format,
}


def vit(
    factory: LayerFactory, x: Tensor, num_classes: int, mean_pool: bool = False, **sizes: float
) -> Tensor:
    """Builds a ViT, whose head sees the class token, or with `mean_pool` the mean patch.

    `sizes` are the arguments of `encoder`.
    """
    *_, last, normalized = encoder(factory, x, **sizes)  # type: ignore[arg-type]
    if not mean_pool:
        return factory.dense(class_token(factory, normalized), HEAD, num_classes)
    patches = patch_tokens(factory, last, "patch_tokens")
    mean = factory.layer(keras.layers.GlobalAveragePooling2D, "mean_patch")(patches)
    features = factory.layer_norm(mean, "mean_patch_norm", sizes.get("epsilon", _EPSILON))
    return factory.dense(features, HEAD, num_classes)


def encoder(
    factory: LayerFactory,
    x: Tensor,
    depth: int = 12,
    width: int = 384,
    heads: int = 6,
    mlp_width: int = 1536,
    patch: int = 16,
    layer_scale: bool = False,
    epsilon: float = _EPSILON,
) -> list[Tensor]:
    """Gives the tokens after each block, then after the final norm. Defaults are ViT-Small's."""
    x = embedding(factory, x, width, patch, has_class_token=True)
    outputs = []
    for number in range(depth):
        x = block(factory, x, f"block{number}", heads, mlp_width, epsilon, layer_scale=layer_scale)
        outputs.append(x)
    return [*outputs, factory.layer_norm(x, "final_norm", epsilon)]


def embedding(
    factory: LayerFactory, x: Tensor, width: int, patch: int, has_class_token: bool
) -> Tensor:
    """Makes a token of each patch, after any class token, and adds their positions."""
    from ipu_train.compat import keras_api

    x = factory.patches(x, "patches", width, patch)
    x = factory.layer(keras.layers.Reshape, "tokens", (1, x.shape[1] * x.shape[2], width))(x)
    if has_class_token:
        x = factory.layer(keras.layers.ZeroPadding2D, "class_slot", ((0, 0), (1, 0)))(x)
    # This layer's bias is the position embedding, and its first row is any class token too.
    arguments = {"bias_axes": "tc", "kernel_initializer": "ones"}
    shape = tuple(x.shape[1:])
    return factory.layer(keras_api.EINSUM_DENSE, "positions", "brtc,c->brtc", shape, **arguments)(x)


def block(
    factory: LayerFactory,
    x: Tensor,
    name: str,
    heads: int,
    mlp_width: int,
    epsilon: float,
    *,
    layer_scale: bool = False,
    tanh_gelu: bool = False,
) -> Tensor:
    """Applies attention and then an MLP, each after a norm and beside a shortcut."""
    y = factory.layer_norm(x, f"{name}_attention_norm", epsilon)
    y = _attention(factory, y, name, heads)
    if layer_scale:
        y = factory.layer_scale(y, f"{name}_scale1", 1.0)
    x = factory.add(x, y, f"{name}_attention_add")
    y = factory.mlp(factory.layer_norm(x, f"{name}_mlp_norm", epsilon), name, mlp_width, tanh_gelu)
    if layer_scale:
        y = factory.layer_scale(y, f"{name}_scale2", 1.0)
    return factory.add(x, y, f"{name}_add")


def patch_tokens(factory: LayerFactory, tokens: Tensor, name: str) -> Tensor:
    return factory.layer(keras.layers.Cropping2D, name, ((0, 0), (1, 0)))(tokens)


def class_token(factory: LayerFactory, tokens: Tensor) -> Tensor:
    others = ((0, 0), (0, tokens.shape[2] - 1))
    token = factory.layer(keras.layers.Cropping2D, "class_token", others)(tokens)
    return factory.layer(keras.layers.Flatten, "class_features")(token)


def _attention(factory: LayerFactory, x: Tensor, name: str, heads: int) -> Tensor:
    """Applies self-attention from `Dense` layers, faster on a CPU than `MultiHeadAttention`."""
    layers = keras.layers
    _, _, count, width = x.shape

    def by_head(role: str) -> Tensor:
        y = factory.linear(x, f"{name}_{role}", width)
        y = factory.layer(layers.Reshape, f"{name}_{role}_split", (count, heads, width // heads))(y)
        return factory.layer(layers.Permute, f"{name}_{role}_heads", (2, 1, 3))(y)

    query, key, value = map(by_head, _PROJECTIONS)
    query = factory.layer(layers.Rescaling, f"{name}_query_scale", (width // heads) ** -0.5)(query)
    y = factory.layer(layers.Attention, f"{name}_attention")([query, value, key])
    y = factory.layer(layers.Permute, f"{name}_tokens", (2, 1, 3))(y)
    y = factory.layer(layers.Reshape, f"{name}_join", (1, count, width))(y)
    return factory.linear(y, f"{name}_output", width)


def from_pytorch(
    tensors: Weights, image_size: Sequence[int], trained_size: Sequence[int] | None = None
) -> Weights:
    """Renames the weights of timm's or `transformers`' ViT or DINOv2, and resizes its positions.

    `trained_size` is the height and width that they were made for, by default a square.
    """
    weights = {x.replace("embeddings.", ""): y for x, y in converted(tensors, _LAYERS).items()}
    for name in [name for name in weights if "_qkv/" in name]:
        parts = np.split(weights.pop(name), 3, axis=-1)
        weights.update({name.replace("qkv", role): x for role, x in zip(_PROJECTIONS, parts)})
    patch, _, _, width = weights["patches/kernel"].shape
    for name in [x for x in weights if x.endswith(tuple(f"{y}/kernel" for y in _PROJECTIONS))]:
        weights.setdefault(name.replace("kernel", "bias"), np.zeros(width, np.float32))
    is_timms = "pos_embed" in weights
    table = weights.pop("pos_embed" if is_timms else "position_embeddings")[0]
    old = [x // patch for x in trained_size] if trained_size else positions.square_grid(table[1:])
    new = [x // patch for x in image_size]
    patches = positions.resized(table[1:], old, new, antialias=is_timms)
    first = table[:1] + weights.pop("cls_token")[0]
    return {**weights, **position_weights(np.r_[first, patches])}


def position_weights(table: np.ndarray) -> Weights:
    """Gives the weights with which `embedding` adds a row of `table` to each token."""
    return {"positions/kernel": np.ones(table.shape[-1], np.float32), "positions/bias": table}


_SOURCE = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k@7e2c55630205e1266030f18370f4c6ed1a514b52"
SPECS = [published_spec("vit_small", vit, 16, _SOURCE, from_pytorch, HALVES, HALVES)]
