"""`ipu-train predict`."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING, Sequence

from ipu_train.api import export as exports
from ipu_train.api import run as runs
from ipu_train.api.arguments import wanted_alarm
from ipu_train.cli.parser import FlagParser, names_export, path, refuse_for_export
from ipu_train.config.recipes import Overrides
from ipu_train.config.resolve import resolve
from ipu_train.config.values import integer
from ipu_train.errors import UserError
from ipu_train.tasks import Task
from ipu_train.training.settings import Settings

if TYPE_CHECKING:
    from ipu_train.results.prediction import Predictor


def main(argv: Sequence[str]) -> None:
    arguments, given = _parse(argv)
    skips = resolve(Settings, [given]).data.skip_unreadable
    if names_export(arguments.run):
        refuse_for_export(arguments, set(given) - {"skip-unreadable"})
        predictor: Predictor = exports.predictor_of(exports.load_export(arguments.run))
        task = predictor.task
        _check_top_k(arguments.top_k, task)
        answers = predictor.stream(arguments.images, skips)
    else:
        loader = runs.loader_of(runs.load_run(arguments.run, given.get("model-name")))
        _check_top_k(arguments.top_k, loader.task)
        wanted = wanted_alarm(arguments.positive, arguments.false_alarm_rate, arguments.checkpoint)
        with_alarm = loader.task_with_alarm(wanted)
        predictor = loader.predictor(arguments.checkpoint, given.get("precision", "32.32"))
        task = with_alarm or predictor.task
        answers = predictor.stream(arguments.images, skips)
        if arguments.heatmaps:
            from ipu_train.results.overlays import with_heatmaps

            explainer = loader.explainer(arguments.checkpoint, task)
            answers = with_heatmaps(answers, explainer, predictor.preprocessing, arguments.heatmaps)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    predictor.write_csv(sys.stdout, answers, task, arguments.top_k or 1)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, Overrides]:
    parser = FlagParser.for_stored_run(
        "predict",
        "IMAGE_OR_FOLDER ... ",
        "Classifies images, and prints CSV with the columns path, label, probability and\n"
        "unfamiliar. For regression, value, low and high are in place of the middle two.\n"
        "An exported .onnx file may stand for RUN_DIR.",
        "ipu-train predict runs/finetune new-photos > labels.csv",
    )
    parser.add_argument("images", metavar="IMAGE_OR_FOLDER", nargs="+", help="What to classify.")
    parser.add_argument(
        "--top-k", metavar="K", type=_count, help="Rows for each image, likeliest first."
    )
    parser.add_argument(
        "--heatmaps",
        metavar="FOLDER",
        type=path,
        help="A new folder for each image with its heat map, which shows where the model looks.",
    )
    parser.add_alarm_flags()
    parser.add_heeded_options()
    # Here the flag takes no value, so that an image's path may follow it.
    flags = ("--skip-unreadable", "--skip_unreadable")
    return parser.parse([f"{word}=true" if word in flags else word for word in argv])


def _check_top_k(top_k: int | None, task: Task) -> None:
    if top_k and "top-k" in task.unused_options:
        raise UserError(f"--top-k has no meaning for {task.name}. Leave it out.")


def _count(text: str) -> int:
    try:
        return integer()(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
