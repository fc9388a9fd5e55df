"""What the results of an evaluation come to, over all images and for each class."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from ipu_train.errors import listed
from ipu_train.results import estimates

NO_SCORES = {"validation_accuracy": None, "validation_examples": 0}

_MOST_CLASSES_NAMED = 10


@dataclass(frozen=True)
class Evaluation:
    """The results of scoring a model, with an entry for each image.

    `rank` is the true class's place among the logits, from 0. An image whose logits are not finite
    has the last rank, and NaN for its loss. `tta_rank` is the rank with test-time augmentation, and
    `objective` the loss that training minimizes, if those were asked for. `log_odds` has a row for
    each class, unless they are many.
    """

    labels: np.ndarray
    predicted: np.ndarray
    rank: np.ndarray
    confidence: np.ndarray
    loss: np.ndarray
    tta_rank: np.ndarray | None = None
    objective: np.ndarray | None = None
    log_odds: np.ndarray | None = None

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.rank == 0))

    @property
    def tta_accuracy(self) -> float | None:
        return None if self.tta_rank is None else float(np.mean(self.tta_rank == 0))

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        examples, _, right = self._counts(0)
        return float(np.mean(right[examples > 0] / examples[examples > 0]))

    @property
    def mean_loss(self) -> float | None:
        return None if self.not_finite else float(np.mean(self.loss, dtype=np.float64))

    @property
    def mean_objective(self) -> float | None:
        is_known = self.objective is not None and not self.not_finite
        return float(np.mean(np.asarray(self.objective, np.float64))) if is_known else None

    @property
    def not_finite(self) -> int:
        return int(np.isnan(self.loss).sum())

    def scores(self) -> dict[str, Any]:
        """Each score, followed by its 95% interval."""
        count, (examples, _, right) = len(self.labels), self._counts(0)
        recalls = (right[examples > 0] / examples[examples > 0]).tolist()
        top5 = float(np.mean((self.rank < 5) & ~np.isnan(self.loss)))
        is_finite, tta = not self.not_finite, self.tta_accuracy
        named = {
            "accuracy": estimates.share(self.accuracy, count),
            **({} if tta is None else {"tta_accuracy": estimates.share(tta, count)}),
            "balanced_accuracy": estimates.mean_share(recalls, examples[examples > 0].tolist()),
            "top5_accuracy": estimates.share(top5, count),
            "auc": estimates.auc(self.log_odds if is_finite else None, self.labels),
            "calibration_error": estimates.calibration_error(self.confidence, self.rank == 0),
            "loss": estimates.mean(self.loss) if is_finite else estimates.UNKNOWN,
        }
        scores: dict[str, object] = {}
        for name, (value, interval) in named.items():
            scores.update({f"validation_{name}": value, f"validation_{name}_interval": interval})
        return {**scores, "validation_examples": count}

    def per_class(self, classes: Sequence[str]) -> dict[str, dict[str, float | None]]:
        """Scores each class. A share of no images is None, and `accuracy` is the recall."""
        counts = (x.tolist() for x in self._counts(len(classes)))
        return {
            name: {
                "examples": examples,
                "accuracy": _share(right, examples),
                "precision": _share(right, predicted),
                "recall": _share(right, examples),
                "f1": _share(2 * right, examples + predicted),
            }
            for name, examples, predicted, right in zip(classes, *counts)
        }

    def never_predicted_warning(self, classes: Sequence[str]) -> str | None:
        examples, predicted, _ = self._counts(len(classes))
        names = [classes[x] for x in np.flatnonzero((examples > 0) & (predicted == 0)).tolist()]
        if not names:
            return None
        shown = listed(names, _MOST_CLASSES_NAMED)
        return (
            f"{len(names):,} class(es) are never predicted, though they have scored images: "
            f"{shown}. More images of them or longer training may help, and so may class-balance "
            "if it is off."
        )

    def mistakes(self) -> np.ndarray:
        """The indices of the images that are classified wrongly, worst first."""
        wrong = np.flatnonzero(self.rank > 0)
        return wrong[np.argsort(-self.loss[wrong], kind="stable")]

    def _counts(self, num_classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each class: its images, those taken for it, and those rightly taken for it."""
        length = max(num_classes, int(self.labels.max()) + 1)
        groups = self.labels, self.predicted, self.labels[self.rank == 0]
        examples, predicted, right = (np.bincount(x, minlength=length) for x in groups)
        return examples, predicted, right


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
