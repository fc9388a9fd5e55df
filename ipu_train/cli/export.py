"""`ipu-train export`."""

from __future__ import annotations

from typing import Sequence

from ipu_train import api
from ipu_train.cli.parser import FlagParser, path


def main(argv: Sequence[str]) -> None:
    parser = FlagParser.for_stored_run(
        "export",
        "--output DIR ",
        "Writes a SavedModel from `images` in 0-255 to `probabilities`. With --device ipu,\n"
        "it serves on IPUs, and the options after that one apply. They default to the run's own.",
        "ipu-train export runs/finetune --output served",
    )
    parser.add_argument("--output", metavar="DIR", type=path, required=True, help="A new folder.")
    parser.add_heeded_options()
    arguments, given = parser.parse(argv)
    output = api.load_run(arguments.run).export(arguments.output, arguments.checkpoint, **given)
    print(f"Exported to {output}.")
