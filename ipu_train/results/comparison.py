"""Comparing two runs on the held-out images that they share. This loads no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

import numpy as np

from ipu_train.data.grouping.components import joined
from ipu_train.errors import UserError
from ipu_train.results.predictions import Predictions
from ipu_train.runs.directory import RunDirectory
from ipu_train.tasks import Task, task_of
from ipu_train.tasks.evaluation import PerImage

_DRAWS = 2_000
_FEWEST_DRAWS = 200
_MOST_VALUES_DRAWN = 10**8
_LUCK = 0.05


@dataclass(frozen=True)
class Comparison:
    """Two runs' main scores on the same images, by the labels of the second run.

    `p_value` is the chance of so large a difference between two models that are equally good.
    `relabelled` counts the images to which the first run gave another label.
    """

    runs: tuple[str, str]
    task: Task
    scores: tuple[float, float]
    examples: int
    relabelled: int
    p_value: float

    @property
    def better(self) -> str | None:
        """The run that is better by more than luck, if one is."""
        if self.p_value >= _LUCK:
            return None
        is_second = (self.scores[1] > self.scores[0]) == self.task.more_is_better
        return self.runs[is_second]

    def to_mapping(self) -> dict[str, object]:
        return {
            "metric": self.task.main_metric,
            "scores": list(self.scores),
            "examples": self.examples,
            "relabelled": self.relabelled,
            "p_value": self.p_value,
            "better": self.better,
        }

    def lines(self) -> Iterator[str]:
        metric = self.task.metrics[self.task.main_metric]
        yield f"{metric.heading} on the {self.examples:,} held-out images that both runs have:"
        for run, score in zip(self.runs, self.scores):
            yield f"  {metric.format(score)}  {run}"
        if self.relabelled:
            yield (
                f"{self.relabelled:,} of them have another label in {self.runs[0]}. Both scores "
                f"are by the labels of {self.runs[1]}."
            )
        if self.better:
            yield f"{self.better} is better, by more than luck (p = {self.p_value:.2g})."
        else:
            yield f"The difference may be luck (p = {self.p_value:.2g})."


def compare(first: RunDirectory, second: RunDirectory) -> Comparison:
    architectures = [run.read_manifest().architecture for run in (first, second)]
    other, task = map(task_of, architectures)
    if other.name != task.name:
        raise UserError(f"{first.path} is {other.name} and {second.path} is {task.name}.")
    shared = [x for x in architectures[1]["classes"] if x in architectures[0]["classes"]]
    if not shared:
        raise UserError(f"{first.path} and {second.path} have no {task.noun} in common.")
    predictions = _on_shared_images(first, second)
    old, new = (
        task.aligned(own.results, architecture["classes"], shared)
        for own, architecture in zip(predictions, architectures)
    )
    is_relabelled = (old.targets != new.targets).reshape(len(new.targets), -1).any(axis=1)
    old = task.relabelled(old, new.targets, shared)
    groups = predictions[1].groups
    # One run may know of subjects that the other does not.
    either = joined(groups, predictions[0].groups)
    if len(np.unique(either)) < len(np.unique(groups)):
        groups = either
    return Comparison(
        runs=(str(first.path), str(second.path)),
        task=task,
        scores=(task.main_score(old), task.main_score(new)),
        examples=len(new.targets),
        relabelled=int(is_relabelled.sum()),
        p_value=p_value(task, old, new, groups),
    )


def p_value(task: Task, first: PerImage, second: PerImage, groups: np.ndarray) -> float:
    """Runs a paired permutation test, which swaps the two models' answers for whole groups."""
    count = len(groups)
    both = PerImage(*map(np.concatenate, zip(first, second)))
    _, numbers = np.unique(groups, return_inverse=True)

    def difference(is_swapped: np.ndarray) -> float:
        one, other = (np.arange(count) + count * x for x in (is_swapped, ~is_swapped))
        return abs(task.main_score(both.take(one)) - task.main_score(both.take(other)))

    found = difference(np.zeros(count, bool))
    draws = np.clip(_MOST_VALUES_DRAWN // sum(x.size for x in both), _FEWEST_DRAWS, _DRAWS)
    rng = np.random.default_rng(0)
    swaps = (rng.integers(0, 2, count, bool)[numbers] for _ in range(draws))
    as_large = sum(difference(x) >= found * (1 - 1e-9) for x in swaps)
    return float((as_large + 1) / (draws + 1))


def _on_shared_images(first: RunDirectory, second: RunDirectory) -> list[Predictions]:
    stored = map(Predictions.read, (first, second))
    held_out = [own.take(own.is_held_out) for own in stored]
    shared, *places = np.intersect1d(held_out[0].digests, held_out[1].digests, return_indices=True)
    if not len(shared):
        raise UserError(
            f"{first.path} and {second.path} held out no image in common. Score both on the same "
            "new images, with ipu-train evaluate RUN_DIR --dataset-path FOLDER."
        )
    return [own.take(chosen) for own, chosen in zip(held_out, places)]
