"""`ipu-train` and `ipu-train train`."""

from __future__ import annotations

import argparse
import json
from typing import Sequence

from ipu_train.api import training
from ipu_train.cli.parser import FlagParser, path
from ipu_train.config.option import values_of
from ipu_train.config.recipes import describe_recipes
from ipu_train.results.outcome import last_lines
from ipu_train.training.settings import OPTIONS
from ipu_train.version import __version__

_USAGE = """\
ipu-train [train] [--config NAME_OR_FILE] [--OPTION VALUE ...]
       ipu-train inspect PATH [--OPTION VALUE ...]
       ipu-train evaluate RUN_DIR [--OPTION VALUE ...]
       ipu-train predict RUN_DIR IMAGE_OR_FOLDER ...
       ipu-train compare RUN_DIR RUN_DIR
       ipu-train export RUN_DIR --output PATH
       ipu-train doctor [--device NAME]"""
_DESCRIPTION = """\
Trains an image classifier by a recipe, which is a file of options. Flags override those. Results
go to runs/RECIPE, and the same command resumes a stopped run. Each command has its own --help."""
_EXAMPLES = """\
examples:
  ipu-train                                            a first run, on images that come with it
  ipu-train --config finetune --dataset-path photos    your images, in a folder for each class
  ipu-train --config cifar10_resnet20 --num-epochs 5   one of our recipes, with a change
  ipu-train --model-name mine.py:build                 your own Keras model
  ipu-train predict runs/finetune new-photos           labels for new images, as CSV"""
# What a newcomer needs first, each with a name for its value and one line.
_COMMON = {
    "dataset": ("NAME", "folder for your own images, or cifar10, fashion_mnist and others."),
    "dataset-path": ("DIR", "The folder that holds the data."),
    "labels": ("FILE", "A table of each image's class, tags or numbers."),
    "effort": ("LEVEL", "quick, normal or best: how many models finetune tries."),
    "image-size": ("PIXELS", "The size to train at, such as 224 or 32x512."),
    "model-name": ("NAME", "One of ours such as resnet18, keras:NAME, or FILE.py:FUNCTION."),
    "init-from": ("SOURCE", "Starting weights: a run directory, a file, or pretrained."),
    "freeze-backbone": (None, "Train only the last layer."),
    "num-epochs": ("N", "The number of passes over the data."),
    "global-batch-size": ("N", "The images in one weight update."),
    "micro-batch-size": ("N", "The images in one forward pass. Lower it to save memory."),
    "optimizer": ("NAME", "The update rule, such as sgd or adamw."),
    "learning-rate": ("RATE", "The peak learning rate."),
    "lr-schedule": ("NAME", "How the learning rate changes, such as const or cosine."),
    "device": ("NAME", "auto, cpu, gpu or ipu."),
    "precision": ("BITS", "auto, 32.32, bf16.32, 16.32 or 16.16: arithmetic, then weights."),
    "seed": ("N", "Fixes the initial weights, the order and the augmentation."),
    "run-dir": ("DIR", "Where the results go."),
}


def main(argv: Sequence[str]) -> None:
    arguments, given = _parser(all_options="--help-all" in argv or "--help_all" in argv).parse(argv)
    if arguments.list_configs:
        for name, heading in describe_recipes(arguments.config_path).items():
            print(f"{name:30} {heading}".rstrip())
    elif arguments.dry_run:
        settings, _ = training.resolve_run(arguments.config, arguments.config_path, given)
        print(json.dumps(values_of(settings), indent=2))
    else:
        run = training.train(arguments.config, config_path=arguments.config_path, **given)
        assert run.summary is not None
        print("\n".join(last_lines(run.summary, run.path)))


def _parser(all_options: bool) -> FlagParser:
    parser = FlagParser("train", usage=_USAGE, description=_DESCRIPTION, epilog=_EXAMPLES)
    add = parser.add_argument
    add("--help-all", action="help", help="Show every option. Switches are off by default.")
    add("--version", action="version", version=__version__, help="Show the version.")
    add("--config", metavar="NAME_OR_FILE", help="A recipe: one of ours, or a YAML file.")
    add("--config-path", metavar="FILE", type=path, help="A YAML file of many named recipes.")
    add("--list-configs", action="store_true", help="List the recipes and stop.")
    add("--dry-run", action="store_true", help="Print all the options as JSON and stop.")
    if all_options:
        parser.add_all_options()
        return parser
    common = parser.add_argument_group("common options")
    for name, (metavar, summary) in _COMMON.items():
        parser.add_option(name, summary, metavar, common)
    for name in (name for name in OPTIONS if name not in _COMMON):
        parser.add_option(name, argparse.SUPPRESS)
    return parser
