"""The commands, flags, targets and files that the manual names exist."""

import re
import shlex
from pathlib import Path

import pytest

from ipu_train.cli import COMMANDS
from ipu_train.cli.parser import FlagParser
from ipu_train.training.settings import OPTIONS
from tests.places import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES)
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
QUOTED = [" ".join(x.split()) for x in re.findall(r"`([^`]+)`", FENCED.sub("", MANUAL))]
SCRIPT = "".join(text for language, text in FENCED.findall(MANUAL) if language == "sh")
LINES = [*SCRIPT.replace("\\\n", " ").splitlines(), *QUOTED]
PLACEHOLDERS = {"SEED": "1", "RECIPE": "quickstart"}
MOST_WORDS = 22_000


def found(pattern):
    """In the manual's shell blocks and quoted code. Finding nothing would check nothing."""
    matches = sorted({match for line in LINES for match in re.findall(pattern, line)})
    assert matches
    return matches


def is_option(flags):
    return flags.split()[0] in OPTIONS


def words_of(command):
    return [PLACEHOLDERS.get(word, word) for word in shlex.split(command, comments=True)]


@pytest.fixture
def readers_files(cli):
    """Stand-ins for what the reader has made by then, and for Graphcore's recipes."""
    Path("mine.py").write_text("def build(input_shape, num_classes): ...")
    Path("mine.yml").write_text("extends: quickstart")
    Path("configs.yml").write_text("resnet8_16ipus_bn: {lr-schedule: cosine}")
    for run in (Path("runs/finetune"), Path("runs/mine")):
        run.mkdir(parents=True)
        (run / "config.yml").write_text("extends: quickstart")


@pytest.mark.parametrize("command", found(r"(?:ipu-train|train\.py) (--.*)"))
def test_a_training_command_resolves(cli, readers_files, command):
    assert "model-name" in cli.options(*words_of(command))


@pytest.mark.parametrize("flags", [x for x in found(r"^--([a-z-]+ [^A-Z]+)$") if is_option(x)])
def test_options_that_the_text_gives_with_values_resolve(cli, readers_files, flags):
    assert "model-name" in cli.options("--config", "finetune", *words_of(f"--{flags}"))


@pytest.mark.parametrize("command", found(r"ipu-train ([a-z].*)"))
def test_another_command_parses(cli, monkeypatch, command):
    class ParsedError(Exception):
        pass

    def parse_and_stop(parser, argv, parse=FlagParser.parse):
        parse(parser, argv)
        raise ParsedError

    monkeypatch.setattr(FlagParser, "parse", parse_and_stop)
    with pytest.raises(ParsedError):
        cli.ok(*words_of(command))


def test_every_flag_in_the_text_is_in_a_commands_help(capsys):
    for name, command in COMMANDS.items():
        with pytest.raises(SystemExit):
            command.main(["--help-all" if name == "train" else "--help"])
    others = [*(ROOT / "benchmarks").glob("*.py"), ROOT / "tests" / "conftest.py"]
    helps = capsys.readouterr().out + "".join(path.read_text("utf-8") for path in others)
    flag = r"--[a-z][a-z-]*"
    assert set(re.findall(flag, " ".join(QUOTED))) - set(re.findall(flag, helps)) == set()


@pytest.mark.parametrize("command", found(r"python -m ((?:benchmarks|scripts)\.[^#]*)"))
def test_a_script_exists_and_declares_its_flags(command):
    module, *words = command.split()
    source = (ROOT / f"{module.replace('.', '/')}.py").read_text("utf-8")
    assert [x for x in words if x.startswith("--") and f'"{x}"' not in source] == []


def test_the_make_targets_and_extras_exist():
    makefile, project = ((ROOT / x).read_text("utf-8") for x in ("Makefile", "pyproject.toml"))
    assert set(found(r"^make ([a-z-]+)")) <= set(re.findall(r"^([a-z-]+):", makefile, re.MULTILINE))
    extras = {extra for listed in found(r'"\.\[(.*?)\]"') for extra in listed.split(",")}
    assert extras <= set(re.findall(r"^(\w+) = \[", project, re.MULTILINE))


def test_the_architecture_names_only_files_and_folders_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    paths = [f"/{x.as_posix()}" for top in ("ipu_train", "tests") for x in (ROOT / top).rglob("*")]
    paths += [f"/{x.name}" for x in ROOT.iterdir()]
    names = re.findall(r"`([\w/]+(?:\.py|\.cc|/))`", page)
    assert "api/" in names
    assert [x for x in names if not any(y.endswith(f"/{x.rstrip('/')}") for y in paths)] == []


def test_the_architecture_names_only_classes_and_functions_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    source = "\n".join(path.read_text("utf-8") for path in (ROOT / "ipu_train").rglob("*.py"))
    defined = set(re.findall(r"^(?:class |def )?(\w+)", source, re.MULTILINE))
    walk = page.partition("## Following `finetune`")[2].partition("\n## ")[0]
    names = set(re.findall(r"`(\w+)`", walk))
    assert "Plan" in names
    assert names - defined == set()


def test_the_manual_stays_short():
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= MOST_WORDS
