"""`ipu-train compare`."""

from __future__ import annotations

from typing import Sequence

from ipu_train.cli.parser import FlagParser, path
from ipu_train.runs.directory import RunDirectory


def main(argv: Sequence[str]) -> None:
    parser = FlagParser(
        "compare",
        usage="%(prog)s RUN_DIR RUN_DIR",
        description="Scores two runs on the held-out images that they share, and says whether the\n"
        "difference is more than luck. Where their labels differ, the second run's count.",
        epilog="example:\n  ipu-train compare runs/finetune runs/finetune-2",
    )
    parser.add_argument("runs", metavar="RUN_DIR", type=path, nargs=2, help="A finished run.")
    arguments, _ = parser.parse(argv)
    from ipu_train.results.comparison import compare

    print(*compare(*map(RunDirectory, arguments.runs)).lines(), sep="\n")
