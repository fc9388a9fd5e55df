"""What a task is: everything that depends on the kind of answer that a model gives.

*Targets* are the labels as the data holds them, with an entry or a row for each image. *Logits*
are a network's raw outputs, one for each name in `classes`, also where those name tags or columns
of numbers. *Answers* are what the user gets: probabilities, or values.
"""

from __future__ import annotations

import abc
import math
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Iterator, Mapping, NamedTuple, Sequence

from ipu_train.heads.base import CrossValidation
from ipu_train.lazy import np, tf
from ipu_train.tasks.evaluation import Evaluation, Mistakes, PerImage
from ipu_train.tasks.reading.base import TargetReader
from ipu_train.tasks.settings import LossSettings

if TYPE_CHECKING:
    from ipu_train.model.spec import Tensor

#: The name by which a saved model's `Task.final_layers` are found, to be taken off again.
FIRST_FINAL_LAYER = "fitted_scaling"

# At the same merit, a loss has to be below this share of another to count as better.
_CLEARLY_LOWER = 0.9
_LEAST_PROBABILITY = 1e-30


class Metric(NamedTuple):
    """How to show a score: its name within a sentence, and whether it is a share."""

    title: str
    is_share: bool = True
    decimals: int | None = None

    @property
    def heading(self) -> str:
        return self.title[0].upper() + self.title[1:]

    def format(self, value: float | None) -> str:
        if value is None:
            return "none"
        if self.is_share:
            return f"{value:.2%}"
        if self.decimals is not None:
            return f"{value:,.{self.decimals}f}"
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"

    def logged(self, value: float | None) -> str:
        """Formats it for the log, where Graphcore's tools expect a space before the unit."""
        return f"{self.title}: {self.format(value).replace('%', ' %')}"


class Score(NamedTuple):
    """A model's merit and loss on some images, after its logits are multiplied by `factor`."""

    merit: float
    loss: float
    factor: float = 1.0

    def beats(self, other: Score) -> bool:
        """Whether this has more merit at a lower loss, or as much at a clearly lower one."""
        if math.isclose(self.merit, other.merit):
            return self.loss < _CLEARLY_LOWER * other.loss
        return self.merit > other.merit and self.loss < other.loss


@dataclass(frozen=True)
class Task(abc.ABC):
    """A kind of answer, with the numbers that it has been fitted to.

    Its fields are tuples with an entry for each output. `for_targets` sets those that training
    needs, and `calibrated` those that belong to one set of weights.
    """

    #: Its value of the option `task`.
    name: ClassVar[str]
    #: What one of the `classes` is, and several.
    noun: ClassVar[str]
    plural: ClassVar[str]
    #: What an image's label is, as in "--task NAME for ...", and what a table's cells hold.
    label_title: ClassVar[str]
    cells_title: ClassVar[str]
    #: How a table's cells become its targets.
    reader: ClassVar[TargetReader]
    #: The name of an export's output.
    answer_name: ClassVar[str] = "probabilities"
    #: The one of `keras.activations` that makes answers of what `final_layers` give.
    answer_activation: ClassVar[str]
    #: The type of HTML input with which a person gives a label.
    label_input: ClassVar[str]
    #: The columns that `predict` prints after the path.
    csv_columns: ClassVar[Sequence[str]] = ("label", "probability")
    #: How to show each of its scores, by key.
    metrics: ClassVar[Mapping[str, Metric]]
    #: The key of its main score, and those of the scores that are shown beside it, main one first.
    main_metric: ClassVar[str]
    headline_metrics: ClassVar[Sequence[str]]
    #: Whether a higher main score is a better one.
    more_is_better: ClassVar[bool] = True
    #: The key of the score that `Evaluation.merit` is.
    merit_metric: ClassVar[str]
    #: The keys of the columns in the report's table of outputs.
    per_class_metrics: ClassVar[Sequence[str]]
    #: The keys of what `training_metrics` gives. The log shows the first.
    training_metric_names: ClassVar[Sequence[str]]
    #: The best constant answer, as the subject of a sentence.
    baseline_title: ClassVar[str]
    #: The options that have no meaning for it.
    unused_options: ClassVar[Sequence[str]] = ()
    #: The fields that `calibrated` sets. If there are any, a run keeps images aside for them.
    calibration_fields: ClassVar[Sequence[str]] = ()
    #: What follows if they are not set, as a clause.
    without_calibration: ClassVar[str] = ""
    #: Whether logarithms of probabilities serve as its logits.
    takes_log_probabilities: ClassVar[bool] = False
    #: Whether a target is the index of one class, as in the published data sets.
    has_class_targets: ClassVar[bool] = False

    def to_mapping(self) -> dict[str, Any]:
        return {"name": self.name, **{key: list(x) for key, x in asdict(self).items() if x}}

    @property
    def is_implied(self) -> bool:
        """Whether stored files leave it out, since it is the task of those that name none."""
        return False

    @property
    def lacks_calibration(self) -> bool:
        return not all(getattr(self, name) for name in self.calibration_fields)

    def uncalibrated(self) -> Task:
        return replace(self, **dict.fromkeys(self.calibration_fields, ()))

    def unscored(self) -> dict[str, object]:
        """The summary's entries in place of `Evaluation.scores`, if no image was scored."""
        return {f"validation_{self.main_metric}": None, "validation_examples": 0}

    # Targets

    @abc.abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A whole number from 0 for each image. A split gives each number its share of images."""

    def name_strata(self, strata: Sequence[int], classes: Sequence[str]) -> str:
        """Names strata after the words "training images of"."""
        return "some rare targets"

    def for_targets(self, targets: np.ndarray) -> Task:
        """The task as a new run trains it on these targets."""
        return self

    def in_units(self, units: Sequence[str], classes: Sequence[str]) -> Task:
        """Notes the units that `TargetReader.units` found. Refuses others than those it has."""
        return self

    @abc.abstractmethod
    def describe(self, target: np.ndarray, classes: Sequence[str]) -> str:
        """One image's target, as text."""

    # Training. All of this but `encoded` runs on the device.

    def encoded(self, targets: tf.Tensor) -> tf.Tensor:
        """Turns targets into what `losses` and `training_metrics` take. It must fit float16."""
        return targets

    @abc.abstractmethod
    def losses(
        self,
        encoded: tf.Tensor,
        logits: tf.Tensor,
        settings: LossSettings,
        class_sizes: Sequence[int] = (),
    ) -> tf.Tensor:
        """Each image's loss, from float32 logits. `class_sizes` are for `class-balance`."""

    @abc.abstractmethod
    def training_metrics(self, encoded: tf.Tensor, logits: tf.Tensor) -> list[tf.Tensor]:
        """Each image's value of each of `training_metric_names`, from float32 logits."""

    @abc.abstractmethod
    def guessing_loss(self, outputs: int) -> float:
        """About the loss of a model that knows nothing."""

    # Fitting to outputs on images that the weights have not seen

    @abc.abstractmethod
    def cross_validate_head(
        self,
        features: np.ndarray,
        widths: Sequence[int],
        targets: np.ndarray,
        folds: np.ndarray,
        outputs: int,
        is_balanced: bool,
    ) -> CrossValidation:
        """Chooses how to fit a linear head to frozen features, whose parts have these `widths`."""

    def calibrated(self, logits: np.ndarray, targets: np.ndarray) -> Task:
        """The task with the numbers that make these logits' answers trustworthy."""
        return self

    def score(self, logits: np.ndarray, targets: np.ndarray, is_balanced: bool) -> Score:
        """Scores finite logits at their best calibration, so that two models compare fairly."""
        evaluation = self.calibrated(logits, targets).evaluate(logits, targets)
        return Score(evaluation.merit(is_balanced), float(evaluation.loss.mean()))

    @abc.abstractmethod
    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> Mistakes:
        """The images whose labels these logits give reason to doubt."""

    # Scoring

    def result_rows(
        self, logits: np.ndarray, targets: np.ndarray, tta_logits: np.ndarray
    ) -> np.ndarray:
        """All that `evaluation` needs of a batch, as a row of numbers for each image."""
        return np.c_[logits, targets, tta_logits]

    @abc.abstractmethod
    def evaluation(self, rows: np.ndarray, has_tta: bool = False) -> Evaluation:
        """Reads the `result_rows` of all images."""

    def logged(self, tracked: Mapping[str, Any]) -> str:
        """What `Evaluation.tracked` gave, for a line of the log."""
        keys = [key for key in self.headline_metrics if key in tracked]
        return ", ".join(self.metrics[key].logged(tracked[key]) for key in keys)

    def evaluate(
        self, logits: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> Evaluation:
        evaluation = self.evaluation(self.result_rows(logits, targets, logits))
        evaluation.groups = groups
        return evaluation

    @abc.abstractmethod
    def merit_of_answers(self, answers: np.ndarray, targets: np.ndarray) -> float:
        """`Evaluation.merit`, for an export, which gives no logits."""

    @abc.abstractmethod
    def main_score(self, results: PerImage) -> float:
        """Computes the main score again, from what a run has stored."""

    def aligned(self, results: PerImage, classes: Sequence[str], shared: Sequence[str]) -> PerImage:
        """Puts results in the terms of the `shared` classes, so that two runs' can be compared."""
        columns = [classes.index(name) for name in shared]
        log_odds = results.log_odds[:, columns] if results.log_odds.size else results.log_odds
        targets, predicted = (x[:, columns] for x in (results.targets, results.predicted))
        return PerImage(targets, predicted, results.probabilities, log_odds)

    def relabelled(self, results: PerImage, targets: np.ndarray, shared: Sequence[str]) -> PerImage:
        """Gives `aligned` results with another run's targets for the same images."""
        return results._replace(targets=targets)

    def has_output(self, targets: np.ndarray, output: int) -> np.ndarray:
        """Tells for each image whether it is of this class, or has this tag."""
        return targets[:, output] > 0

    # Answers

    @abc.abstractmethod
    def answers(self, logits: np.ndarray) -> np.ndarray:
        """What `Run.predict` returns."""

    @abc.abstractmethod
    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        """Gives logits that have these `answers`."""

    def predicted(self, answers: np.ndarray) -> np.ndarray:
        """Gives the targets that the answers stand for."""
        return answers

    def doubts(self, answers: np.ndarray) -> np.ndarray:
        """Tells how unsure the model is of each image, as a chance of a mistake."""
        return np.zeros(len(answers))

    @abc.abstractmethod
    def evidence_weights(self, logits: np.ndarray) -> np.ndarray:
        """Gives the weights of a sum of the logits that grows as an answer gets more decided."""

    def with_threshold(self, output: int, threshold: float, outputs: int) -> Task:
        """Gives the task that names one of its `outputs` from this probability on."""
        return self

    def final_layers(self, logits: Tensor) -> Tensor:
        """Applies the fitted numbers in stock Keras layers, for the model that a run saves.

        The first layer, if there is any, must be named `FIRST_FINAL_LAYER`.
        """
        return logits

    def intervals(self, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The low and the high end of each answer's interval, if answers have one."""
        return None

    @abc.abstractmethod
    def csv_rows(
        self, answers: np.ndarray, classes: Sequence[str], top_k: int
    ) -> Iterator[Sequence[str | float]]:
        """The rows that `predict` prints for one image. Numbers are not yet text."""

    def csv_header(self, classes: Sequence[str]) -> Sequence[str]:
        return self.csv_columns

    def format_number(self, number: float) -> str:
        """A number of `csv_rows` as text. NaN stands for none."""
        return "" if math.isnan(number) else f"{number:.6f}"

    def export_metadata(self) -> dict[str, object]:
        """What the user of an export needs beside its answers."""
        return {}

    def gaps(self, found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
        """The largest difference of two models' answers on a scale of 0 to 1, and on a finer one.

        For probabilities, that is of their logarithms, which differ where both are all but certain.
        """
        logarithms = np.log(np.maximum([found, expected], _LEAST_PROBABILITY))
        return np.abs(found - expected).max(), np.abs(logarithms[0] - logarithms[1]).max()

    @abc.abstractmethod
    def shift(self, before: np.ndarray, after: np.ndarray) -> float:
        """How far answers have moved on average, as a share of what tells images apart."""
