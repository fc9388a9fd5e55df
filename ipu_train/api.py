"""Runs from Python. The command is a thin layer on this. TensorFlow loads only when needed."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Sequence, Union

from ipu_train.config.recipes import Given, Overrides, from_python, read_recipe
from ipu_train.config.resolve import resolve
from ipu_train.data.loading import refuse_passed_over_images
from ipu_train.errors import UserError
from ipu_train.logs import logging_to_stderr
from ipu_train.model.families import users_code
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.journal import read_events
from ipu_train.runs.legacy.options import upgraded_recipes
from ipu_train.runtime.host import poprun_options, start_tensorflow
from ipu_train.runtime.onednn import TrainedShapes
from ipu_train.tasks import DEFAULT_TASK, Task, task_from_mapping
from ipu_train.training import stored_options
from ipu_train.training.settings import Settings

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

    from ipu_train.compat import keras
    from ipu_train.results.prediction import Predictor
    from ipu_train.results.trained_model import TrainedModel

PathLike = Union[str, "os.PathLike[str]"]
ModelName = Union[str, Callable[..., "keras.Model"], Given]
#: A file, a folder or an array of pixels, or several of those.
Images = Union[PathLike, "ArrayLike", Sequence[Union[PathLike, "ArrayLike"]]]
SPLITS = ("validation", "test")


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


def load_run(path: PathLike, model_name: ModelName | None = None) -> Run:
    """Opens a run directory, finished or not. It runs none of the code that the run names.

    Args:
        path: The run directory.
        model_name: For a run of your own model, its function or `FILE.py:FUNCTION` again. It is
            needed only if Keras cannot load the saved model alone, as with custom layers.

    Example:
        probabilities = ipu_train.load_run("runs/finetune").predict("photos/cat")
    """
    directory = RunDirectory(Path(path).expanduser())
    directory.read_manifest()
    if model_name is None:
        return Run(directory.path)
    named = from_python({"model_name": model_name}, "ipu_train.load_run")
    return Run(directory.path, resolve(Settings, [named]).model.model_name)


class Run:
    """A run directory, as `train` and `load_run` return it.

    Its model is the final one, or the newest checkpoint's while the run is unfinished.

    Attributes:
        path: The run directory.

    Example:
        run = ipu_train.load_run("runs/quickstart")
        print(run.classes[run.predict("shoe.png").argmax()])
    """

    def __init__(
        self, path: Path, model_name: str | None = None, summary: dict[str, Any] | None = None
    ) -> None:
        self.path = path
        # The program may change its working directory later.
        self._directory = RunDirectory(path.absolute())
        self._model_name = model_name
        # A worker that writes no files, and a run that only compiles, have none stored.
        self._summary = summary
        self._predictor: tuple[object, Predictor] | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def summary(self) -> dict[str, Any] | None:
        """The content of `summary.json`, or None while the run is unfinished."""
        return self._summary or self._directory.read_summary()

    @property
    def classes(self) -> list[str]:
        """The names of the classes, tags or columns, in the order of the model's outputs."""
        return list(self._directory.read_manifest().architecture["classes"])

    @property
    def task(self) -> str:
        """What the model answers: `single-label`, `multi-label` or `regression`."""
        stored = self._directory.read_manifest().architecture.get("task")
        return (task_from_mapping(stored) if stored else DEFAULT_TASK).name

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`: a dictionary for each log event."""
        return read_events(self._directory.metrics)

    def predict(
        self, images: Images, checkpoint: PathLike | None = None, precision: str = "32.32"
    ) -> np.ndarray:
        """Classifies images of any size.

        Args:
            images: A path or an array, or a list of them. A folder stands for the images in it,
                in the order of their names. An array holds pixels from 0 to 255, with channels
                last, for one image or for a batch.
            checkpoint: `best`, `last` or a checkpoint's file, in place of the final model.
            precision: `auto` for this CPU's fastest arithmetic, in place of float32.

        Returns:
            Probabilities, of shape [images, classes]. For regression, values in the table's
            units, of shape [images, columns].

        Example:
            labels = [run.classes[i] for i in run.predict(["a.jpg", "b.jpg"]).argmax(axis=1)]
        """
        return classify(self, images, False, checkpoint, precision)[1]

    def predict_rows(
        self, images: Images, checkpoint: PathLike | None = None, precision: str = "32.32"
    ) -> list[dict[str, Any]]:
        """The rows that `ipu-train predict` prints: the chosen labels, or values with intervals.

        Args:
            images: As for `predict`. The `path` of an array is its place among them, from 0.
            checkpoint: `best`, `last` or a checkpoint's file, in place of the final model.
            precision: As for `predict`.

        Example:
            table = pandas.DataFrame(run.predict_rows("photos"))
        """
        items, answers, task = classify(self, images, False, checkpoint, precision)
        classes = self.classes
        header = task.csv_header(classes)
        return [
            {"path": item if isinstance(item, str) else place, **dict(zip(header, row))}
            for place, (item, own) in enumerate(zip(items, answers))
            for row in task.csv_rows(own, classes, top_k=1)
        ]

    def embed(
        self, images: Images, checkpoint: PathLike | None = None, precision: str = "32.32"
    ) -> np.ndarray:
        """The features that the head classifies images by, as for a search or a clustering.

        Args:
            images: As for `predict`.
            checkpoint: `best`, `last` or a checkpoint's file, in place of the final model.
            precision: As for `predict`.

        Returns:
            Features, of shape [images, width].

        Example:
            features = run.embed("photos/cat")
        """
        return classify(self, images, False, checkpoint, precision, embeds=True)[1]

    def evaluate(
        self, split: str = "validation", checkpoint: PathLike | None = None, **options: object
    ) -> dict[str, Any]:
        """Scores the model, and returns what `ipu-train evaluate` prints.

        Args:
            split: `validation` or `test`. For MNIST and CIFAR, both are the test images.
            checkpoint: `best`, `last` or a checkpoint's file, in place of the final model.
            **options: Those that `ipu-train evaluate --help` lists, such as `dataset_path`.

        Example:
            run.evaluate(split="test")["validation_accuracy"]
        """
        if split not in SPLITS:
            raise UserError(f"split must be {' or '.join(SPLITS)}, not {split!r}.")
        given = from_python(options, "Run.evaluate")
        with logging_to_stderr():
            settings = stored_options.evaluation_settings(self._directory, given)
            start_tensorflow(settings.runtime, None, settings.data.synthetic_data)
            from ipu_train.training.scoring import score_run

            trained = self._open(given, checkpoint)
            return score_run(
                self._directory,
                trained,
                settings,
                split,
                checkpoint,
                stored_options.wants_fastest(given),
            )

    def export(
        self,
        output: PathLike,
        checkpoint: PathLike | None = None,
        quantize: str | None = None,
        **options: object,
    ) -> Path:
        """Writes a model from `images` in 0-255 to what `predict` gives, and checks it.

        Args:
            output: A new `.onnx` or `.tflite` file, which takes images of the training size. Or a
                new or empty folder, for a SavedModel, which takes any size, and image files too.
            checkpoint: `best`, `last` or a checkpoint's file, in place of the final model.
            quantize: `int8` for a file of 8-bit weights, if the held-out score holds. It needs
                the run's images.
            **options: Those that `ipu-train export --help` lists, such as `device="ipu"`.

        Returns:
            The path that was written.

        Example:
            session = onnxruntime.InferenceSession(run.export("model.onnx"))
        """
        given, path = from_python(options, "Run.export"), Path(output).expanduser()
        if quantize not in (None, "int8"):
            raise UserError(f"quantize must be int8, not {quantize!r}.")
        if quantize and path.suffix.lower() not in (".onnx", ".tflite"):
            raise UserError("--quantize needs an --output that ends in .onnx or .tflite.")
        with logging_to_stderr():
            settings = stored_options.export_settings(self._directory, given)
            start_tensorflow()
            from ipu_train.results.export import ExportRequest, export
            from ipu_train.training.scoring import own_examples

            trained, data = self._open(given, checkpoint), None
            if quantize:
                scoring = stored_options.evaluation_settings(self._directory, {})
                data = own_examples(self._directory, trained, scoring)
            export(ExportRequest(trained, path, settings.runtime, data))
        return path

    def keras_model(self, checkpoint: PathLike | None = None) -> keras.Model:
        """A new Keras model from images of the training size, in 0-255, to logits.

        For regression, it gives values in the table's units.

        Args:
            checkpoint: `best`, `last` or a checkpoint's file, in place of the final model.

        Example:
            run.keras_model().summary()
        """
        with logging_to_stderr():
            trained = self._open({}, checkpoint)
            from ipu_train.rewrites.classifier import with_final_layers

            return with_final_layers(trained.keras_model(), trained.architecture.task)

    def _open(self, given: Overrides, checkpoint: PathLike | None) -> TrainedModel:
        start_tensorflow()
        from ipu_train.results.trained_model import TrainedModel

        name = self._model_name
        if "model-name" in given:
            name = resolve(Settings, [{"model-name": given["model-name"]}]).model.model_name
        return TrainedModel.open(self._directory, name, checkpoint)


def classify(
    run: Run,
    pictures: Images,
    skip_unreadable: bool,
    checkpoint: PathLike | None,
    precision: str | Given = "32.32",
    embeds: bool = False,
) -> tuple[list[Any], np.ndarray, Task]:
    """Does `Run.predict` or `Run.embed`. Gives the images used, a row for each, and the task."""
    directory = run._directory
    # The run may have gone on since the model was built.
    times = [x.stat().st_mtime_ns for x in (directory.path, directory.checkpoints) if x.exists()]
    fastest = stored_options.wants_fastest(from_python({"precision": precision}, "Run.predict"))
    version = checkpoint, times, embeds, fastest
    with logging_to_stderr():
        if run._predictor is None or run._predictor[0] != version:
            trained = run._open({}, checkpoint)
            from ipu_train.results.prediction import Predictor

            run._predictor = (
                version,
                Predictor(trained, stored_options.prediction_kernels(directory), embeds, fastest),
            )
        predictor = run._predictor[1]
        return (*predictor.predict(pictures, skip_unreadable), predictor.task)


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
    stride, runtime = settings.model.spec.total_stride(settings.model.parameters), settings.runtime
    return TrainedShapes(
        math.ceil(min(settings.data.input_shape[:2]) / stride),
        lone_images=runtime.batch.normalized_together == 1 and runtime.precision != "bf16.32",
    )
