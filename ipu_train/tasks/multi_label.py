"""Any number of tags for each image: a sigmoid for each, and mean average precision.

Targets are float32 `[images, tags]`, of 0 and 1.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Iterator, Mapping, Sequence

from ipu_train.errors import counted, listed
from ipu_train.heads import ridge
from ipu_train.heads.base import CrossValidation
from ipu_train.heads.calibration import calibrate_sigmoids
from ipu_train.lazy import keras, np, scipy, tf
from ipu_train.tasks import design_effects, estimates
from ipu_train.tasks.base import FIRST_FINAL_LAYER, Metric, Task
from ipu_train.tasks.estimates import Estimate, ratio
from ipu_train.tasks.evaluation import Evaluation, Mistakes, PerImage
from ipu_train.tasks.reading.tags import TagReader
from ipu_train.tasks.settings import LossSettings

if TYPE_CHECKING:
    from ipu_train.model.spec import Tensor

_LEAST_THRESHOLD = 0.1
# A label is suspect if the model gives its opposite this probability.
_SUSPECT = 0.9
_MOST_TAGS_NAMED = 10
# The calibration error's interval resamples all probabilities, 200 times.
_MOST_PROBABILITIES_RESAMPLED = 200_000


@dataclass(frozen=True)
class MultiLabel(Task):
    """Predicts each tag whose probability reaches its threshold.

    A probability is `sigmoid(scale * logit + offset)`. Until the task is calibrated, the scale is
    1, the offset 0 and the threshold 0.5.
    """

    scales: tuple[float, ...] = ()
    offsets: tuple[float, ...] = ()
    thresholds: tuple[float, ...] = ()

    name = "multi-label"
    noun = "tag"
    plural = "tags"
    label_title = "any number of tags"
    cells_title = "tags"
    reader = TagReader()
    answer_activation = "sigmoid"
    label_input = "checkbox"
    metrics: ClassVar[Mapping[str, Metric]] = {
        "mean_average_precision": Metric("mean average precision"),
        "tta_mean_average_precision": Metric("mean average precision with test-time augmentation"),
        "f1": Metric("F1"),
        "micro_f1": Metric("F1 over all tags together"),
        "calibration_error": Metric("calibration error", is_share=False, decimals=3),
        "loss": Metric("validation loss", is_share=False, decimals=3),
        "binary_accuracy": Metric("binary accuracy"),
        "average_precision": Metric("average precision"),
        "threshold": Metric("threshold", is_share=False, decimals=2),
        "precision": Metric("precision"),
        "recall": Metric("recall"),
    }
    main_metric = merit_metric = "mean_average_precision"
    headline_metrics = ("mean_average_precision", "tta_mean_average_precision", "f1")
    per_class_metrics = ("average_precision", "threshold", "precision", "recall", "f1")
    training_metric_names = ("binary_accuracy",)
    baseline_title = "giving every image the same tags"
    unused_options = (
        "class-balance",
        "confidence-penalty",
        "mlperf-logging",
        "sweep",
        "target-accuracy",
        "top-k",
    )
    calibration_fields = ("scales", "offsets", "thresholds")
    without_calibration = "every tag has the threshold 0.5"

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each image's rarest tag. Images without a tag have the number after the last tag's."""
        sizes = np.where(targets > 0, targets.sum(axis=0), np.inf)
        return np.where(targets.any(axis=1), sizes.argmin(axis=1), targets.shape[1])

    def describe(self, target: np.ndarray, classes: Sequence[str]) -> str:
        return "|".join(itertools.compress(classes, target))

    def losses(
        self,
        encoded: tf.Tensor,
        logits: tf.Tensor,
        settings: LossSettings,
        class_sizes: Sequence[int] = (),
    ) -> tf.Tensor:
        """The binary cross-entropy."""
        smoothing = settings.label_smoothing
        smoothed = tf.cast(encoded, tf.float32) * (1 - smoothing) + smoothing / 2
        return tf.reduce_mean(tf.nn.softplus(logits) - smoothed * logits, -1)

    def training_metrics(self, encoded: tf.Tensor, logits: tf.Tensor) -> list[tf.Tensor]:
        is_right = tf.equal(logits > 0, encoded > 0.5)
        return [tf.reduce_mean(tf.cast(is_right, tf.float32), -1)]

    def guessing_loss(self, outputs: int) -> float:
        return math.log(2)

    def cross_validate_head(
        self,
        features: np.ndarray,
        widths: Sequence[int],
        targets: np.ndarray,
        folds: np.ndarray,
        outputs: int,
        is_balanced: bool,
    ) -> CrossValidation:
        """Fits the first Newton step of a logistic regression, so that the outputs are logits."""
        shares = _shares(targets)

        def working_responses(own: np.ndarray) -> np.ndarray:
            return scipy.special.logit(shares) + (own - shares) / (shares * (1 - shares))

        return ridge.cross_validate(features, widths, targets, folds, working_responses)

    def calibrated(self, logits: np.ndarray, targets: np.ndarray) -> MultiLabel:
        """Fits each tag's scale, offset and threshold, unless no image has the tag, or all do."""
        scales, offsets = calibrate_sigmoids(logits, targets)
        thresholds = [_threshold(x) for x in scipy.special.expit(logits * scales + offsets).T]
        is_known = np.ptp(targets, axis=0) > 0
        return replace(
            self,
            scales=tuple(np.where(is_known, scales, 1.0).tolist()),
            offsets=tuple(np.where(is_known, offsets, 0.0).tolist()),
            thresholds=tuple(np.where(is_known, thresholds, 0.5).tolist()),
        )

    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> Mistakes:
        probabilities = self.answers(logits)
        doubts = np.abs(targets - probabilities)
        # A tag that the model has not learned is improbable wherever it is given.
        is_learned = (probabilities * targets).sum(axis=0) > targets.sum(axis=0) / 2
        is_suspect = (doubts > _SUSPECT) & is_learned
        return _mistakes(targets, is_suspect, doubts)

    def evaluation(self, rows: np.ndarray, has_tta: bool = False) -> MultiLabelEvaluation:
        logits, targets, tta_logits = np.hsplit(rows, 3)
        return MultiLabelEvaluation(self, logits, targets, tta_logits if has_tta else None)

    def merit_of_answers(self, answers: np.ndarray, targets: np.ndarray) -> float:
        return _mean_average_precision(answers, targets > 0).value or 0.0

    def main_score(self, results: PerImage) -> float:
        return _mean_average_precision(results.log_odds, results.targets > 0).value or 0.0

    def calibrated_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits.astype(np.float64) * (self.scales or 1.0) + (self.offsets or 0.0)

    def answers(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.expit(self.calibrated_logits(logits))

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        calibrated = scipy.special.logit(np.clip(answers, 1e-45, 1 - 1e-16))
        return (calibrated - (self.offsets or 0.0)) / np.maximum(self.scales or 1.0, 1e-30)

    def predicted(self, answers: np.ndarray) -> np.ndarray:
        return answers >= (self.thresholds or 0.5)

    def doubts(self, answers: np.ndarray) -> np.ndarray:
        return 1 - np.maximum(answers, 1 - answers).prod(axis=1)

    def evidence_weights(self, logits: np.ndarray) -> np.ndarray:
        """Takes the tags that are named, or else the likeliest."""
        answers = self.answers(logits)
        is_named = self.predicted(answers)
        is_likeliest = answers == answers.max(axis=1, keepdims=True)
        return np.where(is_named.any(axis=1, keepdims=True), is_named, is_likeliest) * 1.0

    def with_threshold(self, output: int, threshold: float, outputs: int) -> MultiLabel:
        thresholds = list(self.thresholds or [0.5] * outputs)
        thresholds[output] = threshold
        return replace(self, thresholds=tuple(thresholds))

    def final_layers(self, logits: Tensor) -> Tensor:
        if not self.scales:
            return logits
        scales = list(self.scales)
        offsets = list(self.offsets)
        return keras.layers.Rescaling(scales, offsets, name=FIRST_FINAL_LAYER)(logits)

    def csv_rows(
        self, answers: np.ndarray, classes: Sequence[str], top_k: int
    ) -> Iterator[Sequence[str | float]]:
        order = np.argsort(-answers, kind="stable")
        named = order[self.predicted(answers)[order]]
        for tag in named:
            yield classes[tag], answers[tag]
        if not len(named):
            yield "", math.nan

    def export_metadata(self) -> dict[str, object]:
        return {"thresholds": self.thresholds} if self.thresholds else {}

    def gaps(self, found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
        # Runtimes approximate a sigmoid, with an absolute error that swamps tiny probabilities.
        return super().gaps(np.maximum(found, 1e-4), np.maximum(expected, 1e-4))

    def shift(self, before: np.ndarray, after: np.ndarray) -> float:
        return float(np.abs(before - after).sum() / (before + after).sum())


class MultiLabelEvaluation(Evaluation):
    """Scores tags. One that no scored image has is left out of the means over tags."""

    task: MultiLabel

    def __init__(
        self,
        task: MultiLabel,
        logits: np.ndarray,
        targets: np.ndarray,
        tta_logits: np.ndarray | None,
    ) -> None:
        self.task = task
        self._is_given = targets > 0
        is_finite = np.isfinite(logits).all(axis=1)
        # Tags are ranked by logits, since probabilities may round to 1.
        self._logits = np.where(is_finite[:, None], task.calibrated_logits(logits), -np.inf)
        self._tta_logits = tta_logits
        self._probabilities = scipy.special.expit(self._logits)
        self._is_named = task.predicted(self._probabilities)
        losses = np.logaddexp(0, np.where(self._is_given, -self._logits, self._logits))
        self.loss = np.where(is_finite, losses.mean(axis=1), np.nan)
        self._examples = self._is_given.sum(axis=0)
        self._hits = (self._is_given & self._is_named).sum(axis=0)
        self._errors = (self._is_given != self._is_named).sum(axis=0)

    def merit(self, is_balanced: bool = False) -> float:
        return self._main["mean_average_precision"].value or 0.0

    def tracked(self) -> dict[str, float | None]:
        return {name: estimate.value for name, estimate in self._main.items()}

    def estimates(self) -> dict[str, Estimate]:
        hits = int(self._hits.sum())
        errors = int(self._errors.sum())
        every = -(-self._is_given.size // _MOST_PROBABILITIES_RESAMPLED)
        probabilities = self._probabilities[::every].ravel()
        is_given = self._is_given[::every].ravel()
        effect = self._design_effect
        loss = estimates.UNKNOWN if self.not_finite else estimates.mean(self.loss, self.groups)
        return {
            **self._main,
            "micro_f1": estimates.f1(hits, errors, effect) if hits + errors else estimates.UNKNOWN,
            "calibration_error": estimates.calibration_error(probabilities, is_given, effect),
            "loss": loss,
        }

    def baseline(self) -> float | None:
        present = self._examples[self._examples > 0]
        return float(present.mean() / len(self.loss)) if len(present) else None

    def beats_baseline(self) -> bool:
        """Compares with a random ranking, which on few images scores above a constant one."""
        count = len(self.loss)
        if self.groups is not None:
            count = round(design_effects.effective_groups(self.groups))
        interval = self._main["mean_average_precision"].interval
        if interval is None or count < 2:
            return False
        given = self._examples[self._examples > 0].mean() * (count / len(self.loss))
        harmonic = np.sum(1 / np.arange(1, count + 1))
        by_chance = (given - 1 + harmonic * (count - given) / count) / (count - 1)
        return bool(interval[0] > by_chance)

    def per_class(self, classes: Sequence[str]) -> dict[str, dict[str, float | None]]:
        thresholds = self.task.thresholds or [0.5] * len(classes)
        scores: dict[str, dict[str, float | None]] = {}
        for tag, name in enumerate(classes):
            hits = int(self._hits[tag])
            examples = int(self._examples[tag])
            named = int(self._is_named[:, tag].sum())
            precision = _average_precision(self._logits[:, tag], self._is_given[:, tag])
            scores[name] = {
                "examples": examples,
                "average_precision": precision.value,
                "threshold": thresholds[tag],
                "precision": ratio(hits, named),
                "recall": ratio(hits, examples),
                "f1": ratio(2 * hits, examples + named),
            }
        return scores

    def per_image(self) -> PerImage:
        """Gives each image's tags, with the probability of the least certain decision."""
        sureness = np.where(self._is_named, self._probabilities, 1 - self._probabilities)
        log_odds = self._logits.astype(np.float32)
        return PerImage(self._is_given, self._is_named, sureness.min(axis=1), log_odds)

    def mistakes(self) -> Mistakes:
        doubts = np.abs(self._is_given - self._probabilities)
        return _mistakes(self._is_given, self._is_given != self._is_named, doubts)

    def warnings(self, classes: Sequence[str]) -> list[str]:
        is_unscored = self._examples == 0
        remarks = {
            "on no scored image, and so left out of the scores": is_unscored,
            "never predicted, despite having scored images": (
                ~is_unscored & ~self._is_named.any(axis=0)
            ),
        }
        return [
            f"{counted(chosen.sum(), 'tag is', 'tags are')} {remark}: "
            f"{listed(list(itertools.compress(classes, chosen)), _MOST_TAGS_NAMED)}. More "
            "images with them may help."
            for remark, chosen in remarks.items()
            if chosen.any()
        ]

    @functools.cached_property
    def _main(self) -> dict[str, Estimate]:
        effect = self._design_effect
        plain = _mean_average_precision(self._logits, self._is_given, effect)
        found = {"mean_average_precision": plain}
        if self._tta_logits is not None:
            with_tta = _mean_average_precision(self._tta_logits, self._is_given, effect)
            found["tta_mean_average_precision"] = with_tta
        counts = np.c_[self._hits, self._errors][self._examples > 0].tolist()
        found["f1"] = estimates.mean_of_shares(
            [estimates.f1(hits, errors, effect) for hits, errors in counts]
        )
        return found

    @functools.cached_property
    def _design_effect(self) -> float:
        """The larger effect: that of all errors, or that of the misses, with the tags alike."""
        if self.groups is None:
            return 1.0
        doubts = np.abs(self._is_given - self._probabilities)
        effect = design_effects.of_share(doubts.mean(axis=1), self.groups)
        shares = self._is_given / np.maximum(self._examples, 1)
        weights = shares.sum(axis=1)
        is_tagged = weights > 0
        misses = (shares * doubts).sum(axis=1)[is_tagged] / weights[is_tagged]
        return max(
            effect, design_effects.of_share(misses, self.groups[is_tagged], weights[is_tagged])
        )


def _shares(targets: np.ndarray) -> np.ndarray:
    """The share of the images that have each tag, kept off 0 and 1."""
    return (targets.sum(axis=0, dtype=np.float64) + 0.5) / (len(targets) + 1)


def _threshold(probabilities: np.ndarray) -> float:
    """The threshold with the best F1 that one tag's calibrated probabilities lead us to expect.

    That is half of the F1 itself (Lipton et al., 2014), and far steadier than a search over a few
    labels. For a tag that is not learned, it would name every image, so it has a floor.
    """
    expected_hits = np.cumsum(np.sort(probabilities)[::-1])
    named = np.arange(1, len(probabilities) + 1)
    best_f1 = np.max(2 * expected_hits / (named + expected_hits[-1]))
    floor = np.clip(1.5 * probabilities.mean(), _LEAST_THRESHOLD, 0.5)
    return float(max(best_f1 / 2, floor))


def _average_precision(scores: np.ndarray, is_given: np.ndarray, effect: float = 1.0) -> Estimate:
    """The mean precision at each image that has the tag, with a share's interval (Boyd, 2013)."""
    own = np.sort(scores[is_given])
    if not len(own):
        return estimates.UNKNOWN
    hits = len(own) - np.searchsorted(own, own)
    named = len(scores) - np.searchsorted(np.sort(scores), own)
    return estimates.share(float(np.mean(hits / named)), len(own), effect)


def _mean_average_precision(
    scores: np.ndarray, is_given: np.ndarray, effect: float = 1.0
) -> Estimate:
    tags = np.flatnonzero(is_given.any(axis=0))
    return estimates.mean_of_shares(
        [_average_precision(scores[:, tag], is_given[:, tag], effect) for tag in tags]
    )


def _mistakes(targets: np.ndarray, is_wrong: np.ndarray, doubts: np.ndarray) -> Mistakes:
    """Orders the images that have a wrong tag by the model's greatest doubt about such a tag."""
    is_given = targets > 0
    worst = np.where(is_wrong, doubts, 0).max(axis=1)
    every = Mistakes(np.arange(len(targets)), is_given, is_given != is_wrong, worst)
    order = np.argsort(-worst, kind="stable")
    return every.take(order[is_wrong[order].any(axis=1)])
