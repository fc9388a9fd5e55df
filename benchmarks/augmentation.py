"""The speed of `cifar10_resnet20` with every augmentation on, against crop and flip alone."""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measuring import spread, train

_ALL = {"auto_augment": "trivial", "random_erasing": 0.25, "mixup": 0.2, "cutmix": 1}


def run(**options: Any) -> tuple[str, float]:
    """The run's profile, if it makes one, and its images a second."""
    with tempfile.TemporaryDirectory() as folder:
        _, summary = train(Path(folder, "run"), config="cifar10_resnet20", **options)
        profile = Path(folder, "run", "profile.txt").read_text() if "profile" in options else ""
    return profile, summary["images_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset-path", help="CIFAR-10; synthetic images if not given.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--updates", type=int, default=60)
    arguments = parser.parse_args()
    path = arguments.dataset_path
    data = {"dataset_path": os.path.abspath(path)} if path else {"synthetic_data": "host"}
    options = {**data, "weight_updates_per_epoch": arguments.updates}
    rounds = [(run(**options)[1], run(**options, **_ALL)[1]) for _ in range(arguments.repeats)]
    plain, augmented = zip(*rounds)
    ratios = [second / first for first, second in rounds]
    print("| Augmentation | Images/s | Ratio |\n|---|---|---|")
    print(f"| Crop and flip | {spread(plain, ',.0f')} | 1.00 |")
    print(f"| All | {spread(augmented, ',.0f')} | {spread(ratios)} |\n")
    profile, _ = run(**data, **_ALL, weight_updates_per_epoch=1, profile=True)
    print(profile[profile.index("The input pipeline") :].splitlines()[0])


if __name__ == "__main__":
    main()
