"""Fitting weights that were trained elsewhere to a model by name, or saying why they do not fit."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any, Collection, Mapping, Sequence

import numpy as np

from ipu_train.compat import keras
from ipu_train.config.option import options_of
from ipu_train.data.preprocessing import LUMA
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import AUTO, BUILT_IN, blend
from ipu_train.model.spec import NormLayer, WeightsVersion
from ipu_train.model.weights import Weights, head_names, named_variables
from ipu_train.tasks import Task

_IMAGE_KINDS = {1: "grey", 3: "colour"}


@dataclass(frozen=True)
class StartingWeights:
    """Weights that were trained elsewhere, with what their source tells of them.

    `conventions` are the fields of `Architecture` that they were trained under.
    """

    source: str
    weights: Weights
    conventions: Mapping[str, Any] = field(default_factory=dict)
    classes: Sequence[str] | None = None
    version: WeightsVersion | None = None
    epoch: float | None = None
    model_name: str | None = None
    norm_layer: NormLayer | None = None
    task: Task | None = None

    def adapt(self, architecture: Architecture, given_pixel_norm: str | None) -> Architecture:
        """Gives `architecture` the weights' conventions, which overrule the user's."""
        if architecture.spec.preprocess:
            size = self.conventions.get("working_size", architecture.working_size)
            return replace(architecture, working_size=size)
        if self.conventions.get("pixel_norm") == "imagenet" and architecture.input_shape[-1] != 3:
            raise UserError(f"{self.source} was trained on colour images, but these are grey.")
        return replace(architecture, **self.conventions)

    def with_own_task(self, architecture: Architecture) -> Architecture:
        """Gives `architecture` the numbers that the weights' head was fitted with, to score it."""
        if self.task and self.task.name == architecture.task.name:
            units = architecture.task.to_mapping().get("units", ())
            return architecture.with_task(self.task.in_units(units, architecture.classes))
        return architecture

    def fitted_to(
        self, model: keras.Model, architecture: Architecture, may_replace_head: bool
    ) -> Weights:
        """Picks the weights for the `model` of an adapted `architecture`, or says why none fit.

        With `may_replace_head`, training follows: a head that does not fit is left out, and the
        first kernel is converted between grey and colour.
        """
        shapes = {name: tuple(variable.shape) for name, variable in named_variables(model).items()}
        head = {name: shapes[name] for name in head_names(model, architecture.spec.head)}
        backbone = {name: shape for name, shape in shapes.items() if name not in head}
        start = self._recoloured(backbone) if may_replace_head else self
        reason = start._backbone_mismatch(backbone, head, architecture)
        head_reason = self._head_mismatch(head, architecture)
        if not may_replace_head:
            reason = reason or self._group_mismatch(architecture) or head_reason
        if reason:
            raise UserError(f"{self.source} does not fit the model: {reason}.")
        return {name: start.weights[name] for name in (backbone if head_reason else shapes)}

    def _recoloured(self, shapes: Mapping[str, Sequence[int]]) -> StartingWeights:
        """Converts the first kernel between grey and colour, so that grey images give the same."""
        name = next((name for name in shapes if len(shapes[name]) == 4), "")
        kernel = self.weights.get(name)
        if kernel is None or kernel.ndim != 4 or {kernel.shape[2], shapes[name][2]} != {1, 3}:
            return self
        channels = shapes[name][2]
        shares = np.array(LUMA, np.float32)[:, None] / sum(LUMA) if channels == 3 else 1
        converted = kernel.sum(axis=2, keepdims=True) * shares
        fits = converted.shape == shapes[name]
        return replace(self, weights={**self.weights, name: converted}) if fits else self

    def _backbone_mismatch(
        self, shapes: Mapping[str, Sequence[int]], head: Collection[str], architecture: Architecture
    ) -> str | None:
        own = {name: x.shape for name, x in self.weights.items() if name not in head}
        if own == shapes:
            return None
        spec = architecture.spec
        if self.model_name not in (None, architecture.name) and not spec.is_users_code:
            remedy = AUTO if self.model_name == blend.NAME else "that"
            return (
                f"it holds a {self.model_name}, not a {architecture.name}. Give {remedy} as "
                "model-name"
            )
        if _convolutions(own) == _convolutions(shapes) != set():
            trained = _norm_kind(own)
            wanted = _norm_kind(shapes)
            if trained and wanted and trained != wanted:
                return (
                    f"it was trained with {trained}, not {wanted}. Give the norm-layer that it "
                    "was trained with"
                )
            first = next(name for name in shapes if len(shapes[name]) == 4)
            channels = [_image_kind(x[first][2]) for x in (own, shapes)]
            if channels[0] != channels[1]:
                return f"it was trained on {channels[0]} images, but these are {channels[1]}"
        extra = [f"it has {name} besides" for name in own if name not in shapes]
        problem = self._first_difference(shapes) or extra[0]
        if self.model_name and spec.parameters:
            (option,) = options_of(spec.parameters)
            return f"{problem}. Give the {option} that it was trained with"
        ours = "our " if spec.name in BUILT_IN else ""
        return f"it is another network than {ours}{spec.name}: {problem}"

    def _group_mismatch(self, architecture: Architecture) -> str | None:
        grouped = _norm_kind(self.weights) == "group norm"
        if grouped and self.norm_layer not in (None, architecture.norm_layer):
            return (
                f"its channels are in other groups. Give norm-layer {json.dumps(self.norm_layer)}"
            )
        return None

    def _head_mismatch(
        self, shapes: Mapping[str, Sequence[int]], architecture: Architecture
    ) -> str | None:
        name = next((name for name in shapes if len(shapes[name]) == 2), "")
        if name in self.weights and self.weights[name].ndim == 2:
            features, count = self.weights[name].shape
            if count != len(architecture.classes):
                return (
                    f"it was trained on {count} classes, but the data has "
                    f"{len(architecture.classes)}"
                )
            # The rest of the network fits, so its features can differ only in their extent.
            if features != shapes[name][0] and not architecture.spec.brings_own_layers:
                height, width, _ = architecture.input_shape
                return (
                    f"it was trained on images of another size than {height}x{width}. Give that "
                    "as image-size"
                )
        if self.classes not in (None, tuple(architecture.classes)):
            return "it was trained on other classes than the data's"
        if self.task and self.task.name != architecture.task.name:
            return f"it was trained for {self.task.name}, not for {architecture.task.name}"
        if self.task and self.task.uncalibrated() != architecture.task.uncalibrated():
            return "its outputs are scaled for other targets"
        return self._first_difference(shapes)

    def _first_difference(self, shapes: Mapping[str, Sequence[int]]) -> str | None:
        for name, shape in shapes.items():
            if name not in self.weights:
                return f"it lacks {name}"
            if self.weights[name].shape != shape:
                return f"its {name} has shape {self.weights[name].shape}, not {shape}"
        return None


def _convolutions(shapes: Mapping[str, Sequence[int]]) -> set[str]:
    return {name for name, shape in shapes.items() if len(shape) == 4}


def _norm_kind(weights: Collection[str]) -> str | None:
    kinds = {name.rpartition("/")[2] for name in weights}
    return "batch norm" if "moving_mean" in kinds else "group norm" if "gamma" in kinds else None


def _image_kind(channels: int) -> str:
    return _IMAGE_KINDS.get(channels, f"{channels}-channel")
