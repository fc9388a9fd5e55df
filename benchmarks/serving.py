"""A trained transformer in use, beside OpenVINO, ONNX Runtime and PyTorch's export.

It takes a folder of classes, on which it fits heads to DINOv2 and SigLIP 2. The peers run timm's
export of the same network. Each ratio says how many times as fast we are.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from statistics import median
from typing import Callable, Iterator, NamedTuple

from benchmarks.measuring import run_peer, run_python, spread

_MODELS = {"dinov2": "dinov2_small_multipool", "siglip2": "siglip2_base"}
_IMAGES = {"dinov2": 128, "siglip2": 64}


class Case(NamedTuple):
    """Two measurements in the same `unit`: images a second, or seconds."""

    title: str
    peer_title: str
    unit: str
    ours: Callable[[], float]
    peer: Callable[[], float]


def prepare(folder: Path, scratch: Path) -> None:
    for name, model in _MODELS.items():
        options = [f"--model-name={model}", "--tune-below=0", f"--run-dir={scratch / name}"]
        run_python(["train.py", "--config=finetune", f"--dataset-path={folder}", *options])
        quantize = ["--quantize"] if name == "dinov2" else []
        run_peer(["-m", "benchmarks.pytorch_export", name, f"{scratch}/{name}.onnx", *quantize])
    export = ["train.py", "export", str(scratch / "dinov2")]
    run_python([*export, f"--output={scratch}/ours.onnx"])
    int8 = run_python([*export, f"--output={scratch}/int8-ours.onnx", "--quantize=int8"])
    print(f"The int8 export took {int8.seconds:.0f} s and {int8.peak_mib:,.0f} MiB.\n")


def cases(scratch: Path, image: Path) -> Iterator[Case]:
    def predict(name: str, precision: str) -> Callable[[], float]:
        arguments = [str(scratch / name), "224", str(_IMAGES[name]), f"--predict={precision}"]
        return lambda: float(run_python(["-m", "benchmarks.embedding", *arguments]).output)

    def served(file: str, runtime: str) -> Callable[[], float]:
        command = ["-m", "benchmarks.onnx_speed", str(scratch / file), runtime]
        return lambda: float(run_python(command).output)

    def our_export() -> float:
        output = scratch / "timed.onnx"
        output.unlink(missing_ok=True)
        return run_python(["train.py", "export", f"{scratch}/dinov2", f"--output={output}"]).seconds

    def peers_export() -> float:
        return run_peer(["-m", "benchmarks.pytorch_export", "dinov2", f"{scratch}/x.onnx"]).seconds

    speed = "images/s"
    for name, title in (("dinov2", "DINOv2"), ("siglip2", "SigLIP 2")):
        ours = predict(name, "auto")
        yield Case(
            f"{title}, `--precision auto`",
            "OpenVINO",
            speed,
            ours,
            served(f"{name}.onnx", "openvino"),
        )
    in_float32 = predict("dinov2", "32.32"), served("dinov2.onnx", "onnxruntime")
    yield Case("DINOv2, `predict` in float32", "ONNX Runtime", speed, *in_float32)
    in_int8 = served("int8-ours.onnx", "onnxruntime"), served("int8-dinov2.onnx", "onnxruntime")
    yield Case("Our int8 file in ONNX Runtime", "Its dynamic quantization", speed, *in_int8)
    yield Case("The whole `export` command", "PyTorch's export", "s", our_export, peers_export)
    file = str(scratch / "ours.onnx")
    yield Case(
        "The first answer of `predict model.onnx`",
        "A script for ONNX Runtime",
        "s",
        lambda: run_python(["train.py", "predict", file, str(image)]).seconds,
        lambda: (
            run_python(
                ["-m", "benchmarks.onnx_speed", file, "onnxruntime", "--once", str(image)]
            ).seconds
        ),
    )


def row(case: Case, repeats: int) -> str:
    rounds = [(case.ours(), case.peer()) for _ in range(repeats)]
    ratios = [peer / ours if case.unit == "s" else ours / peer for ours, peer in rounds]
    ours, peer = (f"{median(x):.3g} {case.unit}" for x in zip(*rounds))
    return f"| {case.title} | {ours} | {case.peer_title}, {peer} | {spread(ratios)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    image = next(x for x in sorted(folder.rglob("*")) if x.suffix.lower() in (".jpg", ".png"))
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder, Path(scratch))
        print("| Work | ipu-train | Peer | Ratio |\n|---|---|---|---|")
        for case in cases(Path(scratch), image):
            print(row(case, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
