"""Laying out a model's weights for our kernels, which all batches then share."""

from __future__ import annotations

import tensorflow as tf

from ipu_train.compat import all_layers, keras
from ipu_train.kernels import token_ops, window_ops
from ipu_train.kernels.binding import Filters, NativeKernels, filter_key
from ipu_train.rewrites.native_layers import is_plain_convolution, native_call
from ipu_train.rewrites.native_tokens import kernel_matrix

# In a narrower layer, scaling the rows costs about what int8 or pairs save.
_NARROWEST_SCALED = 256


def prepared_filters(
    model: keras.Model, kernels: NativeKernels | None, backward: bool, in_pairs: bool = False
) -> Filters:
    """Lays out the weights as they are now, for the forward pass and perhaps the `backward` one.

    With `in_pairs`, the wide dense layers in float32 multiply in pairs, which only the forward
    pass can.
    """
    if kernels is None:
        return {}
    filters = {}
    for layer in all_layers(model):
        dtype = layer.compute_dtype
        matrix = kernel_matrix(layer, kernels)
        for direction in (False, True)[: 1 + backward]:
            if matrix is not None:
                key = filter_key(layer.kernel, direction)
                if in_pairs and dtype == "float32" and _is_wide(matrix):
                    filters[key] = token_ops.pair_kernel(kernels, matrix)
                else:
                    filters[key] = token_ops.prepare_kernel(kernels, dtype, matrix, direction)
            elif is_plain_convolution(layer) and native_call(layer, kernels):
                key = filter_key(layer.kernel, direction, layer.strides)
                filters[key] = window_ops.prepare_filter(
                    kernels, dtype, layer.kernel, layer.strides, direction
                )
    return filters


def quantized_filters(model: keras.Model, kernels: NativeKernels) -> Filters:
    """Gives the kernels of the wide dense layers in int8, for the forward pass alone."""
    filters = {}
    for layer in all_layers(model):
        matrix = kernel_matrix(layer, kernels)
        if matrix is not None and _is_wide(matrix):
            key = filter_key(layer.kernel, backward=False)
            filters[key] = token_ops.quantize_kernel(kernels, layer.compute_dtype, matrix)
    return filters


def _is_wide(matrix: tf.Tensor) -> bool:
    """Whether int8 or pairs are worth it for this kernel, and can hold its sums."""
    return min(matrix.shape) >= _NARROWEST_SCALED and matrix.shape[0] <= token_ops.DEEPEST_SCALED
