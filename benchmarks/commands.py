"""Times each command and each method of `Run`, with its peak memory, on 1, 300 and 10,000 images.

Every cell is a new process, so it includes the start-up. The images are made-up JPEGs. A run needs
more than one, so what trains or scores begins at 300.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np
from PIL import Image

from benchmarks.measuring import fresh_cache, run_python

_COUNTS = (1, 300, 10_000)
_SIDE = 160
_CLASSES = 3


def write_images(folder: Path, count: int) -> None:
    """Writes blotches, whose class is faintly in their colour."""
    rng = np.random.default_rng(count)
    for number in range(count):
        label = number % _CLASSES
        cells = rng.integers(0, 200, (8, 8, 3)) + 25 * np.eye(_CLASSES, dtype=int)[label]
        path = folder / f"class{label}" / f"{rng.integers(1 << 48):x}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(cells.astype(np.uint8)).resize((_SIDE, _SIDE)).save(path)


def work(scratch: Path, count: int, flags: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields each title with the arguments of Python. One image is given to the run on 300."""
    images = str(scratch / f"images{count}")
    run = str(scratch / f"run{max(count, _COUNTS[1])}")
    exported = f"{run}.onnx"

    def method(call: str) -> list[str]:
        return ["-c", f"import sys, ipu_train; ipu_train.load_run(sys.argv[1]).{call}", run, images]

    if count > 1:
        yield "`inspect`", ["train.py", "inspect", images]
        places = [f"--dataset-path={images}", f"--run-dir={run}"]
        yield (
            "`finetune`, a head",
            ["train.py", "--config=finetune", "--tune-below=0", *places, *flags],
        )
        yield "`evaluate`, `Run.evaluate`", ["train.py", "evaluate", run]
        yield "`compare`, `Run.compare`", ["train.py", "compare", run, run]
        yield "`export` to ONNX, `Run.export`", ["train.py", "export", run, f"--output={exported}"]
        yield "`Run.keras_model`", method("keras_model()")
    yield "`predict`, `Run.predict`, `Run.predict_rows`", ["train.py", "predict", run, images]
    yield "`predict --precision auto`", ["train.py", "predict", run, images, "--precision=auto"]
    yield "`predict model.onnx`", ["train.py", "predict", exported, images]
    yield "`Run.embed`", method("embed(sys.argv[2])")
    yield "`Run.explain`", method("explain(sys.argv[2])")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-name", default="resnet18")
    parser.add_argument("--image-size", default="64")
    arguments = parser.parse_args()
    flags = [f"--model-name={arguments.model_name}", f"--image-size={arguments.image_size}"]
    cells: dict[str, dict[int, str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        cache = fresh_cache(scratch)
        for count in (*_COUNTS[1:], _COUNTS[0]):
            write_images(scratch / f"images{count}", count)
            for title, command in work(scratch, count, flags):
                measured = run_python(command, **cache)
                cell = f"{measured.seconds:.1f} s, {measured.peak_mib:,.0f} MiB"
                cells.setdefault(title, {})[count] = cell
        report = (scratch / f"run{_COUNTS[-1]}" / "report.html").stat().st_size
    print(f"| Images | {' | '.join(f'{x:,}' for x in _COUNTS)} |\n|---{'|---' * len(_COUNTS)}|")
    for title, own in cells.items():
        print(f"| {title} | {' | '.join(own.get(count, '') for count in _COUNTS)} |")
    print(f"\nThe report on {_COUNTS[-1]:,} images takes {report / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
