"""What the command says to a newcomer, and which options each command takes."""

import re
import struct
import warnings
from pathlib import Path

import pytest
from PIL import Image

from ipu_train.training.settings import OPTIONS
from ipu_train.training.stored_options import HEEDED
from tests.commands import final_state, run_python, short_run, write_pictures
from tests.support import assert_all_close

OPERANDS = {"evaluate": [], "predict": ["picture.png"], "export": ["--output", "served"]}


@pytest.fixture
def shown(cli, capsys):
    def show(*argv):
        with pytest.raises(SystemExit, match="0"):
            cli(*argv)
        return capsys.readouterr().out

    return show


def listed_options(text):
    return set(re.findall(r"^  --([\w-]+)", text, re.M)) & set(OPTIONS)


def test_help_is_short_and_has_examples(shown):
    text = shown("--help")
    assert len(text.splitlines()) <= 60
    assert len(re.findall(r"^  ipu-train ", text.partition("examples:")[2], re.M)) >= 3
    assert {"learning-rate", "model-name", "dataset-path"} <= listed_options(text)
    assert "--help-all" in text
    assert shown("train", "--help") == text


def test_help_all_shows_every_option(shown):
    assert listed_options(shown("--help-all")) == set(OPTIONS)


def test_train_is_the_default_command(cli):
    cli.train(num_epochs=1)
    cli.ok("train", *short_run(num_epochs=1, run_dir="named"))
    assert_all_close(final_state("named"), final_state(), 0)


@pytest.mark.parametrize("command", OPERANDS)
def test_a_command_lists_what_it_heeds_and_refuses_the_rest(cli, shown, command):
    listed = listed_options(shown(command, "--help"))
    assert listed == set(HEEDED[command])
    assert not listed & {"init-from", "num-epochs", "learning-rate"}
    for name in set(OPTIONS) - listed:
        cli(command, "run", *OPERANDS[command], f"--{name}=1").refused(
            f"{command} does not take --{name}."
        )
    cli(command, "run", *OPERANDS[command], "--num_epochs", 1).refused("not take --num-epochs")


@pytest.mark.parametrize(
    ("given", "meant"), [("--lr", "--learning-rate"), ("--epochs", "--num-epochs")]
)
def test_a_flag_from_another_trainer_suggests_ours(cli, given, meant):
    cli(given, 1).refused(f"Unknown option {given}. Did you mean {meant}?")


@pytest.mark.parametrize("given", ["--resume", "--gpu", "--verbose", "--foo"])
def test_no_suggestion_is_far_fetched(cli, given):
    outcome = cli(given)
    outcome.refused(f"Unknown option {given}.", "--help-all")
    assert "Did you mean" not in outcome.err


def test_help_and_dry_run_load_neither_tensorflow_nor_numpy(tmp_path):
    code = """
import sys
from ipu_train import cli
for line in sys.argv[1:]:
    try:
        status = cli.main(line.split())
    except SystemExit as stop:
        status = stop.code
    assert status == 0, line
print("Loaded:", sorted({"tensorflow", "keras", "numpy"} & set(sys.modules)))
"""
    (tmp_path / "mine.py").write_text("import tensorflow")
    models = ("spiking_resnet", "resnet50", "keras:MobileNetV2", f"{tmp_path}/mine.py:build")
    lines = ["--help", "--help-all", "--dry-run", *(f"{x} --help" for x in OPERANDS)]
    output = run_python(code, *lines, *(f"--dry-run --model-name {x}" for x in models))
    assert output.splitlines()[-1] == "Loaded: []"


def test_the_command_shows_no_warning_of_pillows(cli):
    write_pictures(Path("data"))
    # The EXIF block announces five entries and holds none.
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 5)
    Image.new("RGB", (16, 16), "red").save("data/red/odd.jpg", exif=exif)
    with pytest.warns(UserWarning, match="EXIF"), Image.open("data/red/odd.jpg") as picture:
        picture.getexif()
    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*EXIF")
        log = cli.train(dataset="folder", dataset_path="data", num_epochs=1).err
    assert "EXIF" not in log
