"""`ipu-train predict`."""

from __future__ import annotations

import argparse
import sys
from typing import Sequence

from ipu_train import api
from ipu_train.cli.parser import FlagParser
from ipu_train.config.resolve import resolve
from ipu_train.config.values import integer
from ipu_train.errors import UserError
from ipu_train.tasks import TASKS
from ipu_train.training.settings import Settings


def main(argv: Sequence[str]) -> None:
    parser = FlagParser.for_stored_run(
        "predict",
        "IMAGE_OR_FOLDER ... ",
        "Classifies images, and prints CSV with the columns path, label and probability.\n"
        "For regression, they are path, value, low and high.",
        "ipu-train predict runs/finetune new-photos > labels.csv",
    )
    parser.add_argument("pictures", metavar="IMAGE_OR_FOLDER", nargs="+", help="What to classify.")
    parser.add_argument(
        "--top-k", metavar="K", type=_count, help="Rows for each image, likeliest first."
    )
    parser.add_heeded_options()
    # Here the flag takes no value, so that a picture's path may follow it.
    flags = ("--skip-unreadable", "--skip_unreadable")
    arguments, given = parser.parse([f"{word}=true" if word in flags else word for word in argv])
    run = api.load_run(arguments.run, given.get("model-name"))
    skips = resolve(Settings, [given]).data.skip_unreadable
    if arguments.top_k and "top-k" in TASKS[run.task].unused_options:
        raise UserError(f"--top-k has no meaning for {run.task}. Leave it out.")
    paths, answers, task = api.classify(
        run, arguments.pictures, skips, arguments.checkpoint, given.get("precision", "32.32")
    )
    from ipu_train.results.prediction import write_csv

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    write_csv(sys.stdout, paths, answers, task, run.classes, arguments.top_k or 1)


def _count(text: str) -> int:
    try:
        return integer()(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
