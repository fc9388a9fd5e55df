"""`ipu-train export`."""

from __future__ import annotations

from typing import Sequence

from ipu_train.api.run import load_run
from ipu_train.cli.parser import FlagParser, path


def main(argv: Sequence[str]) -> None:
    parser = FlagParser.for_stored_run(
        "export",
        "--output PATH ",
        "Writes a model from `images` in 0-255 to `probabilities` or `values`, and checks it\n"
        "against the trained one. With --device ipu, it is a SavedModel that serves on IPUs, and\n"
        "the options after that one apply. They default to the run's own.",
        "ipu-train export runs/finetune --output model.onnx",
    )
    parser.add_argument(
        "--output",
        metavar="PATH",
        type=path,
        required=True,
        help="A new .onnx or .tflite file, or a new folder for a SavedModel.",
    )
    parser.add_argument(
        "--quantize",
        choices=["int8"],
        help="For .onnx or .tflite: a quarter of the size. It is calibrated on the run's training "
        "images, and kept only if the held-out score holds.",
    )
    parser.add_alarm_flags()
    parser.add_heeded_options()
    arguments, given = parser.parse(argv)
    run = load_run(arguments.run)
    output = run.export(
        arguments.output,
        arguments.checkpoint,
        arguments.quantize,
        positive=arguments.positive,
        false_alarm_rate=arguments.false_alarm_rate,
        **given,
    )
    print(f"Exported to {output}.")
