"""Answering with an exported ONNX file. This loads no TensorFlow."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Iterable, Iterator

import numpy as np

from ipu_train.data.preprocessing import Preprocessing
from ipu_train.errors import UserError
from ipu_train.results.alarms import Alarm
from ipu_train.results.familiarity import UNFAMILIAR
from ipu_train.results.onnx_session import open_session
from ipu_train.results.prediction import Predictor
from ipu_train.results.training_filter import TrainingFilter
from ipu_train.tasks import task_from_mapping


class OnnxPredictor(Predictor):
    """Runs a file that `export` wrote, as its metadata says.

    Attributes:
        training_filter: Recognizes the images that the model has been trained on, if it is known.
        training_sample: The digests of some of them, which older exports have in its place.
        alarm: Any threshold that it was exported with.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"There is no file {path}.")
        try:
            self._session = open_session(path)
        except ImportError:
            raise UserError(f"{path} needs ONNX Runtime: pip install onnxruntime") from None
        except Exception:  # The library has no class for its errors.
            raise UserError(
                f"{path} is damaged, or is no ONNX file. Export the run again."
            ) from None
        try:
            self._read_metadata(self._session.get_modelmeta().custom_metadata_map)
        except (KeyError, TypeError, ValueError):
            raise UserError(
                f"{path} does not name its classes and preprocessing, so it is not from ipu-train "
                "export, or another tool has dropped them. Export the run again."
            ) from None
        self.width = len(self.classes)
        self.flags_unfamiliar = UNFAMILIAR in (x.name for x in self._session.get_outputs())

    def over(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        names = [self.task.answer_name, *([UNFAMILIAR] if self.flags_unfamiliar else [])]
        for pixels in batches:
            values, *flags = self._session.run(names, {"images": pixels.astype(np.float32)})
            margins = np.where(flags[0], -1.0, 1.0) if flags else np.full(len(values), np.nan)
            yield values.astype(np.float64), margins

    def _read_metadata(self, texts: dict[str, str]) -> None:
        self.classes = json.loads(texts["classes"])
        self.task = task_from_mapping(json.loads(texts.get("task", "null")))
        seen = json.loads(texts.get("training_filter", "null"))
        self.training_filter = TrainingFilter.from_text(seen) if seen else None
        self.training_sample = {int(x, 16) for x in json.loads(texts.get("training_sample", "[]"))}
        self.alarm = Alarm(**json.loads(texts["alarm"])) if "alarm" in texts else None
        steps = json.loads(texts["preprocessing"])
        self.preprocessing = Preprocessing(
            height=steps["height"],
            width=steps["width"],
            centre_share=steps["crop_share"],
            channels=steps["channels"],
            pixel_range=steps["pixel_range"] and tuple(steps["pixel_range"]),
        )
