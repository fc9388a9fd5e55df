"""Loading a stored run's model for inference, and keeping it between calls."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, TypeVar

from ipu_train.api.arguments import PathLike, WantedAlarm
from ipu_train.config.recipes import Given, Overrides, from_python
from ipu_train.config.resolve import resolve
from ipu_train.cpu import has_bfloat16
from ipu_train.logs import log
from ipu_train.runs.directory import RunDirectory
from ipu_train.runtime.host import compile_kernels, start_tensorflow
from ipu_train.tasks import Task, task_of
from ipu_train.training import stored_options
from ipu_train.training.settings import Settings

if TYPE_CHECKING:
    import numpy as np

    from ipu_train.results.alarms import Alarm
    from ipu_train.results.heatmaps import Explainer
    from ipu_train.results.prediction import Predictor
    from ipu_train.results.trained_model import TrainedModel

_Built = TypeVar("_Built")


class ModelLoader:
    """Opens a run's model in the forms that use it. `model_name` names a user's code for it."""

    def __init__(self, directory: RunDirectory, model_name: str | None) -> None:
        self._directory = directory
        self._model_name = model_name
        self._cache: dict[str, tuple[object, Any]] = {}

    @property
    def task(self) -> Task:
        return task_of(self._directory.read_manifest().architecture)

    @property
    def classes(self) -> list[str]:
        return list(self._directory.read_manifest().architecture["classes"])

    def trained_model(self, given: Overrides, checkpoint: PathLike | None) -> TrainedModel:
        """Reads the weights. `given` may hold the option `model-name`."""
        start_tensorflow()
        from ipu_train.results.trained_model import TrainedModel

        name = self._model_name
        if "model-name" in given:
            name = resolve(Settings, [{"model-name": given["model-name"]}]).model.model_name
        return TrainedModel.open(self._directory, name, checkpoint)

    def predictor(
        self, checkpoint: PathLike | None, precision: str | Given, embeds: bool = False
    ) -> Predictor:
        """Builds the model that answers for images, or that `embeds` them."""
        fastest = stored_options.wants_fastest(from_python({"precision": precision}, "Run.predict"))

        def build() -> Predictor:
            kernels = stored_options.prediction_kernels(self._directory)
            compile_kernels(kernels, in_bfloat16=fastest and has_bfloat16())
            trained = self.trained_model({}, checkpoint)
            from ipu_train.results.run_predictor import RunPredictor

            return RunPredictor(trained, kernels, embeds, fastest)

        return self._cached("predictor", (checkpoint, embeds, fastest), build)

    def explainer(self, checkpoint: PathLike | None, task: Task | None = None) -> Explainer:
        """Builds the model that makes heat maps, for the answers of `task` or of the run's own."""

        def build() -> Explainer:
            trained = self.trained_model({}, checkpoint)
            from ipu_train.results.heatmaps import Explainer

            kernels = stored_options.prediction_kernels(self._directory)
            return Explainer(trained.keras_model(), task or trained.architecture.task, kernels)

        return self._cached("explainer", (checkpoint, task), build)

    def alarm(
        self, wanted: WantedAlarm | None, scored: np.ndarray | None = None, is_logged: bool = True
    ) -> Alarm | None:
        """Sets any wanted threshold by the stored predictions, less those of `scored` digests."""
        if wanted is None:
            return None
        from ipu_train.results.alarms import alarm_for
        from ipu_train.results.predictions import Predictions

        predictions = Predictions.read(self._directory)
        alarm = alarm_for(predictions, self.task, self.classes, *wanted, scored)
        if is_logged:
            log.info(
                "The threshold for %s is a probability of %.4g.", alarm.positive, alarm.threshold
            )
        return alarm

    def task_with_alarm(self, wanted: WantedAlarm | None) -> Task | None:
        """Gives the run's task with the wanted threshold, if there is one."""
        alarm = self.alarm(wanted)
        return alarm.applied_to(self.task, self.classes) if alarm else None

    def _cached(self, kind: str, key: object, build: Callable[[], _Built]) -> _Built:
        """Builds something again only if its `key` has changed, or the run has trained further."""
        folders = self._directory.path, self._directory.checkpoints
        version = key, [x.stat().st_mtime_ns for x in folders if x.exists()]
        if kind not in self._cache or self._cache[kind][0] != version:
            self._cache.pop(kind, None)
            self._cache[kind] = version, build()
        return self._cache[kind][1]
