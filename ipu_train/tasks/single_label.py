"""One class for each image: softmax, cross-entropy and accuracy.

Targets are int32 labels. In training they may also be soft: a probability for each class.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Iterator, Mapping, Sequence

from ipu_train.errors import counted, listed
from ipu_train.heads import discriminant
from ipu_train.heads.base import CrossValidation
from ipu_train.heads.calibration import calibrate
from ipu_train.lazy import np, tf
from ipu_train.tasks import design_effects, estimates
from ipu_train.tasks.base import Metric, Score, Task
from ipu_train.tasks.estimates import Estimate, ratio
from ipu_train.tasks.evaluation import Evaluation, Mistakes, PerImage
from ipu_train.tasks.reading.classes import ClassReader
from ipu_train.tasks.settings import LossSettings

# The AUC needs a number for every image and class.
_MOST_CLASSES_FOR_AUC = 200
_MOST_STRATA_NAMED = 5
_MOST_CLASSES_NAMED = 10
# A label is suspect if another class is this many times as likely. Less is mostly noise.
_SUSPECT_ODDS = 10


@dataclass(frozen=True)
class SingleLabel(Task):
    """Predicts the likeliest class, or a `positive` one wherever it reaches its threshold."""

    positive: tuple[int, ...] = ()
    thresholds: tuple[float, ...] = ()

    name = "single-label"
    noun = "class"
    plural = "classes"
    label_title = "one class an image"
    cells_title = "classes"
    reader = ClassReader()
    answer_activation = "softmax"
    label_input = "radio"
    metrics: ClassVar[Mapping[str, Metric]] = {
        "accuracy": Metric("accuracy"),
        "tta_accuracy": Metric("accuracy with test-time augmentation"),
        "balanced_accuracy": Metric("balanced accuracy"),
        "auc": Metric("AUC", is_share=False, decimals=3),
        "calibration_error": Metric("calibration error", is_share=False, decimals=3),
        "loss": Metric("validation loss", is_share=False, decimals=3),
        "confidence": Metric("confidence"),
        "precision": Metric("precision"),
        "recall": Metric("recall"),
        "f1": Metric("F1"),
    }
    main_metric = merit_metric = "accuracy"
    headline_metrics = ("accuracy", "tta_accuracy", "balanced_accuracy")
    per_class_metrics = ("precision", "recall", "f1")
    training_metric_names = ("accuracy", "confidence")
    baseline_title = "always naming the largest class"
    takes_log_probabilities = True
    has_class_targets = True

    @property
    def is_implied(self) -> bool:
        return not self.positive

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def name_strata(self, strata: Sequence[int], classes: Sequence[str]) -> str:
        names = listed([classes[x] for x in strata], _MOST_STRATA_NAMED)
        return f"the class {names}" if len(strata) == 1 else f"each of the classes {names}"

    def describe(self, target: np.ndarray, classes: Sequence[str]) -> str:
        return classes[int(target)]

    def losses(
        self,
        encoded: tf.Tensor,
        logits: tf.Tensor,
        settings: LossSettings,
        class_sizes: Sequence[int] = (),
    ) -> tf.Tensor:
        classes = logits.shape[-1]
        smoothing = settings.label_smoothing
        if _are_soft(encoded):
            soft = tf.cast(encoded, tf.float32)
        else:
            soft = tf.one_hot(_labels(encoded), classes)
        # Each class's size over the mean size. An empty class counts as one image.
        sizes = np.maximum(class_sizes, 1, dtype=np.float32)
        sizes /= sizes.mean() if len(sizes) else 1
        spread: float | np.ndarray = smoothing / classes
        adjusted = logits
        if settings.class_balance == "logits":
            adjusted = logits + np.log(sizes)
            # Spread evenly, it would teach a class that is rarer than `spread` to win everywhere.
            spread = spread * sizes
        losses = tf.nn.softmax_cross_entropy_with_logits(soft * (1 - smoothing) + spread, adjusted)
        if settings.class_balance == "weights":
            losses *= tf.reduce_sum(soft / sizes, -1)
        if settings.confidence_penalty:
            losses += settings.confidence_penalty * _confidence(logits)
        return losses

    def training_metrics(self, encoded: tf.Tensor, logits: tf.Tensor) -> list[tf.Tensor]:
        is_right = tf.equal(tf.argmax(logits, -1, tf.int32), _labels(encoded))
        return [tf.cast(is_right, tf.float32), _confidence(logits)]

    def guessing_loss(self, outputs: int) -> float:
        return math.log(outputs)

    def cross_validate_head(
        self,
        features: np.ndarray,
        widths: Sequence[int],
        targets: np.ndarray,
        folds: np.ndarray,
        outputs: int,
        is_balanced: bool,
    ) -> CrossValidation:
        return discriminant.cross_validate(features, widths, targets, folds, outputs, is_balanced)

    def score(self, logits: np.ndarray, targets: np.ndarray, is_balanced: bool) -> Score:
        """Scores logits after temperature scaling, whose factor goes into the head's weights."""
        weights = discriminant.class_weights(targets, is_balanced)
        (factor,), loss = calibrate(logits[None], targets, weights)
        return Score(float(np.average(logits.argmax(1) == targets, weights=weights)), loss, factor)

    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> Mistakes:
        probabilities = softmax(logits).max(axis=1)
        every = Mistakes(np.arange(len(targets)), targets, logits.argmax(axis=1), probabilities)
        ordered = every.take(np.argsort(-probabilities, kind="stable"))
        leads = logits.max(axis=1) - logits[np.arange(len(targets)), targets]
        return ordered.take(leads[ordered.images] >= math.log(_SUSPECT_ODDS))

    def result_rows(
        self, logits: np.ndarray, targets: np.ndarray, tta_logits: np.ndarray
    ) -> np.ndarray:
        """Keeps a few numbers, since all logits of many images and classes would fill memory."""
        probabilities = softmax(logits)
        images = np.arange(len(targets))
        predicted = logits.argmax(axis=1)
        loss = -np.log(np.maximum(probabilities[images, targets], 1e-300))
        return np.c_[
            targets,
            predicted,
            _ranks(logits, targets),
            _ranks(tta_logits, targets),
            np.nan_to_num(probabilities[images, predicted]),
            np.where(np.isfinite(probabilities).all(axis=1), loss, np.nan),
            _log_odds(logits),
        ]

    def evaluation(self, rows: np.ndarray, has_tta: bool = False) -> SingleLabelEvaluation:
        labels, predicted, rank, tta_rank = rows.T[:4].astype(int)
        return SingleLabelEvaluation(
            task=self,
            labels=labels,
            predicted=predicted,
            rank=rank,
            tta_rank=tta_rank if has_tta else None,
            confidence=rows[:, 4],
            loss=rows[:, 5],
            log_odds=rows.T[6:],
        )

    def logged(self, tracked: Mapping[str, Any]) -> str:
        """Formats the scores. Graphcore's tools find the accuracy by a label that only it has."""
        line = self.metrics["accuracy"].logged(tracked["accuracy"])
        if abs(tracked.get("balanced_accuracy", tracked["accuracy"]) - tracked["accuracy"]) > 0.01:
            line += f" (balanced {100 * tracked['balanced_accuracy']:.2f} %)"
        if "tta_accuracy" in tracked:
            line += f", with TTA {100 * tracked['tta_accuracy']:.2f} %"
        return line

    def merit_of_answers(self, answers: np.ndarray, targets: np.ndarray) -> float:
        return float(np.mean(answers.argmax(axis=1) == targets))

    def main_score(self, results: PerImage) -> float:
        return float(np.mean(results.predicted == results.targets))

    def aligned(self, results: PerImage, classes: Sequence[str], shared: Sequence[str]) -> PerImage:
        """Gives each class by its name, since an image may be of one that the other run lacks."""
        names = np.array(classes)
        targets = names[results.targets]
        predicted = names[results.predicted]
        return PerImage(targets, predicted, results.probabilities, results.log_odds[:, :0])

    def relabelled(self, results: PerImage, targets: np.ndarray, shared: Sequence[str]) -> PerImage:
        """Takes a renamed or merged class for the one that most of its images now have."""
        predicted = results.predicted.astype(object)
        for gone in set(results.targets.tolist()).difference(shared):
            names, counts = np.unique(targets[results.targets == gone], return_counts=True)
            predicted[results.predicted == gone] = names[counts.argmax()]
        return results._replace(targets=targets, predicted=predicted.astype(str))

    def has_output(self, targets: np.ndarray, output: int) -> np.ndarray:
        return targets == output

    def answers(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits)

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(answers, 1e-45))

    def predicted(self, answers: np.ndarray) -> np.ndarray:
        return self._preferences(answers).argmax(axis=-1)

    def doubts(self, answers: np.ndarray) -> np.ndarray:
        return 1 - answers.max(axis=1)

    def evidence_weights(self, logits: np.ndarray) -> np.ndarray:
        """Sets the named class against the others, each by how likely it is among them."""
        is_named = np.arange(logits.shape[1]) == self.predicted(softmax(logits))[:, None]
        return is_named - np.nan_to_num(softmax(np.where(is_named, -np.inf, logits)))

    def with_threshold(self, output: int, threshold: float, outputs: int) -> SingleLabel:
        return SingleLabel((output,), (threshold,))

    def csv_rows(
        self, answers: np.ndarray, classes: Sequence[str], top_k: int
    ) -> Iterator[Sequence[str | float]]:
        for label in np.argsort(-self._preferences(answers), kind="stable")[:top_k]:
            yield classes[label], answers[label]

    def shift(self, before: np.ndarray, after: np.ndarray) -> float:
        return float(np.abs(before - after).sum(axis=1).mean() / 2)

    def _preferences(self, answers: np.ndarray) -> np.ndarray:
        """Gives numbers in whose order the classes are named."""
        preferences = answers.copy()
        for output, threshold in zip(self.positive, self.thresholds):
            preferences[..., output] = np.where(answers[..., output] >= threshold, 2, -1)
        return preferences


@dataclass
class SingleLabelEvaluation(Evaluation):
    """Scores classes, from arrays with an entry for each image.

    `rank` is the true class's place among the logits, from 0, or the last if they are not finite.
    `tta_rank` is that with test-time augmentation. `log_odds` has a row for each class, unless
    they are many.
    """

    task: SingleLabel
    labels: np.ndarray
    predicted: np.ndarray
    rank: np.ndarray
    tta_rank: np.ndarray | None
    confidence: np.ndarray
    loss: np.ndarray
    log_odds: np.ndarray

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.rank == 0))

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        examples, _, right = self._counts()
        return float(np.mean(right[examples > 0] / examples[examples > 0]))

    def merit(self, is_balanced: bool = False) -> float:
        return self.balanced_accuracy if is_balanced else self.accuracy

    def tracked(self) -> dict[str, float | None]:
        scores: dict[str, float | None] = {"accuracy": self.accuracy}
        if self.tta_rank is not None:
            scores["tta_accuracy"] = float(np.mean(self.tta_rank == 0))
        return {**scores, "balanced_accuracy": self.balanced_accuracy}

    def estimates(self) -> dict[str, Estimate]:
        groups = self.groups
        is_right = self.rank == 0
        found = {"accuracy": estimates.share_of(is_right, groups)}
        if self.tta_rank is not None:
            found["tta_accuracy"] = estimates.share_of(self.tta_rank == 0, groups)
        gap_effect = design_effects.of_share(self.confidence - is_right, groups)
        return {
            **found,
            "balanced_accuracy": self._balanced_estimate(),
            "top5_accuracy": estimates.share_of((self.rank < 5) & ~np.isnan(self.loss), groups),
            "auc": estimates.auc(None if self.not_finite else self.log_odds, self.labels, groups),
            "calibration_error": estimates.calibration_error(self.confidence, is_right, gap_effect),
            "loss": estimates.UNKNOWN if self.not_finite else estimates.mean(self.loss, groups),
        }

    def baseline(self) -> float:
        return float(np.bincount(self.labels).max() / len(self.labels))

    def beats_baseline(self) -> bool:
        interval = estimates.share_of(self.rank == 0, self.groups).interval
        return interval is not None and interval[0] > self.baseline()

    def per_class(self, classes: Sequence[str]) -> dict[str, dict[str, float | None]]:
        """Gives each class's scores. `accuracy` is the recall, and a share of no images is None."""
        counts = (x.tolist() for x in self._counts(len(classes)))
        return {
            name: {
                "examples": examples,
                "accuracy": ratio(right, examples),
                "precision": ratio(right, predicted),
                "recall": ratio(right, examples),
                "f1": ratio(2 * right, examples + predicted),
            }
            for name, examples, predicted, right in zip(classes, *counts)
        }

    def per_image(self) -> PerImage:
        return PerImage(self.labels, self.predicted, self.confidence, self.log_odds.T)

    def mistakes(self) -> Mistakes:
        wrong = np.flatnonzero(self.rank > 0)
        order = wrong[np.argsort(-self.loss[wrong], kind="stable")]
        return Mistakes(order, self.labels[order], self.predicted[order], self.confidence[order])

    def warnings(self, classes: Sequence[str]) -> list[str]:
        examples, predicted, _ = self._counts(len(classes))
        names = [classes[x] for x in np.flatnonzero((examples > 0) & (predicted == 0)).tolist()]
        if not names:
            return []
        return [
            f"{counted(len(names), 'class is', 'classes are')} never predicted, despite having "
            f"scored images: {listed(names, _MOST_CLASSES_NAMED)}. More images or longer "
            "training may help, and so may class-balance if it is off."
        ]

    def confusions(self) -> tuple[np.ndarray, np.ndarray]:
        return self.labels, self.predicted

    def _balanced_estimate(self) -> Estimate:
        examples, _, right = self._counts()
        recalls = right[examples > 0] / examples[examples > 0]
        # One effect serves all classes, since a group may have images of several.
        effect = design_effects.of_share(self.rank == 0, self.groups, 1 / examples[self.labels])
        return estimates.mean_share(recalls.tolist(), examples[examples > 0].tolist(), effect)

    def _counts(self, num_classes: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each class: its images, those taken for it, and those rightly taken for it."""
        length = max(num_classes, int(self.labels.max()) + 1)
        groups = self.labels, self.predicted, self.labels[self.rank == 0]
        examples, predicted, right = (np.bincount(x, minlength=length) for x in groups)
        return examples, predicted, right


def softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        exponentials = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def _confidence(logits: tf.Tensor) -> tf.Tensor:
    from ipu_train.optimizers import penalties  # It loads TensorFlow.

    return penalties.confidence(tf.nn.softmax(logits))


def _are_soft(targets: tf.Tensor) -> bool:
    # Keras hands labels over as a column.
    return targets.shape.rank == 2 and targets.shape[1] > 1


def _labels(targets: tf.Tensor) -> tf.Tensor:
    if _are_soft(targets):
        return tf.argmax(targets, -1, tf.int32)
    return tf.cast(tf.reshape(targets, [-1]), tf.int32)


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """Gives each class's log odds against the rest, since probabilities may all round to 1."""
    if logits.shape[1] > _MOST_CLASSES_FOR_AUC:
        return logits[:, :0]
    own = np.maximum(softmax(logits), 1e-300)
    # Subtracting from 1 would lose what is left beside a class that is all but certain.
    small = np.where(own > 0.6, 0, own).sum(axis=1, keepdims=True)
    return np.log(own) - np.log(np.where(own > 0.6, small, 1 - own))


def _ranks(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    own = logits[np.arange(len(labels)), labels][:, None]
    # Of equal logits, the first wins, as in argmax.
    ahead = (logits > own) | ((logits == own) & (np.arange(logits.shape[1]) < labels[:, None]))
    return np.where(np.isfinite(logits.max(axis=1)), ahead.sum(axis=1), logits.shape[1] - 1)
