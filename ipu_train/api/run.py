"""A run directory, and what can be done with its model."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, TypeVar, Union

from ipu_train.api.arguments import Images, PathLike, WantedAlarm, check_split, wanted_alarm
from ipu_train.config.recipes import Given, Overrides, from_python
from ipu_train.config.resolve import resolve
from ipu_train.cpu import has_bfloat16
from ipu_train.errors import UserError
from ipu_train.logs import log, logging_to_stderr
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.metrics_log import read_events
from ipu_train.runtime.host import compile_kernels, start_tensorflow
from ipu_train.tasks import Task, task_of
from ipu_train.training import stored_options
from ipu_train.training.settings import Settings

if TYPE_CHECKING:
    import numpy as np

    from ipu_train.compat import keras
    from ipu_train.results.alarms import Alarm
    from ipu_train.results.heatmaps import Explainer
    from ipu_train.results.prediction import Predictor
    from ipu_train.results.trained_model import TrainedModel

ModelName = Union[str, Callable[..., "keras.Model"], Given]
_Built = TypeVar("_Built")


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
        self._built: dict[str, tuple[object, Any]] = {}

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
        return self._task.name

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
            return predictor_of(self, checkpoint, precision).predict(images).values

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
        task = task_with_alarm(self, wanted_alarm(positive, false_alarm_rate, checkpoint))
        with logging_to_stderr():
            predictor = predictor_of(self, checkpoint, precision)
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
            explainer = explainer_of(self, checkpoint)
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
            return predictor_of(self, checkpoint, precision, embeds=True).predict(images).values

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
        self._alarm(wanted, is_logged=False)  # A mistake is named before TensorFlow loads.
        given = from_python(options, "Run.evaluate")
        with logging_to_stderr():
            settings = stored_options.evaluation_settings(self._directory, given)
            start_tensorflow(settings.runtime, None, settings.data.synthetic_data)
            from ipu_train.training.scoring import Scoring, score_run

            trained = self._open(given, checkpoint)
            scoring = Scoring(
                split=split,
                checkpoint=checkpoint,
                fastest=stored_options.wants_fastest(given),
                alarm_without=functools.partial(self._alarm, wanted),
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
            alarm = self._alarm(wanted_alarm(positive, false_alarm_rate, checkpoint))
            start_tensorflow()
            from ipu_train.results.export import ExportRequest, export
            from ipu_train.training.scoring import own_examples, training_sample

            trained = self._open(given, checkpoint)
            if alarm:
                trained = trained.with_task(alarm.applied_to(self._task, self.classes))
            data = None
            if quantize:
                scoring = stored_options.evaluation_settings(self._directory, {})
                data = own_examples(self._directory, trained, scoring)
            export(
                ExportRequest(
                    trained, path, settings.runtime, data, alarm, training_sample(self._directory)
                )
            )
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

            return with_final_layers(trained.keras_model(for_user=True), trained.architecture.task)

    @property
    def _task(self) -> Task:
        return task_of(self._directory.read_manifest().architecture)

    def _alarm(
        self, wanted: WantedAlarm | None, scored: np.ndarray | None = None, is_logged: bool = True
    ) -> Alarm | None:
        if wanted is None:
            return None
        from ipu_train.results.alarms import alarm_for
        from ipu_train.results.predictions import Predictions

        predictions = Predictions.read(self._directory)
        alarm = alarm_for(predictions, self._task, self.classes, *wanted, scored)
        if is_logged:
            log.info("%s is named from a probability of %.4g on.", alarm.positive, alarm.threshold)
        return alarm

    def _kept(self, kind: str, key: object, build: Callable[[], _Built]) -> _Built:
        """Builds something anew only if its `key` has changed, or the run has gone on."""
        folders = self._directory.path, self._directory.checkpoints
        version = key, [x.stat().st_mtime_ns for x in folders if x.exists()]
        if kind not in self._built or self._built[kind][0] != version:
            self._built.pop(kind, None)
            self._built[kind] = version, build()
        return self._built[kind][1]

    def _open(self, given: Overrides, checkpoint: PathLike | None) -> TrainedModel:
        start_tensorflow()
        from ipu_train.results.trained_model import TrainedModel

        name = self._model_name
        if "model-name" in given:
            name = resolve(Settings, [{"model-name": given["model-name"]}]).model.model_name
        return TrainedModel.open(self._directory, name, checkpoint)


def predictor_of(
    run: Run, checkpoint: PathLike | None, precision: str | Given, embeds: bool = False
) -> Predictor:
    """Gives the run's model, ready to answer. It is kept for the next call."""
    fastest = stored_options.wants_fastest(from_python({"precision": precision}, "Run.predict"))

    def build() -> Predictor:
        kernels = stored_options.prediction_kernels(run._directory)
        compile_kernels(kernels, in_bfloat16=fastest and has_bfloat16())
        trained = run._open({}, checkpoint)
        from ipu_train.results.run_predictor import RunPredictor

        return RunPredictor(trained, kernels, embeds, fastest)

    return run._kept("predictor", (checkpoint, embeds, fastest), build)


def explainer_of(run: Run, checkpoint: PathLike | None, task: Task | None = None) -> Explainer:
    """Gives what makes the run's heat maps, for the answers of `task` or else of its own."""

    def build() -> Explainer:
        trained = run._open({}, checkpoint)
        from ipu_train.results.heatmaps import Explainer

        kernels = stored_options.prediction_kernels(run._directory)
        return Explainer(trained.keras_model(), task or trained.architecture.task, kernels)

    return run._kept("explainer", (checkpoint, task), build)


def task_with_alarm(run: Run, wanted: WantedAlarm | None) -> Task | None:
    """Gives the run's task with the threshold that is wanted, if one is."""
    alarm = run._alarm(wanted)
    return alarm.applied_to(run._task, run.classes) if alarm else None
