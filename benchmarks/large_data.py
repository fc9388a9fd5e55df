"""How the time and memory of reading a data set, and of a run on it, grow with its size."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import Measured, run_python, train

# A title, the images and classes of the two sets, and whether a table gives the classes.
GROWTH = {
    "images": ("Images: 5,000 to 50,000", [(5_000, 10), (50_000, 10)], False),
    "table": ("Images, with a label table", [(5_000, 10), (50_000, 10)], True),
    "classes": ("Classes: 1,000 to 10,000, of 3 images", [(3_000, 1_000), (30_000, 10_000)], False),
}


def write_data(folder: Path, images: int, classes: int, size: tuple[int, int], table: bool) -> None:
    """Smooth random JPEGs, in class folders or loose with a table."""
    generator, rows = np.random.default_rng(0), ["filename,label"]
    for number in range(images):
        label = f"class {number % classes}"
        path = folder / ("" if table else label) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = generator.integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
        Image.fromarray(coarse).resize(size).save(path, quality=85)
        rows.append(f"{path.name},{label}")
    if table:
        (folder / "labels.csv").write_text("\n".join(rows))


def growth(scratch: Path, names: list[str]) -> None:
    print("| Ten times the | Command | Seconds | Ratio | Peak MiB | Ratio |\n" + "|---" * 6 + "|")
    for number, (title, sizes, table) in enumerate(GROWTH[name] for name in names):
        results: dict[str, list[Measured]] = {"`inspect`": [], "A run": []}
        for images, classes in sizes:
            folder = scratch / f"growth-{number}-{images}"
            write_data(folder / "data", images, classes, (32, 32), table)
            command = ["train.py", "inspect", str(folder / "data")]
            results["`inspect`"].append(run_python(command, XDG_CACHE_HOME=str(folder / "cache")))
            options = {"dataset": "folder", "dataset_path": folder / "data", "image_size": 8}
            options.update(config="quickstart", weight_updates_per_epoch=2, validation=True)
            results["A run"].append(train(folder / "run", **options)[0])
        for name, (small, large) in results.items():
            seconds = (
                f"{small.seconds:.1f}, {large.seconds:.1f} | {large.seconds / small.seconds:.1f}"
            )
            peaks = f"{small.peak_mib:.0f}, {large.peak_mib:.0f}"
            ratio = large.peak_mib / small.peak_mib
            print(f"| {title} | {name} | {seconds} | {peaks} | {ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=GROWTH)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        growth(Path(scratch), [arguments.only] if arguments.only else list(GROWTH))


if __name__ == "__main__":
    main()
