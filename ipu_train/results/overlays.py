"""Drawing heat maps over photos."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable, Iterable, Iterator

import numpy as np
from PIL import Image

from ipu_train.data.images.decoding import read_image
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.errors import UserError
from ipu_train.files import replacing, reporting_write_errors
from ipu_train.results.prediction import Answers

_LARGEST_SIDE = 1024
_SMALLEST_SIDE = 256
# From no evidence to the most: its colour, and how much of the photo that covers.
_RAMP = np.array([[0, 0, 60, 110], [200, 30, 60, 110], [255, 140, 0, 140], [255, 255, 120, 170]])


def shown(photo: Image.Image, largest_side: int) -> Image.Image:
    """Brings a photo to a size at which it can be seen, in RGB."""
    scale = min(largest_side, max(*photo.size, _SMALLEST_SIDE)) / max(photo.size)
    size = max(round(photo.width * scale), 1), max(round(photo.height * scale), 1)
    return photo.convert("RGB").resize(size, Image.Resampling.BILINEAR)


def overlaid(photo: Image.Image, heat: np.ndarray, box: tuple[float, ...]) -> Image.Image:
    """Draws a map over the `box` that the model saw: left, top, right and bottom, as shares."""
    left, top, right, bottom = np.rint(np.multiply(box, photo.size * 2)).astype(int).tolist()
    levels = Image.new("F", photo.size)
    size = max(right - left, 1), max(bottom - top, 1)
    levels.paste(Image.fromarray(heat).resize(size, Image.Resampling.BILINEAR), (left, top))
    stops = np.linspace(0, 1, len(_RAMP))
    colours = np.dstack([np.interp(np.asarray(levels), stops, channel) for channel in _RAMP.T])
    veil = Image.fromarray(colours.astype(np.uint8))
    return Image.alpha_composite(photo.convert("RGBA"), veil).convert("RGB")


def with_heatmaps(
    batches: Iterable[Answers],
    explain: Callable[[np.ndarray], np.ndarray],
    preprocessing: Preprocessing,
    folder: Path,
) -> Iterator[Answers]:
    """Passes answers on, and writes each file's heat map into a new or empty folder."""
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"--heatmaps {folder} exists already. Name a new or empty folder.")
    with reporting_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)

    def passed_on() -> Iterator[Answers]:
        for answers in batches:
            paths = list(map(str, answers.names))
            images = [read_image(path, preprocessing.for_prediction()) for path in paths]
            maps = explain(np.stack([preprocessing.prepare(x.pixels) for x in images]))
            for path, decoded, heat in zip(paths, images, maps):
                photo = shown(decoded.image, _LARGEST_SIDE)
                drawn = overlaid(photo, heat, preprocessing.seen_box(decoded.pixels.shape[:2]))
                with replacing(_free_name(folder, Path(path).stem)) as partial:
                    drawn.save(partial, "JPEG", quality=90)
            yield answers

    return passed_on()


def _free_name(folder: Path, stem: str) -> Path:
    """Files in several folders may share a name, so later ones are numbered."""
    path = folder / f"{stem}.jpg"
    number = 1
    while path.exists():
        number += 1
        path = folder / f"{stem}-{number}.jpg"
    return path
