"""The command line. TensorFlow loads only once a command really needs it."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator, NoReturn, Sequence

from ipu_train import __version__
from ipu_train.config.flags import FlagParser
from ipu_train.config.recipes import describe_recipes, read_recipe
from ipu_train.config.resolve import resolve
from ipu_train.errors import RunError, UserError
from ipu_train.runtime.host import start_tensorflow
from ipu_train.training.interrupts import Interrupted

log = logging.getLogger("ipu_train")

_USAGE = """\
ipu-train [--config NAME_OR_FILE] [--config-path FILE] [--OPTION VALUE ...]
       ipu-train evaluate RUN_DIR [--OPTION VALUE ...]
       ipu-train predict RUN_DIR IMAGE_OR_FOLDER ...
       ipu-train export RUN_DIR --output DIR"""
_DESCRIPTION = """\
Trains an image classifier. Defaults come first, then the recipe, then flags.
With no recipe and no data set named, it runs the recipe quickstart."""

_EXPORT_OPTIONS = """device micro-batch-size precision pipeline-splits pipeline-stages
    device-mapping pipeline-schedule available-memory-proportion half-partials
    ipu-version""".split()


def run() -> NoReturn:
    status = main(sys.argv[1:])
    if "TF_CONFIG" in os.environ:
        # TensorFlow's own shutdown hangs or aborts once another worker is gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def main(argv: Sequence[str]) -> int:
    """Runs a command, and returns its exit status: 2 for a mistake, 1 for a failed run."""
    commands: dict[str, Callable[[Sequence[str]], None]] = {
        "evaluate": _evaluate,
        "predict": _predict,
        "export": _export,
    }
    with _logging_to_stderr():
        try:
            if argv and argv[0] in commands:
                commands[argv[0]](argv[1:])
            else:
                _train(argv)
        except (UserError, RunError) as error:
            log.error("%s", error)
            return 2 if isinstance(error, UserError) else 1
        except Interrupted as interruption:
            log.info("%s", interruption)
            return interruption.exit_status
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
    return 0


def _train(argv: Sequence[str]) -> None:
    parser = FlagParser(prog="ipu-train", usage=_USAGE, description=_DESCRIPTION)
    parser.add_argument("--config", metavar="NAME_OR_FILE", help="A recipe: ours, or a YAML file.")
    parser.add_argument(
        "--config-path", metavar="FILE", type=_path, help="A YAML file of many named recipes."
    )
    parser.add_argument("--list-configs", action="store_true", help="List the recipes and stop.")
    parser.add_argument(
        "--dry-run", action="store_true", help="Print the options as JSON and stop."
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_options()
    arguments, flags = parser.parse(argv)
    if arguments.list_configs:
        for name, heading in describe_recipes(arguments.config_path).items():
            print(f"{name:30} {heading}".rstrip())
        return
    recipe = arguments.config
    if recipe is None and arguments.config_path:
        raise UserError("--config-path needs --config NAME; --list-configs shows the names in it.")
    if recipe is None and not {"dataset", "dataset-path"} & set(flags):
        recipe = "quickstart"
    settings = resolve(
        [*(read_recipe(recipe, arguments.config_path) if recipe is not None else ()), flags]
    )
    if arguments.dry_run:
        print(json.dumps(settings.as_mapping(), indent=2))
        return
    start_tensorflow(settings)
    from ipu_train.training import run as training

    name = Path(recipe).stem if recipe else f"{settings.dataset}_{settings.model_name}"
    print(_outcome(*training.run(settings, name)))


def _evaluate(argv: Sequence[str]) -> None:
    parser = _run_parser("evaluate", "Scores a run's model on the validation images, as JSON.")
    parser.add_options()
    arguments, flags = parser.parse(argv)
    start_tensorflow()
    from ipu_train.training.inference import evaluate_run

    print(json.dumps(evaluate_run(arguments.run, flags), indent=2))


def _predict(argv: Sequence[str]) -> None:
    parser = _run_parser("predict", "Classifies pictures, and prints CSV: path,label,probability.")
    parser.add_argument("pictures", metavar="IMAGE_OR_FOLDER", nargs="+")
    parser.add_argument(
        "--skip-unreadable", action="store_true", dest="skip", help="Pass over bad files."
    )
    arguments, _ = parser.parse(argv)
    start_tensorflow()
    from ipu_train.training.inference import predict

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    predict(arguments.run, arguments.pictures, arguments.skip, sys.stdout)


def _export(argv: Sequence[str]) -> None:
    parser = _run_parser("export", "Writes a SavedModel from `images` in 0-255 to `probabilities`.")
    parser.add_argument("--output", metavar="DIR", type=_path, required=True, help="A new folder.")
    parser.add_options(_EXPORT_OPTIONS)
    arguments, flags = parser.parse(argv)
    start_tensorflow()
    from ipu_train.training.export import export

    export(arguments.run, arguments.output, flags)
    print(f"Exported to {arguments.output}.")


def _run_parser(command: str, description: str) -> FlagParser:
    parser = FlagParser(prog=f"ipu-train {command}", description=description)
    parser.add_argument("run", metavar="RUN_DIR", type=_path)
    return parser


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("expected a path")
    return Path(text).expanduser()


def _outcome(summary: dict[str, Any], directory: Path) -> str:
    if "compiled_to" in summary:
        return f"Compiled. The programs are in {summary['compiled_to']}."
    if summary["validation_accuracy"] is None:
        return f"Trained for {summary['weight_updates']} updates. Results: {directory}"
    accuracy, examples = summary["validation_accuracy"], summary["validation_examples"]
    return f"Validation accuracy {accuracy:.2%} on {examples} images. Results: {directory}"


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        tqdm.write(prefix + record.getMessage(), sys.stderr)


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler = _AboveProgressBar()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # Our own checks name what matters.
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        log.removeHandler(handler)
        log.propagate = True
