"""Prints the images a second of `Run.embed`, once its graph is built. `speed` runs this."""

from __future__ import annotations

import argparse
import time

import numpy as np

import ipu_train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("image_size", type=int)
    parser.add_argument("images", type=int)
    arguments = parser.parse_args()
    run, size = ipu_train.load_run(arguments.run_dir), arguments.image_size
    images = np.random.default_rng(0).integers(0, 256, (arguments.images, size, size, 3), np.uint8)
    run.embed(images[: len(images) // 4])
    start = time.perf_counter()
    run.embed(images)
    print(len(images) / (time.perf_counter() - start))


if __name__ == "__main__":
    main()
