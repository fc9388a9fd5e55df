"""Runs that earlier releases stored, on either stack, still open whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ipu_train.model.starting.reading import read_run
from ipu_train.runs.directory import RunDirectory
from tests.commands import events, final_state, summary
from tests.support import ROOT, assert_all_close

STORED = sorted(path for path in (ROOT / "tests" / "stored").iterdir() if path.is_dir())
pytestmark = pytest.mark.parametrize("stored", STORED, ids=lambda x: x.name)


def test_its_model_has_the_stored_weights_and_score(cli, stored):
    shutil.copytree(stored, "run")
    with np.load("run/checkpoints/update-00000006.npz") as archive:
        expected = {x[len("weights/") :]: archive[x] for x in archive if x.startswith("weights/")}
    assert_all_close(read_run(RunDirectory(Path("run")))[1], expected, 0)
    scores = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)
    assert scores["validation_accuracy"] == pytest.approx(
        summary()["validation_accuracy"], abs=0.002
    )
    assert "finished already" in cli.ok("--config", "run/config.yml", "--run-dir", "run").err


def test_it_resumes_to_the_stored_end(cli, stored):
    shutil.copytree(stored, "run")
    for name in ("summary.json", "checkpoints/update-00000006.npz"):
        Path("run", name).unlink()
    assert "from update 3" in cli.ok("--config", "run/config.yml", "--run-dir", "run").err
    assert_all_close(final_state(), final_state(stored), 1e-4)
    assert events()[0] == events(stored)[0]


def test_a_later_format_is_refused_by_name(cli, stored):
    shutil.copytree(stored, "run")
    Path("run/run.json").write_text('{"format_version": 999}')
    cli("evaluate", "run").refused("format version 999", "Upgrade")
