"""Answering with a run's own model, on a CPU or GPU."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Iterable, Iterator

import numpy as np

from ipu_train.compat import keras
from ipu_train.results.prediction import Predictor
from ipu_train.results.trained_model import TrainedModel
from ipu_train.rewrites.classifier import stock_classifier
from ipu_train.runtime.portable.inference import Inference


class RunPredictor(Predictor):
    """Gives the task's answers or, with `embeds`, the features that the head takes."""

    def __init__(
        self,
        trained: TrainedModel,
        cpu_kernels: str = "auto",
        embeds: bool = False,
        fastest: bool = False,
    ) -> None:
        architecture = replace(trained.architecture, gives_features=embeds)
        self.task = architecture.task
        self.classes = architecture.classes
        self.preprocessing = architecture.preprocessing
        self.flags_unfamiliar = not embeds and trained.familiarity is not None
        self._embeds = embeds

        def build(policy: str) -> keras.Model:
            model = stock_classifier(architecture, trained.weights, policy)
            return trained.with_margin_column(model) if self.flags_unfamiliar else model

        self._inference = Inference(build, cpu_kernels, fastest)
        self.width = math.prod(self._inference.model.output.shape[1:]) - self.flags_unfamiliar

    def over(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for (outputs,) in self._inference.over((pixels,) for pixels in batches):
            table = outputs.reshape(len(outputs), -1)
            values = table[:, : self.width]
            margins = table[:, -1] if self.flags_unfamiliar else np.full(len(table), np.nan)
            yield values if self._embeds else self.task.answers(values), margins
