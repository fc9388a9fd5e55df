"""The first scan of a folder beside an earlier commit's, and how many images are grouped."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.large_data import write_data
from benchmarks.measuring import ROOT, checkout, run_python, spread
from ipu_train.config.recipes import from_python
from ipu_train.config.resolve import resolve
from ipu_train.data.holdout import hold_out
from ipu_train.data.loading import load_data
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.data.settings import DataSettings

# How many JPEGs, their size, and the sizes to train at.
FOLDERS = {"small": (50_000, (32, 32), (8, 32)), "photos": (300, (3000, 2000), (128, 224))}

# Checks, keeps and splits the images, as a run does first. TensorFlow's import is not timed.
_SCAN = """
import sys, time
sys.path.insert(0, sys.argv[1])
import tensorflow as tf
from ipu_train.config.recipes import from_python
from ipu_train.config.resolve import resolve
from ipu_train.data.loading import load_data
from ipu_train.data.settings import DataSettings
try:
    from ipu_train.data.holdout import hold_out
except ImportError:
    from ipu_train.data.inventory.holdout import hold_out
options = {"dataset": "folder", "dataset_path": sys.argv[2], "image_size": sys.argv[3]}
settings = resolve(DataSettings, [from_python(options, "benchmark")])
tf.constant(0)
start = time.perf_counter()
hold_out(load_data(settings, 0), 0.2)
print(time.perf_counter() - start)
"""


def speed(scratch: Path, commit: str, names: list[str], rounds: int) -> None:
    earlier = checkout(commit, scratch)

    def seconds(source: Path, folder: Path, size: int) -> float:
        arguments = ["-c", _SCAN, str(source), str(folder), str(size)]
        return float(run_python(arguments, XDG_CACHE_HOME=tempfile.mkdtemp(dir=scratch)).output)

    print(f"| JPEGs | image-size | Seconds | At {commit} | Times as fast |\n" + "|---" * 5 + "|")
    for count, (width, height), sizes in map(FOLDERS.__getitem__, names):
        folder = scratch / str(count)
        write_data(folder, count, 10, (width, height), table=False)
        for size in sizes:
            sources = [ROOT, earlier] * rounds
            now, before = np.reshape([seconds(x, folder, size) for x in sources], (-1, 2)).T
            times = f"{np.median(now):.1f} | {np.median(before):.1f} | {spread(list(before / now))}"
            print(f"| {count:,} of {width}x{height} | {size} | {times} |", flush=True)


def wrong_groups(scratch: Path, dataset: str, path: str) -> None:
    """Writes a public set's training images as PNG files in class folders, and groups them."""

    def settings(**options: object) -> DataSettings:
        return resolve(DataSettings, [from_python(options, "benchmark")])

    source = load_data(settings(dataset=dataset, dataset_path=path), 0).train
    for number, (image, label) in enumerate(
        zip(*map(np.asarray, source.decode(np.arange(len(source)), Preprocessing(32, 32))))
    ):
        (scratch / dataset / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(scratch / dataset / str(label) / f"{number}.png")
    folder = settings(dataset="folder", dataset_path=scratch / dataset)
    examples = hold_out(load_data(folder, keeps_pixels=False), 0.2)
    sizes = np.bincount(examples.groups)
    shares = np.bincount(examples.validation.labels) / np.bincount(examples.labels)
    print(
        f"{dataset}: {sizes[sizes > 1].sum():,} of {len(source):,} images are in groups, of at "
        f"most {sizes.max()}. Each class has {shares.min():.2%} to {shares.max():.2%} held out."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="4e7a0e8", help="The commit to compare with.")
    parser.add_argument("--only", choices=FOLDERS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--groups", nargs=2, metavar=("DATASET", "PATH"), help="In place of speed.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.groups:
            wrong_groups(Path(scratch), *arguments.groups)
        else:
            names = [arguments.only] if arguments.only else list(FOLDERS)
            speed(Path(scratch), arguments.against, names, arguments.repeats)


if __name__ == "__main__":
    main()
