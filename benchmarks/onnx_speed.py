"""Prints an ONNX file's images a second in `openvino` or `onnxruntime`, at its default settings.

It gives the better of two batch sizes. With `--once`, it only classifies one image, as a script
that is timed whole. `serving` runs this.
"""

from __future__ import annotations

import sys
import time
from typing import Callable, Sequence

import numpy as np

_SECONDS = 1.5
_BATCHES = (1, 8)


def loaded(path: str, runtime: str) -> tuple[Callable[[np.ndarray], object], Sequence[int]]:
    """Gives the function that runs the file, and the shape of an image."""
    if runtime == "openvino":
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        model = openvino.Core().compile_model(path, "CPU")
        return model, [x.get_length() for x in model.input().partial_shape[1:]]
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda images: session.run(None, {"images": images}), session.get_inputs()[0].shape[1:]


def speed(run: Callable[[np.ndarray], object], images: np.ndarray) -> float:
    run(images)
    start = time.perf_counter()
    count = 0
    while (seconds := time.perf_counter() - start) < _SECONDS:
        run(images)
        count += len(images)
    return count / seconds


def main() -> None:
    path, runtime, *flags = sys.argv[1:]
    run, shape = loaded(path, runtime)
    if flags:
        from PIL import Image

        image = Image.open(flags[1]).convert("RGB").resize((shape[1], shape[0]))
        run(np.asarray(image, np.float32)[None])
        return
    images = np.random.default_rng(0).uniform(0, 255, (max(_BATCHES), *shape)).astype(np.float32)
    print(max(speed(run, images[:size]) for size in _BATCHES))


if __name__ == "__main__":
    main()
