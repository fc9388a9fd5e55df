"""A run directory, and what can be done with its model."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Union

from ipu_train.api.arguments import Images, PathLike, check_split, wanted_alarm
from ipu_train.api.loader import ModelLoader
from ipu_train.config.recipes import Given, from_python
from ipu_train.config.resolve import resolve
from ipu_train.errors import UserError
from ipu_train.logs import logging_to_stderr
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.metrics_log import read_events
from ipu_train.runtime.host import start_tensorflow
from ipu_train.training import stored_options
from ipu_train.training.settings import Settings

if TYPE_CHECKING:
    import numpy as np

    from ipu_train.compat import keras

ModelName = Union[str, Callable[..., "keras.Model"], Given]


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
        self._loader = ModelLoader(self._directory, model_name)
        # A worker that writes no files, and a run that only compiles, have none stored.
        self._summary = summary

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def summary(self) -> dict[str, Any] | None:
        """The content of `summary.json`, or None while the run is unfinished."""
        return self._summary or self._directory.read_summary()

    @property
    def classes(self) -> list[str]:
        """The names of the classes, tags or columns, in the order of the model's outputs."""
        return self._loader.classes

    @property
    def task(self) -> str:
        """What the model answers: `single-label`, `multi-label` or `regression`."""
        return self._loader.task.name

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
        with logging_to_stderr():
            return self._loader.predictor(checkpoint, precision).predict(images).values

    def predict_rows(
        self,
        images: Images,
        checkpoint: PathLike | None = None,
        precision: str = "32.32",
        *,
        positive: str | None = None,
        false_alarm_rate: float | None = None,
    ) -> list[dict[str, Any]]:
        """The rows that `ipu-train predict` prints: the chosen labels, or values with intervals.

        Args:
            images: As for `predict`. The `path` of an array is its place among them, from 0.
            checkpoint: `best`, `last` or a checkpoint's file, in place of the final model.
            precision: As for `predict`.
            positive: A class or tag, to be named from a threshold on.
            false_alarm_rate: The share of the other images that may pass that threshold.

        Example:
            table = pandas.DataFrame(run.predict_rows("photos"))
        """
        task = self._loader.task_with_alarm(wanted_alarm(positive, false_alarm_rate, checkpoint))
        with logging_to_stderr():
            predictor = self._loader.predictor(checkpoint, precision)
            return predictor.rows(predictor.predict(images), task or predictor.task)

    def explain(self, images: Images, checkpoint: PathLike | None = None) -> np.ndarray:
        """Gives heat maps: how much each place of an image speaks for the model's answer.

        Args:
            images: As for `predict`.
            checkpoint: `best`, `last` or a checkpoint's file, in place of the final model.

        Returns:
            Values from 0 to 1, of shape [images, height, width], for the images as the model takes
            them: cropped and resized to the training size.

        Example:
            row, column = np.unravel_index(run.explain("part.jpg")[0].argmax(), (224, 224))
        """
        with logging_to_stderr():
            explainer = self._loader.explainer(checkpoint)
            from ipu_train.model.architecture import Architecture

            stored = self._directory.read_manifest().architecture
            return explainer.of(images, Architecture.from_mapping(stored, self.path).preprocessing)

    def compare(self, other: Run | PathLike) -> dict[str, Any]:
        """Scores this run and another on the held-out images that they share.

        Args:
            other: A finished run, or its path. Where the two runs' labels differ, its labels count.

        Returns:
            The `metric`, both `scores`, the number of `examples` and of those `relabelled`, the
            `p_value`, and the path of the run that is `better` by more than luck, or None.

        Example:
            run.compare("runs/finetune-2")["better"]
        """
        from ipu_train.results.comparison import compare

        second = other if isinstance(other, Run) else load_run(other)
        return compare(self._directory, second._directory).to_mapping()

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
        with logging_to_stderr():
            return self._loader.predictor(checkpoint, precision, embeds=True).predict(images).values

    def evaluate(
        self,
        split: str = "validation",
        checkpoint: PathLike | None = None,
        *,
        positive: str | None = None,
        false_alarm_rate: float | None = None,
        **options: object,
    ) -> dict[str, Any]:
        """Scores the model, and returns what `ipu-train evaluate` prints.

        Args:
            split: `validation` or `test`. For MNIST and CIFAR, both are the test images.
            checkpoint: `best`, `last` or a checkpoint's file, in place of the final model.
            positive: A class or tag, to be named from a threshold on.
            false_alarm_rate: The share of the other images that may pass that threshold.
            **options: Those that `ipu-train evaluate --help` lists, such as `dataset_path`.

        Example:
            run.evaluate(split="test")["validation_accuracy"]
        """
        check_split(split)
        wanted = wanted_alarm(positive, false_alarm_rate, checkpoint)
        # A mistake is named before TensorFlow loads.
        self._loader.alarm(wanted, is_logged=False)
        given = from_python(options, "Run.evaluate")
        with logging_to_stderr():
            settings = stored_options.evaluation_settings(self._directory, given)
            start_tensorflow(settings.runtime, None, settings.data.synthetic_data)
            from ipu_train.training.scoring import Scoring, score_run

            trained = self._loader.trained_model(given, checkpoint)
            scoring = Scoring(
                split=split,
                checkpoint=checkpoint,
                fastest=stored_options.wants_fastest(given),
                alarm_without=functools.partial(self._loader.alarm, wanted),
            )
            return score_run(self._directory, trained, settings, scoring)

    def export(
        self,
        output: PathLike,
        checkpoint: PathLike | None = None,
        quantize: str | None = None,
        *,
        positive: str | None = None,
        false_alarm_rate: float | None = None,
        **options: object,
    ) -> Path:
        """Writes a model from `images` in 0-255 to what `predict` gives, and checks it.

        Args:
            output: A new `.onnx` or `.tflite` file, which takes images of the training size. Or a
                new or empty folder, for a SavedModel, which takes any size, and image files too.
            checkpoint: `best`, `last` or a checkpoint's file, in place of the final model.
            quantize: `int8` for a file of 8-bit weights, if the held-out score holds. It needs
                the run's images.
            positive: A class or tag, to be named from a threshold on.
            false_alarm_rate: The share of the other images that may pass that threshold.
            **options: Those that `ipu-train export --help` lists, such as `device="ipu"`.

        Returns:
            The path that was written.

        Example:
            session = onnxruntime.InferenceSession(run.export("model.onnx"))
        """
        given = from_python(options, "Run.export")
        path = Path(output).expanduser()
        if quantize not in (None, "int8"):
            raise UserError(f"quantize must be int8, not {quantize!r}.")
        if quantize and path.suffix.lower() not in (".onnx", ".tflite"):
            raise UserError("--quantize needs an --output that ends in .onnx or .tflite.")
        with logging_to_stderr():
            settings = stored_options.export_settings(self._directory, given)
            alarm = self._loader.alarm(wanted_alarm(positive, false_alarm_rate, checkpoint))
            start_tensorflow()
            from ipu_train.results.export import ExportRequest, export
            from ipu_train.training.scoring import own_examples, training_filter

            trained = self._loader.trained_model(given, checkpoint)
            if alarm:
                trained = trained.with_task(alarm.applied_to(self._loader.task, self.classes))
            data = None
            if quantize:
                scoring = stored_options.evaluation_settings(self._directory, {})
                data = own_examples(self._directory, trained, scoring)
            # No other format can be evaluated, so no other need tell of its training images.
            seen = training_filter(self._directory) if path.suffix.lower() == ".onnx" else None
            export(ExportRequest(trained, path, settings.runtime, data, alarm, seen))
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
            trained = self._loader.trained_model({}, checkpoint)
            from ipu_train.rewrites.classifier import with_final_layers

            return with_final_layers(trained.keras_model(for_user=True), trained.architecture.task)


def loader_of(run: Run) -> ModelLoader:
    """Gives the command what `Run` keeps from its users, so that it can stream its answers."""
    return run._loader
