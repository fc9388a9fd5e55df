"""How often a heat map's peak lies on a defect that is drawn onto real photos.

Half of 260 photos get a blot or a scratch of 16 to 28 pixels. A head on DINOv2 and a whole
ResNet-18 learn from 160 of them. A hit is a peak within the defect's box, on the others.
"""

from __future__ import annotations

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import ipu_train

_SIDE = 224
_TRAINED = 160
_IMAGES = 260
_COLOURS = [(20, 20, 20), (230, 230, 230), (150, 50, 30)]
_MODELS: dict[str, dict[str, object]] = {
    "A head on DINOv2": {"effort": "quick"},
    "ResNet-18": {
        "model_name": "resnet18",
        "tune_below": None,
        "num_epochs": 4,
        "learning_rate": 1e-3,
    },
}


def write_defects(photos: list[Path], folder: Path, seed: int) -> dict[Path, tuple[int, ...]]:
    """Writes the set, and gives the box of each validation image's defect."""
    rng = random.Random(seed)
    rng.shuffle(photos)
    boxes: dict[Path, tuple[int, ...]] = {}
    for number, photo in enumerate(photos[:_IMAGES]):
        image = Image.open(photo).convert("RGB").resize((_SIDE, _SIDE))
        split = "train" if number < _TRAINED else "val"
        path = folder / split / ("good", "defect")[number % 2] / f"{rng.getrandbits(40):x}.png"
        if number % 2:
            box = _draw_defect(image, rng)
            boxes.update({path: box} if split == "val" else {})
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    return boxes


def _draw_defect(image: Image.Image, rng: random.Random) -> tuple[int, ...]:
    width, height = (rng.randint(16, 28) for _ in range(2))
    left, top = (rng.randint(2, _SIDE - 4 - side) for side in (width, height))
    box = left, top, left + width, top + height
    colour = rng.choice(_COLOURS)
    if rng.random() < 0.5:
        ImageDraw.Draw(image).ellipse(box, fill=colour)
    else:
        ImageDraw.Draw(image).line(box, fill=colour, width=4)
    return box


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="+", metavar="PHOTO")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Model | Accuracy | Peaks on the defect |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "defects")
        boxes = write_defects(sorted(arguments.photos), folder, arguments.seed)
        for number, (title, options) in enumerate(_MODELS.items()):
            places = {"dataset_path": folder, "run_dir": Path(scratch, str(number))}
            run = ipu_train.train("finetune", config_path=None, seed=1, **places, **options)
            maps = run.explain(list(boxes))
            rows, columns = np.divmod(maps.reshape(len(maps), -1).argmax(axis=1), _SIDE)
            left, top, right, bottom = np.transpose(list(boxes.values()))
            hits = (left <= columns) & (columns <= right) & (top <= rows) & (rows <= bottom)
            accuracy = (run.summary or {})["validation_accuracy"]
            print(f"| {title} | {accuracy:.0%} | {hits.mean():.0%} |", flush=True)


if __name__ == "__main__":
    main()
