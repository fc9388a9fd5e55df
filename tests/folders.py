"""Making folders of images and label tables, and seeing how they are read."""

import os
import random
import re
from pathlib import Path

import numpy as np
from PIL import Image

from ipu_train.data.holdout import hold_out
from ipu_train.data.loading import load_data
from tests.commands import settings_of

# In a shuffled order, so that the images of neighbouring names are no more alike than others.
_colours = iter(random.Random(0).sample(range(2**24), 100_000))


def write(*paths):
    """Images that all differ. `{a,b}` in a path stands for each of these, as in a shell."""
    written = []
    for path in map(str, paths):
        before, brace, rest = path.partition("{")
        if brace:
            choices, _, after = rest.partition("}")
            written += write(*(before + choice + after for choice in choices.split(",")))
        else:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4), next(_colours)).save(path, "PNG")
            written.append(path)
    return written


def table(text, path="data/labels.csv"):
    """` / ` stands for a line end."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text.replace(" / ", "\n") + "\n", "utf-8")


def load(root="data", known=None, split="validation", **options):
    settings = settings_of(dataset="folder", dataset_path=root, **options)
    return load_data(settings.data, 0, keeps_pixels=False, known_classes=known, split=split)


def labelled(data, root="data"):
    """For training and for validation, each image's label by its path below `root`."""
    return [
        {
            os.path.relpath(split.name(index), root): split.label_text(index)
            for index in range(len(split))
        }
        for split in (data.train, data.validation)
    ]


def counts(data):
    return list(data.classes), len(data.train), len(data.validation)


def accounted_for(data):
    """How many files are in the table, or are left aside for a reason."""
    return len(data) + sum(data.provenance.skipped.values())


def count_files(root="data"):
    return sum(len(files) for _, _, files in os.walk(root))


def photo(seed, size=64):
    """A smooth picture that resembles no other seed's."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC)


def save(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def sides(root="data", share=0.2, **options):
    """The paths that a new run would train on, and those that it would score."""
    data = hold_out(load(root, validation_share=share, **options), share)
    return [set(side) for side in labelled(data, root)]


def remedy(message, flag):
    """The option that a refusal proposes, as a keyword."""
    value = re.search(rf"--{flag} ('[^']*'|\S+?)[.,]?(?:\s|$)", message)[1].strip("'")
    return {flag.replace("-", "_"): value}
