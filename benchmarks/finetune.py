"""`finetune`, beside three short PyTorch scripts: two regressions on frozen features, and a ResNet.

Each folder needs `train/` and `val/`, with a folder for each class, or a `labels.csv` as
`pytorch_regression` describes it, for which there is no ResNet. The times are those of the whole
commands, with no features cached, so run it once beforehand to download the weights.
"""

from __future__ import annotations

import argparse
import csv
import json
import tempfile
from pathlib import Path
from typing import Sequence

from benchmarks.measuring import Measured, fresh_cache, run_peer, run_python
from ipu_train.tasks import TASKS

_PEERS = {
    "DINOv2": ("benchmarks.pytorch_regression", "dinov2"),
    "SigLIP 2": ("benchmarks.pytorch_regression", "siglip2"),
    "ResNet-18": ("benchmarks.pytorch_resnet",),
}
_COLUMNS = ("Set", *_PEERS, "`finetune`", "Seconds", "Of the peers' together", "Peak MiB")


def row(folder: Path, flags: Sequence[str], peer_flags: Sequence[str]) -> list[str]:
    has_table = (folder / "labels.csv").is_file()
    peers: dict[str, Measured] = {}
    with tempfile.TemporaryDirectory() as scratch:
        shown = folder if has_table else _without_leaks(folder, Path(scratch))
        for name, (module, *arguments) in _PEERS.items():
            if arguments or not has_table:
                peers[name] = run_peer(["-m", module, str(shown), *arguments, *peer_flags])
        places = [f"--dataset-path={folder}", f"--run-dir={scratch}/run", "--seed=1"]
        ours = run_python(
            ["train.py", "--config=finetune", *places, *flags], **fresh_cache(scratch)
        )
        summary = json.loads(Path(scratch, "run/summary.json").read_text())
    task = TASKS[summary["task"]]
    key = task.main_metric if has_table else "balanced_accuracy"
    metric = task.metrics[key]
    return [
        folder.name,
        *(metric.format(float(peers[x].output)) if x in peers else "" for x in _PEERS),
        metric.format(summary[f"validation_{key}"]),
        f"{ours.seconds:.0f}",
        f"{ours.seconds / sum(peer.seconds for peer in peers.values()):.2f}",
        f"{ours.peak_mib:,.0f}",
    ]


def _without_leaks(folder: Path, scratch: Path) -> Path:
    """Makes a folder of links to the images that we use, so that the peers train on the same."""
    table = scratch / "used.csv"
    run_python(["train.py", "inspect", str(folder), f"--output={table}"])
    with table.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            link = scratch / "used" / row["path"]
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder / row["path"])
    return scratch / "used"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to finetune.")
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    parser.add_argument("--bfloat16-peers", action="store_true", help="For large sets.")
    arguments, flags = parser.parse_known_args()
    peer_flags = ["--bfloat16"] if arguments.bfloat16_peers else []
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    for folder in arguments.folders:
        cells = row(folder.resolve(), flags, peer_flags)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
