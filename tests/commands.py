"""Running the command line in tests, and making the files that it reads."""

import gzip
import json
import os
import shutil
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ipu_train import cli
from ipu_train.config.recipes import from_python
from ipu_train.config.resolve import resolve
from ipu_train.data.sources import mnist
from ipu_train.runs import checkpoints
from ipu_train.training.settings import Settings
from tests import deadlines
from tests.places import ROOT

# Six updates of the quickstart, with every choice that differs between machines fixed.
SHORT_RUN = {
    "config": "quickstart",
    "device": "cpu",
    "precision": "32.32",
    "seed": 7,
    "num_epochs": 2,
    "weight_updates_per_epoch": 3,
    "micro_batch_size": 4,
    "global_batch_size": 16,
    "image_size": 12,
    "validation": False,
    "validation_micro_batch_size": 250,
    "recalibrate_batches": 0,
    "run_dir": "run",
}


def flags(**options):
    """An option given as None is left out."""
    return [
        f"--{name}={json.dumps(value) if isinstance(value, (dict, list)) else value}"
        for name, value in options.items()
        if value is not None
    ]


def short_run(**changes):
    return flags(**{**SHORT_RUN, **changes})


def settings_of(**options):
    return resolve(Settings, [from_python(options, "test")])


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refused(self, *phrases):
        assert self.status == 2, self.err
        assert "Traceback" not in self.err
        for phrase in phrases:
            assert phrase in self.err, self.err


class Cli:
    def __init__(self, capsys):
        self.devices = 1
        self.cores = 1
        self._capsys = capsys

    def __call__(self, *argv):
        self._capsys.readouterr()
        status = cli.main([str(word) for word in argv])
        return Outcome(status, *self._capsys.readouterr())

    def ok(self, *argv):
        outcome = self(*argv)
        assert outcome.status == 0, outcome.err
        return outcome

    def train(self, **changes):
        return self.ok(*short_run(**changes))

    def options(self, *argv):
        return json.loads(self.ok("--dry-run", *argv).out)


def start_process(argv, folder, **environment):
    inherited = {
        name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"
    }
    return subprocess.Popen(
        [sys.executable, str(ROOT / "train.py"), *argv],
        cwd=folder,
        env={**inherited, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_python(code, *argv, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    command = [sys.executable, "-c", code, *map(str, argv)]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=deadlines.SECONDS
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def final_state(run="run"):
    return checkpoints.newest_whole(Path(run, "checkpoints")).state


def rewind(update, kept="kept", run="run"):
    """Leaves a finished run as if it had stopped at a checkpoint that the folder `kept` holds."""
    for pattern in ("summary.json", "model.*", "final-weights.npz", "checkpoints/*"):
        for path in Path(run).glob(pattern):
            path.unlink()
    shutil.copy(checkpoints.path_in(Path(kept), update), Path(run, "checkpoints"))


def summary(run="run"):
    return json.loads(Path(run, "summary.json").read_text())


def events(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_mnist(folder, train=40, test=10, gzipped=False):
    """Returns the four arrays, in the order of the files."""
    generator = np.random.default_rng(0)
    arrays = []
    for count in (train, test):
        arrays += [
            generator.integers(0, 256, (count, 28, 28), np.uint8),
            np.uint8(np.arange(count) % 10),
        ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in zip(mnist.FILES, arrays):
        data = (
            struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.tobytes()
        )
        (folder / (name + ".gz" * gzipped)).write_bytes(gzip.compress(data) if gzipped else data)
    return arrays


def write_pictures(folder, classes=("blue", "red"), count=10, seed=0):
    """Noisy pictures of various sizes, each class bright in a channel of its own."""
    generator = np.random.default_rng(seed)
    for channel, name in enumerate(classes):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = generator.integers(0, 90, (*generator.integers(14, 30, 2), 3), np.uint8)
            pixels[..., 2 - channel] += 160
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
