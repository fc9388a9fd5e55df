"""`ipu-train evaluate`."""

from __future__ import annotations

import json
from typing import Sequence

from ipu_train.api.arguments import SPLITS
from ipu_train.api.export import load_export
from ipu_train.api.run import load_run
from ipu_train.cli.parser import FlagParser, names_export, refuse_for_export


def main(argv: Sequence[str]) -> None:
    parser = FlagParser.for_stored_run(
        "evaluate",
        "",
        "Scores a run's model, and prints the result as JSON. The data defaults to the run's own.\n"
        "It computes in float32, or with --precision auto in a CPU's fastest arithmetic.\n"
        "The other precisions and the pipeline are for IPUs. An exported .onnx file may stand\n"
        "for RUN_DIR, with --dataset-path.",
        "ipu-train evaluate runs/finetune --dataset-path other-photos",
    )
    parser.add_argument(
        "--split", choices=SPLITS, default="validation", help="Which part of the data to score."
    )
    parser.add_alarm_flags()
    parser.add_heeded_options()
    arguments, given = parser.parse(argv)
    if names_export(arguments.run):
        refuse_for_export(arguments)
        scores = load_export(arguments.run).evaluate(arguments.split, **given)
    else:
        run = load_run(arguments.run)
        scores = run.evaluate(
            arguments.split,
            arguments.checkpoint,
            positive=arguments.positive,
            false_alarm_rate=arguments.false_alarm_rate,
            **given,
        )
    print(json.dumps(scores, indent=2))
