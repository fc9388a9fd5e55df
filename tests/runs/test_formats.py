"""In a stored run, `null` keeps the meaning that it had when the run was made."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.commands import final_state
from tests.support import ROOT, assert_all_close

NAMES = ("image-fit", "random-crop", "crop-padding", "flip", "pixel-norm")


@pytest.mark.parametrize("stored", ["format1_folder", "format2_keras3"])
@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("", ["crop", True, 0, True, "imagenet"]),
        ("--image-fit=squeeze", ["squeeze", False, 0, True, "imagenet"]),
        ("--dataset=cifar10", ["squeeze", False, 4, True, "per_image"]),
        ("--dataset=mnist --model-name=mine.py:build", ["squeeze", False, 0, False, "unit"]),
    ],
)
def test_a_copied_or_extended_config_keeps_its_meaning(cli, stored, flags, meant):
    shutil.copy(ROOT / "tests/stored" / stored / "config.yml", "copy.yml")
    Path("mine.yml").write_text("extends: copy.yml")
    Path("mine.py").touch()
    for recipe in ("copy.yml", "mine.yml"):
        options = cli.options("--config", recipe, *flags.split())
        assert [options[name] for name in NAMES] == meant


def test_null_in_a_recipe_means_todays_default(cli):
    Path("mine.yml").write_text(json.dumps(cli.options("--dataset=folder")))
    assert cli.options("--config=mine.yml")["flip"] is None


def test_the_command_that_began_a_run_resumes_it_by_the_defaults_of_its_time(cli):
    stored = ROOT / "tests/stored/format2_keras3"
    shutil.copytree(stored, "run")
    for name in ("summary.json", "checkpoints/update-00000006.npz"):
        Path("run", name).unlink()
    options = yaml.safe_load(Path("run/config.yml").read_text())
    given = {name: x for name, x in options.items() if x is not None}
    Path("mine.yml").write_text(json.dumps({**given, "run-dir": "run"}))
    log = cli.ok("--config=mine.yml").err
    assert "keeps the defaults that it began with" in log
    assert_all_close(final_state(), final_state(stored), 1e-4)
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 4
    assert yaml.safe_load(Path("run/config.yml").read_text())["flip"] is True
    assert "finished already" in cli.ok("--config=mine.yml").err
    cli("--config=mine.yml", "--flip=false").refused("flip is true there")
