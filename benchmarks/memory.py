"""Peak memory: against accumulation and a run's length, with recomputation, and over releases."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import ROOT, checkout, train
from benchmarks.speed import CASES

_LAST_RELEASE = "4e7a0e8"
_RESNET50_SPLITS = (
    "conv2_block1_out conv2_block3_out conv3_block2_out conv3_block4_out conv4_block4_out"
)


def accumulation(scratch: Path) -> None:
    few, many = (
        train(
            scratch / str(count),
            config="cifar10_resnet20",
            synthetic_data="host",
            gradient_accumulation_count=count,
            weight_updates_per_epoch=2,
        )[0].peak_mib
        for count in (8, 256)
    )
    print(f"Peak at 8 accumulation steps {few:.0f} MiB, at 256 {many:.0f} MiB: {many / few:.2f}x.")


def length(scratch: Path) -> None:
    short, long = (
        train(
            scratch / str(epochs),
            config="cifar10_resnet20",
            synthetic_data="host",
            weight_updates_per_epoch=20,
            num_epochs=epochs,
        )[0].peak_mib
        for epochs in (2, 20)
    )
    print(f"Peak over 40 updates {short:.0f} MiB, over 400 {long:.0f} MiB: {long / short:.2f}x.")


def recomputation(scratch: Path) -> None:
    """Activations are what grows with the micro-batch, so two sizes give their cost per image."""
    small, large = 8, 24
    per_image, statistics = {}, {}
    for recompute in (False, True):
        peaks = [
            train(
                scratch / f"{recompute}-{size}",
                dataset="imagenet",
                synthetic_data="host",
                model_name="resnet50",
                precision="32.32",
                micro_batch_size=size,
                weight_updates_per_epoch=1,
                pipeline_splits=_RESNET50_SPLITS,
                pipeline_schedule="Sequential",
                recomputation=recompute,
            )[0].peak_mib
            for size in (small, large)
        ]
        per_image[recompute] = (peaks[1] - peaks[0]) / (large - small)
        (checkpoint,) = (scratch / f"{recompute}-{large}" / "checkpoints").iterdir()
        with np.load(checkpoint) as state:
            statistics[recompute] = np.concatenate([state[x] for x in state if "moving_" in x])
    print(
        f"ResNet-50's activations per image: {per_image[False]:.0f} MiB, with recomputation "
        f"{per_image[True]:.0f} MiB: {per_image[True] / per_image[False]:.2f}x. Largest difference "
        f"in the statistics: {np.abs(statistics[True] - statistics[False]).max():.2g}."
    )


def release(scratch: Path) -> None:
    """The training cases of `speed`, beside the last release."""
    programs = checkout(_LAST_RELEASE, scratch), ROOT
    for case in (x for x in CASES if not x.features and x.name != "keras-convnext"):
        options = {**case.options(None), "weight_updates_per_epoch": 3}
        before, now = (
            train(scratch / f"{case.name}-{x.name}", x, config="cifar10_resnet20", **options)[0]
            for x in programs
        )
        print(
            f"{case.title}: {now.peak_mib:,.0f} MiB, and {before.peak_mib:,.0f} in the last "
            f"release: {now.peak_mib / before.peak_mib:.2f}x.",
            flush=True,
        )


def main() -> None:
    parts = {part.__name__: part for part in (accumulation, length, recomputation, release)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
