"""The README's examples run, and the manual keeps up with the code."""

import doctest
import inspect
import json
import re
import shlex
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import ipu_train
from ipu_train.compat import keras
from ipu_train.compat.common import KERAS_3
from scripts import options_page
from tests.commands import flags, summary, write_pictures
from tests.hub_models import Network
from tests.support import ROOT, needs_keras_3

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TWO_UPDATES = {
    "num_epochs": 1,
    "weight_updates_per_epoch": 2,
    "micro_batch_size": 4,
    "global_batch_size": 4,
    "image_size": 12,
    "device": "cpu",
    "cpu_kernels": "tensorflow",
    "ckpts_per_epoch": 0,
    "recalibrate_batches": 0,
    "validation_micro_batch_size": 250,
}
PUBLIC = {
    **{name: getattr(ipu_train, name) for name in ipu_train.__all__},
    **{
        f"{cls.__name__}.{name}": member
        for cls in (ipu_train.BatchConfig, ipu_train.Run, ipu_train.Export)
        for name, member in vars(cls).items()
        if inspect.isfunction(member) and not name.startswith("_")
    },
}
# The examples of these need a run's files, and so are only compiled.
NEED_A_RUN = ("Run", "Export", "load_run", "load_export", "train")


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def block_with(phrase, page, language="python"):
    (block,) = (block for block in blocks(page, language) if phrase in block)
    return block


def shrink_training(monkeypatch, **changes):
    train = ipu_train.train
    small = {**TWO_UPDATES, **changes}
    # `setattr` would leave the lazily exported name behind in the package.
    monkeypatch.setitem(
        vars(ipu_train), "train", lambda *a, **given: train(*a, **{**given, **small})
    )


@needs_keras_3
def test_the_library_example():
    names = {}
    exec(block_with("ipu_train.prepare", "README.md"), names)
    assert int(names["optimizer"].iterations) == 1024 // 64
    _, _, mean, variance = names["model"].layers[0].get_weights()
    assert (mean.mean(), variance.mean()) == pytest.approx((5, 4), abs=0.8)


@pytest.mark.slow
def test_the_journey_from_pictures_to_a_served_model(cli, monkeypatch):
    """As written, but with a tiny network in place of the download."""
    write_pictures(Path("photos"), ("cat", "dog"), count=20)
    journey = block_with("finetune", "README.md", "sh")
    commands = (shlex.split(line, comments=True)[1:] for line in journey.splitlines())
    train, predict, export = commands
    small = flags(model_name=Network("dinov2").save("tiny"), device="cpu")
    assert "The fitted head" in cli.ok(*train, *small).err
    scores = cli.ok("evaluate", "runs/finetune").out
    table = cli.ok(*predict).out
    assert list(json.loads(scores)["per_class"]) == ["cat", "dog"]
    assert np.shape([row.split(",") for row in table.splitlines()]) == (21, 4)
    if not KERAS_3:
        cli(*export).refused("onnxruntime")
        return
    cli.ok(*export)
    run, names = ipu_train.load_run("runs/finetune"), {}
    photo = Image.open("photos/dog/0.png")
    photo.resize((16, 16)).save("photo.jpg")
    exec(block_with("load_export", "docs/serving.md"), names)
    assert names["row"]["label"] == run.predict_rows("photo.jpg")[0]["label"]
    exec(block_with("onnxruntime", "docs/serving.md"), names)
    assert names["classes"] == ["cat", "dog"]
    assert names["probabilities"] == pytest.approx(run.predict("photo.jpg")[0], abs=1e-4)
    photo.resize((90, 60)).save("photo.jpg")
    exec(block_with("onnxruntime", "docs/serving.md"), names)
    assert names["probabilities"].argmax() == run.predict("photo.jpg").argmax()


@pytest.mark.slow
@needs_keras_3
def test_the_tutorial(cli):
    """As written, but with a tiny network in place of the download."""
    page = "docs/tutorial.md"
    exec(block_with("gzip", page), {})
    _, *commands = (shlex.split(x)[1:] for block in blocks(page, "sh") for x in block.splitlines())
    small = flags(model_name=Network("dinov2").save("tiny"), device="cpu", tune_below=0)
    # As the report saves it, with one label changed.
    cli.ok("inspect", "photos", "--output", "table.csv")
    table = Path("table.csv").read_text().replace(",coat,train", ",shirt,train", 1)
    Path("corrected-labels.csv").write_text(table)
    outputs = [cli.ok(*x, *(small if "--config" in x else ())).out for x in commands]
    assert "4 classes: coat, sandal, shirt, sneaker." in outputs[0]
    assert Path("runs/finetune/report.html").is_file()
    assert any("held-out images that both runs have" in output for output in outputs)
    assert outputs[-1].startswith("path,label,probability,unfamiliar")


@needs_keras_3
def test_the_run_from_python(cli, monkeypatch):
    shrink_training(monkeypatch)
    names = {}
    exec(block_with("quickstart", "docs/python.md"), names)
    assert names["run"].summary["weight_updates"] == 2


def test_the_example_model_file_trains_and_opens_without_its_code(cli):
    page = "docs/own-models.md"
    Path("mine.py").write_text(block_with("def build", page))
    commands = block_with("quickstart", page, "sh").splitlines()
    train, evaluate = (shlex.split(line)[1:] for line in commands)
    cli.ok(*train, *flags(**TWO_UPDATES))
    Path("mine.py").unlink()
    trained, scores = summary("runs/mine"), json.loads(cli.ok(*evaluate).out)
    assert trained["weight_updates"] == 2
    assert scores["validation_accuracy"] == pytest.approx(trained["validation_accuracy"], abs=0.002)


@pytest.mark.slow
@needs_keras_3
def test_the_parameter_search(cli, monkeypatch):
    """As written, but with two short trials of a small network."""
    write_pictures(Path("photos"))
    shrink_training(monkeypatch, model_name="toy_model", init_from=None)
    names = {}
    exec(block_with("optuna", "docs/python.md").replace("n_trials=20", "n_trials=2"), names)
    study, best = names["study"], names["best"]
    for trial in study.trials:
        stored = cli.options("--config", best.path.parent / str(trial.number) / "config.yml")
        assert stored["learning-rate"] == trial.params["learning_rate"]
    assert len(study.trials) == 2
    assert best.summary["validation_accuracy"] == study.best_value
    assert best.summary["validation_examples"] == 4


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_names_each_argument_and_has_an_example(name):
    public = PUBLIC[name]
    text, _, example = inspect.cleandoc(public.__doc__).partition("\nExample:\n")
    assert name.rpartition(".")[2] in example or public in (ipu_train.Run, ipu_train.Export)
    code = doctest.script_from_examples(example) if ">>>" in example else textwrap.dedent(example)
    compile(code, name, "exec")
    function = vars(public).get("__init__") if inspect.isclass(public) else public
    # A user makes no Run, Export or error.
    if function is not None and public not in (ipu_train.Run, ipu_train.Export):
        section = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
        entries = re.findall(r"^    (\S[\w*, ]*):", section, re.MULTILINE)
        described = {word for entry in entries for word in re.findall(r"\w+", entry)}
        assert described == set(inspect.signature(function).parameters) - {"self"}


@needs_keras_3
@pytest.mark.parametrize("name", [x for x in PUBLIC if not x.startswith(NEED_A_RUN)])
def test_a_library_docstrings_example_runs(name, cli):
    example = inspect.cleandoc(PUBLIC[name].__doc__).partition("\nExample:\n")[2]
    model = keras.Sequential([keras.Input((8,)), ipu_train.BatchNormIPU(momentum=0.0)])
    model.save("model.keras")
    x = np.random.default_rng(0).random((64, 8), np.float32)
    names = {"ipu_train": ipu_train, "keras": keras, "tf": tf, "model": model, "x": x, "y": x}
    names["batch_config"] = ipu_train.BatchConfig(8, gradient_accumulation_count=2)
    if ">>>" in example:
        test = doctest.DocTestParser().get_doctest(example, names, name, None, 0)
        assert not doctest.DocTestRunner().run(test).failed
    else:
        exec(textwrap.dedent(example), names)


@pytest.mark.parametrize("page", ["docs/recipes.md", "docs/experimental.md"])
def test_the_example_recipe_resolves(cli, page):
    Path("mine.yml").write_text(blocks(page, "yaml")[0])
    assert cli.options("--config", "mine.yml")["model-name"] == "cifar_resnet20"


def test_the_options_page_is_up_to_date():
    assert options_page.PAGE.read_text("utf-8") == options_page.render()


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_to_sections_lead_to_a_heading(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)\)", page.read_text("utf-8")):
        text = (page.parent / (target or page.name)).read_text("utf-8").lower()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
