"""`ipu-train evaluate`."""

from __future__ import annotations

import json
from typing import Sequence

from ipu_train import api
from ipu_train.cli.parser import FlagParser


def main(argv: Sequence[str]) -> None:
    parser = FlagParser.for_stored_run(
        "evaluate",
        "",
        "Scores a run's model, and prints the result as JSON. The data defaults to the run's own.\n"
        "It computes in float32, or with --precision auto in a CPU's fastest arithmetic.\n"
        "The other precisions and the pipeline are for IPUs.",
        "ipu-train evaluate runs/finetune --dataset-path other-photos",
    )
    parser.add_argument(
        "--split", choices=api.SPLITS, default="validation", help="Which part of the data to score."
    )
    parser.add_heeded_options()
    arguments, given = parser.parse(argv)
    scores = api.load_run(arguments.run).evaluate(arguments.split, arguments.checkpoint, **given)
    print(json.dumps(scores, indent=2))
