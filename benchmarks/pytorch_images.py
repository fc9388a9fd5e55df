"""Reading images for the PyTorch peers of `finetune`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps

SIDE = 224
IMAGENET = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
HALVES = np.full(3, 0.5), np.full(3, 0.5)


def precision() -> torch.autocast:
    """Computes in float32, or in bfloat16 if the script is given `--bfloat16`."""
    return torch.autocast("cpu", torch.bfloat16, enabled="--bfloat16" in sys.argv)


def folder_examples(folder: Path) -> tuple[list[Path], np.ndarray]:
    paths = sorted(folder.glob("*/*"))
    return paths, np.array([path.parent.name for path in paths])


def pixels_of(paths: Sequence[Path]) -> np.ndarray:
    photos = (ImageOps.exif_transpose(Image.open(x)) for x in paths)
    return np.stack([np.asarray(x.convert("RGB").resize((SIDE, SIDE))) for x in photos])


def normalized(
    pixels: np.ndarray, moments: tuple[np.ndarray, np.ndarray] = IMAGENET
) -> torch.Tensor:
    mean, std = np.array(moments, np.float32)
    return torch.from_numpy((np.float32(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
