"""A model's results on some images, and the scores that every task derives from them."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from ipu_train.lazy import np
from ipu_train.tasks.estimates import Estimate

if TYPE_CHECKING:
    from ipu_train.tasks.base import Task


class Mistakes(NamedTuple):
    """The images on which a model and the labels disagree, worst first.

    Each has its index, its target, the target that the model suggests, and the probability that
    the model gives to that, which is NaN for a task without probabilities.
    """

    images: np.ndarray
    labels: np.ndarray
    suggested: np.ndarray
    probabilities: np.ndarray

    def take(self, chosen: np.ndarray | slice) -> Mistakes:
        return Mistakes(*(column[chosen] for column in self))


class PerImage(NamedTuple):
    """What a model answered for each image, beside the image's target.

    `predicted` is in the form of the targets, and `probabilities` is how sure the model is of that,
    or NaN. `log_odds` has a column for each class or tag, or none at all.
    """

    targets: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray
    log_odds: np.ndarray

    def take(self, chosen: np.ndarray) -> PerImage:
        return PerImage(*(column[chosen] for column in self))


class Scatter(NamedTuple):
    """One output's true and predicted values, and whether each lies within its interval."""

    true: np.ndarray
    predicted: np.ndarray
    is_covered: np.ndarray
    is_logarithmic: bool


class Evaluation(abc.ABC):
    """A model's results on some images, and the scores that they come to."""

    #: The task, with the calibration under which the images were scored.
    task: Task
    #: For each image, the plain loss. It is NaN where the logits are not finite.
    loss: np.ndarray
    #: For each image, the loss that training minimizes, if that was asked for.
    objective: np.ndarray | None = None
    #: For each image, its group, which the intervals allow for. Without, images are independent.
    groups: np.ndarray | None = None

    @abc.abstractmethod
    def merit(self, is_balanced: bool = False) -> float:
        """Gives the score that models are selected by. More is better, and 1 is perfect."""

    @abc.abstractmethod
    def tracked(self) -> dict[str, float | None]:
        """The scores that a run logs at each validation, starting with the main one."""

    @abc.abstractmethod
    def estimates(self) -> dict[str, Estimate]:
        """Every score, with its interval."""

    @abc.abstractmethod
    def baseline(self) -> float | None:
        """The main score of the best constant answer."""

    @abc.abstractmethod
    def beats_baseline(self) -> bool:
        """Whether the model is better than that answer by more than luck."""

    @abc.abstractmethod
    def per_class(self, classes: Sequence[str]) -> dict[str, dict[str, float | None]]:
        """The scores of each output, by its name."""

    @abc.abstractmethod
    def per_image(self) -> PerImage: ...

    @abc.abstractmethod
    def mistakes(self) -> Mistakes: ...

    def warnings(self, classes: Sequence[str]) -> list[str]:
        """What the scores hide, and the user should know."""
        return []

    def confusions(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Each image's true and predicted class, if it has exactly one of each."""
        return None

    def scatters(self) -> list[Scatter]:
        """What to plot for each output, if the answers are values."""
        return []

    @property
    def not_finite(self) -> int:
        return int(np.isnan(self.loss).sum())

    @property
    def mean_loss(self) -> float | None:
        return None if self.not_finite else float(np.mean(self.loss, dtype=np.float64))

    @property
    def mean_objective(self) -> float | None:
        if self.objective is None or self.not_finite:
            return None
        return float(np.mean(np.asarray(self.objective, np.float64)))

    def scores(self) -> dict[str, Any]:
        """The summary's entries: each score followed by its 95% interval, then the baseline."""
        scores: dict[str, object] = {}
        for name, (value, interval) in self.estimates().items():
            scores[f"validation_{name}"] = value
            scores[f"validation_{name}_interval"] = interval
        return {
            **scores,
            "validation_baseline": self.baseline(),
            "validation_beats_baseline": self.beats_baseline(),
            "validation_examples": len(self.loss),
        }
