"""`ipu-train inspect`."""

from __future__ import annotations

import sys
from typing import Sequence

from ipu_train.cli.parser import FlagParser, path
from ipu_train.config.recipes import from_python
from ipu_train.config.resolve import resolve
from ipu_train.data.settings import DataSettings
from ipu_train.logs import printable
from ipu_train.runs.directory import DEFAULT_PARENT


def main(argv: Sequence[str]) -> None:
    parser = FlagParser(
        "inspect",
        usage="%(prog)s PATH [--OPTION VALUE ...]",
        description="Shows how a run would read a folder of images: its classes, splits and\n"
        "groups, the skipped files, the images' sizes, the imbalance and the duplicates.",
        epilog="example:\n  ipu-train inspect photos --labels labels.csv",
    )
    parser.add_argument("path", metavar="PATH", type=path, help="The folder of images.")
    parser.add_argument(
        "--output",
        metavar="FILE.csv",
        type=path,
        help="Write each image's path, label, split and group. --labels reads that table back.",
    )
    parser.add_heeded_options()
    arguments, given = parser.parse(argv)
    folder = from_python({"dataset": "folder", "dataset_path": arguments.path}, "PATH")
    from ipu_train.data.inspection import inspect_folder
    from ipu_train.runs.previous import previous_run

    settings = resolve(DataSettings, [folder, given])
    previous = previous_run(DEFAULT_PARENT, settings)
    lines = inspect_folder(
        settings, previous.record.examples if previous else None, arguments.output
    )
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(printable("\n".join(lines)))
