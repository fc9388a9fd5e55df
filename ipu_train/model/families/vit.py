"""The Vision Transformer (Dosovitskiy et al., 2021).

Its tokens are an image one row high, so that stock layers can crop, pool and scale them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ipu_train.lazy import keras, np
from ipu_train.model.families.published import HALVES, HEAD, published_spec
from ipu_train.model.spec import PER_CHANNEL, Tensor, Weights
from ipu_train.model.starting.pytorch import Layers, converted

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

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
    r"head|classifier": HEAD.format,
}
_CUBIC = -0.75  # PyTorch's parameter of the bicubic kernel. TensorFlow and Pillow have -0.5.


def vit(factory: LayerFactory, x: Tensor, num_classes: int, **sizes: float) -> Tensor:
    """Builds a ViT, whose head sees the class token. `sizes` are the arguments of `encoder`."""
    tokens = encoder(factory, x, **sizes)[-1]  # type: ignore[arg-type]
    return factory.dense(class_token(factory, tokens), HEAD, num_classes)


def encoder(
    factory: LayerFactory,
    x: Tensor,
    depth: int = 12,
    width: int = 384,
    heads: int = 6,
    mlp_width: int = 1536,
    patch: int = 16,
    layer_scale: bool = False,
    epsilon: float = 1e-6,
) -> list[Tensor]:
    """Gives the tokens after each block, then after the final norm. Defaults are ViT-Small's."""
    from ipu_train.compat import keras_api

    layers = keras.layers
    x = factory.patches(x, "patches", width, patch)
    count = x.shape[1] * x.shape[2]
    x = factory.layer(layers.Reshape, "tokens", (1, count, width))(x)
    x = factory.layer(layers.ZeroPadding2D, "class_slot", ((0, 0), (1, 0)))(x)
    # This layer's bias is the position embedding, and its first row is the class token too.
    arguments = {"bias_axes": "tc", "kernel_initializer": "ones"}
    shape = (1, 1 + count, width)
    x = factory.layer(keras_api.EINSUM_DENSE, "positions", "brtc,c->brtc", shape, **arguments)(x)
    outputs = []
    for name in (f"block{number}" for number in range(depth)):
        y = factory.layer_norm(x, f"{name}_attention_norm", epsilon)
        y = _attention(factory, y, name, heads)
        if layer_scale:
            y = factory.layer_scale(y, f"{name}_scale1", 1.0)
        x = factory.add(x, y, f"{name}_attention_add")
        y = factory.mlp(factory.layer_norm(x, f"{name}_mlp_norm", epsilon), name, mlp_width)
        if layer_scale:
            y = factory.layer_scale(y, f"{name}_scale2", 1.0)
        x = factory.add(x, y, f"{name}_add")
        outputs.append(x)
    return [*outputs, factory.layer_norm(x, "final_norm", epsilon)]


def class_token(factory: LayerFactory, tokens: Tensor) -> Tensor:
    others = ((0, 0), (0, tokens.shape[2] - 1))
    token = factory.layer(keras.layers.Cropping2D, "class_token", others)(tokens)
    return factory.layer(keras.layers.Flatten, "class_features")(token)


def _attention(factory: LayerFactory, x: Tensor, name: str, heads: int) -> Tensor:
    """Applies self-attention from `Dense` layers, faster on a CPU than `MultiHeadAttention`."""
    layers, (_, _, count, width) = keras.layers, x.shape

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


def from_pytorch(tensors: Weights, image_size: Sequence[int]) -> Weights:
    """Renames the weights of timm's or `transformers`' ViT or DINOv2, and resizes its positions."""
    weights = {x.replace("embeddings.", ""): y for x, y in converted(tensors, _LAYERS).items()}
    for name in [name for name in weights if "_qkv/" in name]:
        parts = np.split(weights.pop(name), 3, axis=-1)
        weights.update({name.replace("qkv", role): x for role, x in zip(_PROJECTIONS, parts)})
    patch, _, _, width = weights["patches/kernel"].shape
    for name in [x for x in weights if x.endswith(tuple(f"{y}/kernel" for y in _PROJECTIONS))]:
        weights.setdefault(name.replace("kernel", "bias"), np.zeros(width, np.float32))
    table = weights.pop("pos_embed" if "pos_embed" in weights else "position_embeddings")[0]
    side = round((len(table) - 1) ** 0.5)
    rows, columns = (_bicubic_matrix(side, length // patch) for length in image_size)
    grid = np.einsum(
        "hi,wj,ijc->hwc", rows, columns, table[1:].reshape(side, side, -1), optimize=True
    )
    first = table[:1] + weights.pop("cls_token")[0]
    weights["positions/bias"] = np.r_[first, grid.reshape(-1, width)].astype(np.float32)
    weights["positions/kernel"] = np.ones(width, np.float32)
    return weights


def _bicubic_matrix(old: int, new: int) -> np.ndarray:
    """`[new, old]` weights that resize as PyTorch does, with no antialiasing."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance = np.abs(centres - taps)
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
    far = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.where(distance <= 1, near, far)
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)])


_REPOSITORY = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
SPECS = [published_spec("vit_small", vit, 16, _REPOSITORY, from_pytorch, HALVES, HALVES)]
