"""Options from recipes and flags, through `--dry-run`."""

import codecs
import json
import sys
from pathlib import Path

import pytest
import yaml

from ipu_train.config.recipes import shipped_recipes
from ipu_train.files import decode_text
from ipu_train.training.settings import OPTIONS
from tests.commands import run_python
from tests.places import SHARED, needs_shared


def recipe(text, name="recipe.yml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return "--config", name


def subset(options, expected):
    assert {name: options[name] for name in expected} == expected


def test_flags_beat_the_recipe_which_beats_the_defaults(cli):
    options = cli.options(
        *recipe("num-epochs: 3\nmicro-batch-size: 4"), "--num_epochs=5", "--nanoo"
    )
    assert set(options) == set(OPTIONS)
    subset(options, {"num-epochs": 5, "micro-batch-size": 4, "nanoo": True, "dataset": "cifar10"})


def test_the_quickstart_runs_unless_a_recipe_or_data_is_named(cli):
    assert cli.options("--num-epochs", 2)["dataset"] == "fashion_mnist_sample"
    assert cli.options("--dataset", "mnist")["model-name"] == "toy_model"


def test_dry_run_and_import_do_not_load_tensorflow():
    code = "import sys, ipu_train.cli as cli; cli.main(['--dry-run'])"
    code += "; assert 'tensorflow' not in sys.modules"
    assert json.loads(run_python(code))["gradient-accumulation-count"] == 4


@pytest.mark.parametrize("name", shipped_recipes())
def test_our_recipes_resolve_and_are_listed(cli, name):
    assert cli.ok("--config", name, "--dry-run").err == ""
    assert name in cli.ok("--list-configs").out


def test_values_are_read_by_the_options_type(cli):
    text = """
        l2-regularization: 1e-4
        stochastic-rounding: ON
        precision: 16.16
        num_epochs: 1e2
        micro-batch-size: "8"
        ckpts-per-epoch: 1/4
        shuffle: N
        wandb-run-name: 0012
        optimizer-params: '{"momentum": 9e-1}'
    """
    expected = {
        "l2-regularization": 1e-4,
        "stochastic-rounding": "ON",
        "precision": "16.16",
        "num-epochs": 100,
        "micro-batch-size": 8,
        "ckpts-per-epoch": 0.25,
        "shuffle": False,
        "wandb-run-name": "0012",
        "optimizer-params": {"momentum": 0.9},
    }
    subset(cli.options(*recipe(text)), expected)


# The detector for Python 3.8 knows UTF-16 only by its byte order mark.
UNMARKED = ("utf-16-le", "utf-16-be") if sys.version_info >= (3, 11) else ()
TEXT = "# Größe\nmicro-batch-size: 8\nnorm-layer:\n  name: batch_norm\n"


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(x) for x in ("utf-8-sig", "utf-16", *UNMARKED, "utf-32", "cp1252")),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        *(TEXT.replace("\n", end).encode() for end in ("\r\n", "\r", " \t\n")),
        *(TEXT.replace(a, b).encode() for a, b in ((": ", ":\t"), ("  ", "\t"), (" ", "\xa0"))),
        f"---\n{TEXT}---\n".encode(),
    ],
    ids=lambda _: "",
)
def test_a_recipe_as_people_save_it(cli, data):
    subset(
        cli.options(*recipe(data)), {"micro-batch-size": 8, "norm-layer": {"name": "batch_norm"}}
    )


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", *UNMARKED, "utf-32", "cp1252"]
)
def test_a_short_recipe_keeps_every_character(cli, encoding):
    # Ranked as prose, several of these look likelier in another encoding.
    names = ["/€5", "°_é", "½_€5_±", "Größe"]
    if encoding != "cp1252":
        names += ["→_€5", "δεδομένα", "данные", "图片集", "بيانات", "चित्र", "🙂"]
    for name in names:
        for text in (f"wandb-run-name: {name}", f"# {name}\r\nwandb-run-name: {name}\r\n"):
            assert cli.options(*recipe(text.encode(encoding)))["wandb-run-name"] == name


def test_windows_1252_that_is_also_plausible_utf_16():
    text = "# é\r\nseed: 1"
    assert decode_text(text.encode("cp1252"), ":") == text


@pytest.mark.parametrize(("comment", "encoding"), [("für", "cp850"), ("写真、データ", "shift_jis")])
def test_a_comment_in_another_code_page_does_no_harm(cli, comment, encoding):
    assert cli.options(*recipe(f"# {comment}\nseed: 3".encode(encoding)))["seed"] == 3


@pytest.mark.parametrize("blank", ["\t", "\xa0"])
@pytest.mark.parametrize("quote", ["'", '"'])
def test_blanks_are_kept_only_inside_quotes(cli, blank, quote):
    text = """# it's~a comment
dataset-path:~&path~|/my~photos|~# and~"another
norm-layer:
~name:~batch_norm
wandb-tags: [it's,~|a~b|,~*path]
wandb-run-name: |two
~lines|
"""
    options = cli.options(*recipe(text.replace("~", blank).replace("|", quote)))
    expected = {
        "dataset-path": f"/my{blank}photos",
        "norm-layer": {"name": "batch_norm"},
        "wandb-tags": ["it's", f"a{blank}b", f"/my{blank}photos"],
        "wandb-run-name": "two lines",
    }
    subset(options, expected)
    # A run stores its options in this form.
    subset(cli.options(*recipe(yaml.safe_dump(options))), expected)


PIPELINE = """
pipeline-splits: [a]
device-mapping: [1, 0]
gradient-accumulation-count: 12
recomputation: true
pipeline-validation-model: true
"""


@pytest.mark.parametrize(
    ("text", "flag", "expected"),
    [
        (
            "learning-rate: 0.5",
            "--lr-schedule-params={initial_learning_rate: 0.1}",
            {"learning-rate": None},
        ),
        ("auto-loss-scaling: true", "--loss-scaling=8", {"auto-loss-scaling": False}),
        ("loss-scaling: 8", "--auto-loss-scaling=true", {"loss-scaling": 0}),
        (PIPELINE, "--pipeline-splits=[a, b]", {"device-mapping": [], "recomputation": True}),
        (
            PIPELINE,
            "--pipeline-splits=[]",
            {"device-mapping": [], "recomputation": False, "pipeline-validation-model": False},
        ),
        ("extends: fashion_mnist_spiking", "--model-name=resnet18", {"spiking-params": None}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_option_drops_the_inherited_values_that_it_makes_stale(cli, text, flag, expected):
    subset(cli.options(*recipe(text), flag), expected)


def test_an_own_key_beats_an_inherited_one_in_any_spelling(cli):
    recipe("model-name: resnet50\nnum_epochs: 9\nextends: quickstart", "sub/base.yml")
    options = cli.options(*recipe("extends: base\nmodel: resnet18\nnum-epochs: 2", "sub/child.yml"))
    subset(options, {"model-name": "resnet18", "num-epochs": 2, "dataset": "fashion_mnist_sample"})

    recipe(
        "a: &a {model-name: resnet50, seed: 1}\nb: &b {seed: 2}\nc: {model: resnet18, <<: [*b, *a]}"
    )
    options = cli.options("--config-path", "recipe.yml", "--config", "c")
    subset(options, {"model-name": "resnet18", "seed": 2})


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("global-batch-size: 32", ["--gradient-accumulation", 3], (3, 12)),
        ("gradient-accumulation-count: 3", ["--global-batch-size", 32], (8, 32)),
        ("global-batch-size: 32\ngradient-accumulation-count: 8", ["--num-replicas", 2], (4, 32)),
        ("global-batch-size: 33", [], (8, 32)),
    ],
)
def test_the_two_batch_sizes(cli, text, flags, expected):
    options = cli.options(*recipe(f"micro-batch-size: 4\n{text}"), *flags)
    assert (options["gradient-accumulation-count"], options["global-batch-size"]) == expected


def test_another_optimizer_keeps_only_the_parameters_it_takes(cli):
    assert cli.options("--optimizer", "rmsprop")["optimizer-params"] == {"momentum": 0.9}


def test_muon_does_not_inherit_the_default_of_no_momentum(cli):
    assert cli.options("--dataset", "cifar10", "--optimizer", "muon")["optimizer-params"] == {}


BOMB = (
    "wandb-tags: [&0 [x, x], " + ", ".join(f"&{n + 1} [*{n}, *{n}, *{n}]" for n in range(25)) + "]"
)


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("micro-bach-size: 8", ["line 1", "Did you mean micro-batch-size?"]),
        ("seed: 1\nflip: y\nseed: 2", ["line 3", "line 1", "twice"]),
        ("model: resnet18\nmodel_name: resnet50", ["line 2", "twice"]),
        ("norm-layer: {name: a, name: b}", ["twice"]),
        ("seed: 1\nnum-epochs: 1.5", ["line 2", "num-epochs", "whole number"]),
        ("num-epochs: 1e999999999", ["num-epochs"]),
        ("num-epochs:", ["num-epochs", "empty"]),
        ("l2-regularization: nan", ["l2-regularization"]),
        ("logs-per-epoch: 1/0", ["logs-per-epoch"]),
        ("gradient-accumulation-count: 0", ["gradient-accumulation-count"]),
        ("global-batch-size: 9\ngradient-accumulation-count: 2", ["only one"]),
        ("optimizer-params: {momentun: 1}", ["Did you mean momentum?"]),
        ("optimizer-params: {eeta: 1}", ["sgd does not take eeta"]),
        ("lr-schedule: stepped", ["boundaries"]),
        ("model: [a", ["not valid YAML"]),
        ("- a", ["name: value"]),
        ("", ["empty"]),
        (b"\x89PNG\r\n\x1a\n\0\0", ["not a text file"]),
        ("mine: {seed: 1}", ["--config-path"]),
        ("extends: recipe.yml", ["circle"]),
        ("extends: quikstart", ["line 1", "Did you mean quickstart?"]),
        ("wandb-tags: &loop [*loop]", ["nest"]),
        ("wandb-tags: " + "[" * 5000, ["nested"]),
        (BOMB, ["aliases"]),
        ("#" * 1_000_001, ["too large"]),
        ("recomputation: true", ["pipeline-splits"]),
        ("pipeline-splits: [a, b]", ["multiple of 6", "Sequential"]),
        ("pipeline-splits: [a]\ndevice-mapping: [0, 2]", ["gaps"]),
        ("pipeline-splits: [a]\ndevice-mapping: [0]", ["one IPU for each stage"]),
        ("pipeline-splits: a\ndevice-mapping: 0 0\npipeline-schedule: Interleaved", ["two stages"]),
        ("dbn-replica-group-size: 2\nnum-replicas: 3", ["must divide"]),
        ("available-memory-proportion: [1, 2, 3]", ["3 values"]),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_mistake_is_named(cli, text, phrases):
    cli("--dry-run", *recipe(text)).refused(*phrases)


def test_a_long_chain_of_extends(cli):
    for number in range(20):
        recipe(f"extends: r{number + 1}", f"r{number}.yml")
    cli("--config", "r0.yml").refused("more than 16")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--micro-bach-size", 8], "Did you mean --micro-batch-size?"),
        (["--num-epochs"], "--num-epochs"),
        (["--shuffle", "maybe"], "true or false"),
        (["--config", "absent.yml"], "absent.yml"),
        (["trian"], "Did you mean train?"),
        (["train", "trian"], "Unknown argument trian"),
    ],
)
def test_a_bad_flag_is_named(cli, flags, phrase):
    cli(*flags).refused(phrase)
    assert not list(Path().iterdir())


@needs_shared
def test_graphcores_recipes_resolve_unchanged(cli):
    collection = "--config-path", SHARED / "reference" / "configs.yml"
    names = [x for x in cli.ok(*collection, "--list-configs").out.split() if x.startswith("resnet")]
    resolved = {name: cli.options(*collection, "--config", name) for name in names}
    assert len(resolved) == 16
    assert resolved["resnet56_16ipus_8k_bn_pipeline"]["model-name"] == "cifar_resnet56"
    subset(
        resolved["resnet50_mlperf_pod16_lars"], {"global-batch-size": 3456, "ckpts-per-epoch": 0.25}
    )
