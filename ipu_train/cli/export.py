"""`ipu-train export`."""

from __future__ import annotations

from typing import Sequence

from ipu_train.api.run import load_run
from ipu_train.cli.parser import FlagParser, path


def main(argv: Sequence[str]) -> None:
    parser = FlagParser.for_stored_run(
        "export",
        "--output PATH ",
        "Writes a run's model as ONNX, LiteRT or a SavedModel, and checks it against the trained\n"
        "one. It takes `images` from 0 to 255, and gives `probabilities` or `values`. The options\n"
        "below --device are for --device ipu, and default to the run's own.",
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
