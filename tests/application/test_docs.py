"""The README's examples run, and the manual keeps up with the code."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import named_variables, read
from scripts import options_page
from tests.commands import flags, write_pictures
from tests.support import ROOT, needs_keras_3

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@needs_keras_3
def test_the_library_example():
    names = {}
    exec(blocks("README.md", "python")[0], names)
    assert int(names["optimizer"].iterations) == 1024 // 64
    _, _, mean, variance = names["model"].layers[0].get_weights()
    assert (mean.mean(), variance.mean()) == pytest.approx((5, 4), abs=0.8)


def test_the_journey_from_pictures_to_a_served_model(cli, monkeypatch):
    """As written, but small, and with random weights in place of the download."""
    source = Architecture("resnet18", (8, 8, 3), range(1000), {"name": "batch_norm"}, "imagenet")
    weights = read(named_variables(source.build(seed=0)))
    monkeypatch.setattr("ipu_train.model.pretrained.imagenet_weights", lambda _: weights)
    write_pictures(Path("photos"), ("cat", "dog"), count=20)
    (journey,) = (block for block in blocks("README.md", "sh") if "finetune" in block)
    train, *others = (shlex.split(line)[1:] for line in journey.splitlines())
    small = flags(image_size=16, num_epochs=1, device="cpu", ckpts_per_epoch=0)
    assert "a new head" in cli.ok(*train, *small).err
    scores, table, _ = (cli.ok(*command).out for command in others)
    assert list(json.loads(scores)["per_class"]) == ["cat", "dog"]
    assert np.shape([row.split(",") for row in table.splitlines()]) == (21, 3)
    assert Path("served/saved_model.pb").is_file()


@pytest.mark.parametrize("page", ["docs/recipes.md", "docs/experimental.md"])
def test_the_example_recipe_resolves(cli, page):
    Path("mine.yml").write_text(blocks(page, "yaml")[0])
    assert cli.options("--config", "mine.yml")["model-name"] == "cifar_resnet20"


def test_the_options_page_is_up_to_date():
    assert options_page.PAGE.read_text("utf-8") == options_page.render()


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]
