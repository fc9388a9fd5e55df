"""Starting a run, or resuming it."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

from ipu_train.api.arguments import PathLike
from ipu_train.api.run import Run
from ipu_train.config.recipes import Overrides, from_python, read_recipe
from ipu_train.config.resolve import resolve
from ipu_train.data.loading import refuse_passed_over_images
from ipu_train.errors import UserError
from ipu_train.logs import logging_to_stderr
from ipu_train.model.families import users_code
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.legacy.options import upgraded_recipes
from ipu_train.runtime.host import poprun_options, start_tensorflow
from ipu_train.runtime.onednn import TrainedShapes
from ipu_train.training.settings import Settings


def train(
    config: PathLike | None = None, *, config_path: PathLike | None = None, **options: object
) -> Run:
    """Trains a classifier, or resumes the same run if it was stopped, as the command does.

    Args:
        config: A recipe: the name of one of ours, or a YAML file. With no recipe and no data set
            named, it is `quickstart`.
        config_path: A YAML file of many named recipes, of which `config` is one.
        **options: Any option, with `_` for `-`, as a Python value. `model_name` may be a function
            `build(input_shape, num_classes)` that returns a new Keras model.

    Returns:
        The finished `Run`.

    Raises:
        UserError: For a mistake in the options, the data or the model.
        RunError: If the run cannot go on.
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once a checkpoint is saved.

    Example:
        run = ipu_train.train("finetune", dataset_path="photos")
        print(run.summary["validation_accuracy"])
    """
    with logging_to_stderr():
        given = from_python(options, "ipu_train.train")
        settings, name = resolve_run(config, config_path, given)
        shapes = _trained_shapes(settings) if settings.run.training else None
        start_tensorflow(settings.runtime, shapes, settings.data.synthetic_data)
        if config is None and "dataset" not in given:
            refuse_passed_over_images(settings.data)
        from ipu_train.workflows.run import run

        summary, path = run(settings, name, flags=given.keys())
    model_name = settings.model.model_name if settings.model.spec.is_users_code else None
    return Run(path, model_name, summary)


def resolve_run(
    config: PathLike | None, config_path: PathLike | None, given: Overrides
) -> tuple[Settings, str]:
    """A run's settings, and the name of its directory unless `run-dir` is given."""
    recipe = None if config is None else os.fspath(config)
    collection = None if config_path is None else Path(config_path).expanduser()
    if recipe is None and collection:
        raise UserError("--config-path needs --config NAME; --list-configs shows the names in it.")
    if recipe is None and not {"dataset", "dataset-path"} & set(given):
        recipe = "quickstart"
    inherited = [] if recipe is None else read_recipe(recipe, collection)
    inherited = RunDirectory(Path(recipe or "").parent).with_own_labels(inherited)
    settings = resolve(Settings, upgraded_recipes([*inherited, poprun_options(), given]))
    if settings.model.spec.is_users_code:
        users_code.check_importable(settings.model.model_name)
    model = re.sub(r"\W+", "_", os.path.basename(settings.model.model_name)).strip("_")
    return settings, Path(recipe).stem if recipe else f"{settings.data.dataset}_{model}"


def _trained_shapes(settings: Settings) -> TrainedShapes:
    stride = settings.model.spec.total_stride(settings.model.parameters)
    runtime = settings.runtime
    return TrainedShapes(
        math.ceil(min(settings.data.input_shape[:2]) / stride),
        lone_images=runtime.batch.normalized_together == 1 and runtime.precision != "bf16.32",
    )
