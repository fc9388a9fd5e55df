"""An exported ONNX file, used as a run is."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipu_train.api.arguments import Images, PathLike, check_split
from ipu_train.errors import UserError
from ipu_train.logs import logging_to_stderr

if TYPE_CHECKING:
    import numpy as np

    from ipu_train.results.onnx_predictor import OnnxPredictor


def load_export(path: PathLike) -> Export:
    """Opens an ONNX file that `Run.export` wrote. It needs ONNX Runtime, and loads no TensorFlow.

    Args:
        path: The `.onnx` file.

    Example:
        probabilities = ipu_train.load_export("model.onnx").predict("photos/cat")
    """
    file = Path(path).expanduser()
    if file.suffix.lower() != ".onnx":
        raise UserError(f"{file} is no .onnx file. Of the exports, only those can be opened here.")
    from ipu_train.results.onnx_predictor import OnnxPredictor

    return Export(file, OnnxPredictor(file))


class Export:
    """An ONNX file, as `load_export` returns it. It prepares images by the same code as its run.

    Attributes:
        path: The file.

    Example:
        model = ipu_train.load_export("model.onnx")
        print(model.classes[model.predict("shoe.png").argmax()])
    """

    def __init__(self, path: Path, predictor: OnnxPredictor) -> None:
        self.path = path
        self._predictor = predictor

    def __repr__(self) -> str:
        return f"Export({str(self.path)!r})"

    @property
    def classes(self) -> list[str]:
        """The names of the classes, tags or columns, in the order of the model's outputs."""
        return list(self._predictor.classes)

    @property
    def task(self) -> str:
        """What the model answers: `single-label`, `multi-label` or `regression`."""
        return self._predictor.task.name

    def predict(self, images: Images) -> np.ndarray:
        """Classifies images of any size, as `Run.predict` does.

        Args:
            images: A path or an array, or a list of them. A folder stands for the images in it.

        Example:
            probabilities = model.predict(["a.jpg", "b.jpg"])
        """
        with logging_to_stderr():
            return self._predictor.predict(images).values

    def predict_rows(self, images: Images) -> list[dict[str, Any]]:
        """Gives the rows that `ipu-train predict` prints, by any threshold that the file holds.

        Args:
            images: As for `predict`.

        Example:
            table = pandas.DataFrame(model.predict_rows("photos"))
        """
        with logging_to_stderr():
            return self._predictor.rows(self._predictor.predict(images), self._predictor.task)

    def evaluate(self, split: str = "validation", **options: object) -> dict[str, Any]:
        """Scores the model on a folder, and returns what `ipu-train evaluate` prints.

        Args:
            split: `validation` or `test`. A folder that has no splits is scored whole.
            **options: `dataset_path`, and any of those that say how to read a folder.

        Example:
            model.evaluate(dataset_path="new-photos")["validation_accuracy"]
        """
        from ipu_train.config.recipes import from_python
        from ipu_train.results.onnx_scoring import score_export
        from ipu_train.training.stored_options import export_data_settings

        check_split(split)
        settings = export_data_settings(from_python(options, "Export.evaluate"), self.task)
        with logging_to_stderr():
            return score_export(self._predictor, settings, split)


def predictor_of(export: Export) -> OnnxPredictor:
    return export._predictor
