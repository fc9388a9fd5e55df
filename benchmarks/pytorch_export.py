"""A peer of `export`: timm's network to an ONNX file, which is then checked in ONNX Runtime.

It takes `dinov2` or `siglip2`, and the file's path. With `--quantize`, it also writes ONNX
Runtime's dynamic quantization of that file, as `int8-NAME`. The weights are random, which changes
no time but for sparing it their loading.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch

_NETWORKS = {"dinov2": "vit_small_patch14_dinov2", "siglip2": "vit_base_patch16_siglip_224"}


def main() -> None:
    name, output, *flags = sys.argv[1:]
    model = timm.create_model(_NETWORKS[name], img_size=224, num_classes=10).eval()
    images = torch.randn(6, 3, 224, 224)
    axes = {"images": {0: "batch"}}
    # Of PyTorch's two exporters, this is the quicker.
    torch.onnx.export(
        model, images[:2], output, input_names=["images"], dynamic_axes=axes, dynamo=False
    )
    (found,) = onnxruntime.InferenceSession(output).run(None, {"images": images.numpy()})
    with torch.inference_mode():
        np.testing.assert_allclose(found, model(images), atol=1e-3)
    if "--quantize" in flags:
        from onnxruntime.quantization import quantize_dynamic

        path = Path(output)
        quantize_dynamic(path, path.with_name(f"int8-{path.name}"), ["MatMul", "Gemm"])


if __name__ == "__main__":
    main()
