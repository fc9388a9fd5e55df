"""Prints the images a second of `Run.embed` or `Run.predict`, once its graph is built."""

from __future__ import annotations

import argparse
import time
from functools import partial

import numpy as np

import ipu_train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("image_size", type=int)
    parser.add_argument("images", type=int)
    parser.add_argument("--predict", metavar="PRECISION", help="Predict, in place of embed.")
    arguments = parser.parse_args()
    run = ipu_train.load_run(arguments.run_dir)
    size = arguments.image_size
    images = np.random.default_rng(0).integers(0, 256, (arguments.images, size, size, 3), np.uint8)
    method = partial(run.predict, precision=arguments.predict) if arguments.predict else run.embed
    method(images[: len(images) // 8])
    start = time.perf_counter()
    method(images)
    print(len(images) / (time.perf_counter() - start))


if __name__ == "__main__":
    main()
