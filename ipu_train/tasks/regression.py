"""One or more numbers for each image, each with a 90% interval.

Targets are float32 `[images, columns]`, in the table's units. The network learns them standardized,
and for a skewed column such as prices, it learns their logarithms.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Iterator, Mapping, Sequence, cast

from ipu_train.errors import UserError
from ipu_train.heads import ridge
from ipu_train.heads.base import CrossValidation
from ipu_train.lazy import keras, np, scipy, tf
from ipu_train.tasks import design_effects, estimates
from ipu_train.tasks.base import FIRST_FINAL_LAYER, Metric, Task
from ipu_train.tasks.estimates import Estimate
from ipu_train.tasks.evaluation import Evaluation, Mistakes, PerImage, Scatter
from ipu_train.tasks.reading.numbers import NumberReader
from ipu_train.tasks.reading.numerals import units_differ
from ipu_train.tasks.settings import LossSettings

if TYPE_CHECKING:
    from ipu_train.model.spec import Tensor

_COVERAGE = 0.9
_MOST_STRATA = 10
_FEWEST_PER_STRATUM = 20
# The usual bound for calling a distribution highly skewed.
_SKEWED = 1.0
# A label is suspect if it is this many margins from the answer. For normal errors, 1 in 1,000 is.
_SUSPECT = 2.0


@dataclass(frozen=True)
class Regression(Task):
    """Predicts a value and an interval for each column.

    A column's logit is `(warped - centre) / spread`, where `warped` is the value itself, or
    `log(value + shift)` where `is_logarithmic` is set.

    Answers and their intervals stay between the `lowest` and the `highest` training value. An
    interval reaches a `margin` to each side of the logit, and there are none until the task is
    calibrated. `units` are the currencies or units that the training table states, if any.
    """

    is_logarithmic: tuple[bool, ...] = ()
    shifts: tuple[float, ...] = ()
    centres: tuple[float, ...] = ()
    spreads: tuple[float, ...] = ()
    lowest: tuple[float, ...] = ()
    highest: tuple[float, ...] = ()
    margins: tuple[float, ...] = ()
    units: tuple[str, ...] = ()

    name = "regression"
    noun = "column"
    plural = "columns"
    label_title = "numbers"
    cells_title = "numbers"
    reader = NumberReader()
    answer_name = "values"
    answer_activation = "linear"
    label_input = "number"
    more_is_better = False
    csv_columns = ("value", "low", "high")
    metrics: ClassVar[Mapping[str, Metric]] = {
        "mae": Metric("mean absolute error", is_share=False),
        "tta_mae": Metric("mean absolute error with test-time augmentation", is_share=False),
        "rmse": Metric("root mean squared error", is_share=False),
        "r2": Metric("R²", is_share=False, decimals=3),
        "coverage": Metric("coverage of the 90% intervals"),
        "loss": Metric("validation loss", is_share=False, decimals=3),
        "d2": Metric("gain over the baseline"),
        "baseline": Metric("baseline", is_share=False),
    }
    main_metric = "mae"
    merit_metric = "d2"
    headline_metrics = ("mae", "tta_mae", "r2", "coverage")
    per_class_metrics = ("mae", "baseline", "rmse", "r2", "coverage")
    training_metric_names = ("mae",)
    baseline_title = "always answering the median"
    unused_options = (
        "class-balance",
        "confidence-penalty",
        "label-smoothing",
        "mlperf-logging",
        "sweep",
        "target-accuracy",
        "top-k",
    )
    calibration_fields = ("margins",)
    without_calibration = "the values have no intervals"

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Quantile bins of the first column. Equal values share a bin."""
        values = targets[:, 0]
        count = np.clip(len(values) // _FEWEST_PER_STRATUM, 1, _MOST_STRATA)
        ranks = np.searchsorted(np.sort(values), values)
        return np.unique(ranks * count // max(len(values), 1), return_inverse=True)[1]

    def for_targets(self, targets: np.ndarray) -> Regression:
        # Without training images, the weights that are scored bring their own scaling.
        values = targets.astype(np.float64) if len(targets) else np.zeros((1, targets.shape[1]))
        shifts = [_logarithm_shift(column) for column in values.T]
        ranged = Regression(
            is_logarithmic=tuple(shift is not None for shift in shifts),
            shifts=tuple(shift or 0.0 for shift in shifts),
            lowest=tuple(values.min(axis=0).tolist()),
            highest=tuple(values.max(axis=0).tolist()),
        )
        warped = ranged._warped(values)
        spreads = np.where(np.ptp(warped, axis=0) > 0, warped.std(axis=0), 1)
        centres = warped.mean(axis=0)
        return replace(ranged, centres=tuple(centres.tolist()), spreads=tuple(spreads.tolist()))

    def in_units(self, units: Sequence[str], classes: Sequence[str]) -> Regression:
        for name, own, other in zip(classes, self.units, units):
            if units_differ(own, other):
                raise UserError(
                    f"The table gives {name} in {other}, but the model was trained on values in "
                    f"{own}. Convert them to {own}."
                )
        return replace(self, units=self.units or tuple(units))

    def describe(self, target: np.ndarray, classes: Sequence[str]) -> str:
        return "|".join(map(self.format_number, target))

    def standardized(self, values: np.ndarray) -> np.ndarray:
        """The logits that stand for these values."""
        return (self._warped(values.astype(np.float64)) - self.centres) / self.spreads

    def encoded(self, targets: tf.Tensor) -> tf.Tensor:
        floored = tf.maximum(targets + self.shifts, self._least_arguments().astype(np.float32))
        warped = tf.where(self.is_logarithmic, tf.math.log(floored), targets)
        return (warped - self.centres) / self.spreads

    def losses(
        self,
        encoded: tf.Tensor,
        logits: tf.Tensor,
        settings: LossSettings,
        class_sizes: Sequence[int] = (),
    ) -> tf.Tensor:
        """Huber's loss, under which a wrong label far from the rest cannot take over a batch."""
        errors = tf.abs(logits - tf.cast(encoded, tf.float32))
        near = tf.minimum(errors, 1.0)
        return tf.reduce_mean(near * (errors - near / 2), -1)

    def training_metrics(self, encoded: tf.Tensor, logits: tf.Tensor) -> list[tf.Tensor]:
        errors = self.final_layers(logits) - self.final_layers(tf.cast(encoded, tf.float32))
        return [tf.reduce_mean(tf.abs(errors), -1)]

    def guessing_loss(self, outputs: int) -> float:
        return 0.4

    def cross_validate_head(
        self,
        features: np.ndarray,
        widths: Sequence[int],
        targets: np.ndarray,
        folds: np.ndarray,
        outputs: int,
        is_balanced: bool,
    ) -> CrossValidation:
        """Fits a ridge regression, and stretches it by the loss of its held-out answers.

        Least squares seldom reaches the ends of the range, where values such as grades pile up.
        """
        solver, logits, is_scored = ridge.cross_validate(
            features, widths, targets, folds, self.standardized
        )
        if not is_scored.any():
            return CrossValidation(solver, logits, is_scored)
        ends = self.standardized(np.array([self.lowest, self.highest]))
        columns = zip(logits.T, self.standardized(targets).T, ends.T)
        scales, offsets = np.transpose([_stretch(*column) for column in columns])
        # Ridge regression is linear in its targets, so stretching those stretches the head.
        stretched = replace(
            cast(ridge.RidgeSolver, solver),
            encode=lambda x: self.standardized(x) * scales + offsets,
        )
        return CrossValidation(stretched, logits * scales + offsets, is_scored)

    def calibrated(self, logits: np.ndarray, targets: np.ndarray) -> Regression:
        """Takes the margins of split conformal prediction (Lei et al., 2018), given 9 images."""
        rank = math.ceil(_COVERAGE * (len(targets) + 1))
        if rank > len(targets):
            return self
        margins = np.sort(self.residuals(logits, targets), axis=0)[rank - 1]
        return replace(self, margins=tuple(margins.tolist()))

    def residuals(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The size of each answer's error, on the scale of the logits."""
        return np.abs(self.standardized(self.answers(logits)) - self.standardized(targets))

    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> Mistakes:
        limits = _SUSPECT * np.array(self.margins or math.inf)
        return _mistakes(targets, self.answers(logits), self.residuals(logits, targets), limits)

    def evaluation(self, rows: np.ndarray, has_tta: bool = False) -> RegressionEvaluation:
        logits, targets, tta_logits = np.hsplit(rows, 3)
        return RegressionEvaluation(self, logits, targets, tta_logits if has_tta else None)

    def merit_of_answers(self, answers: np.ndarray, targets: np.ndarray) -> float:
        """D²: the share of the baseline's absolute error that the answers avoid."""
        errors = np.abs(answers - targets).sum(axis=0)
        return _mean_gain(errors, _baseline_errors(targets).sum(axis=0))

    def main_score(self, results: PerImage) -> float:
        return float(np.abs(results.predicted - results.targets).mean())

    def answers(self, logits: np.ndarray) -> np.ndarray:
        low, high = self._warped(np.array([self.lowest, self.highest]))
        warped = np.clip(logits.astype(np.float64) * self.spreads + self.centres, low, high)
        exponentials = np.exp(warped * self.is_logarithmic) - self.shifts
        values = np.where(self.is_logarithmic, exponentials, warped)
        # Rounding must not put an end of the range, which may be a common value, outside it.
        return np.select([warped == low, warped == high], [self.lowest, self.highest], values)

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        return self.standardized(answers)

    def evidence_weights(self, logits: np.ndarray) -> np.ndarray:
        """Takes what raises a value that is above the usual one, and lowers one that is below."""
        return np.sign(logits)

    def final_layers(self, logits: Tensor) -> Tensor:
        def affine(name: str, scale: np.ndarray, offset: np.ndarray) -> keras.layers.Layer:
            scale, offset = np.broadcast_arrays(scale, offset)
            return keras.layers.Rescaling(scale.tolist(), offset.tolist(), name=name)

        low, high = self._warped(np.array([self.lowest, self.highest]))
        width = np.where(high > low, high - low, 1)
        shares = affine(FIRST_FINAL_LAYER, self.spreads / width, (self.centres - low) / width)
        within = keras.layers.ReLU(max_value=1.0, name="within_range")(shares(logits))
        is_log = np.array(self.is_logarithmic)
        values = affine("plain_values", (high - low) * ~is_log, low * ~is_log)(within)
        if not is_log.any():
            return values
        logarithms = affine("logarithms", (high - low) * is_log, low * is_log)(within)
        exponentials = keras.layers.Activation("exponential", name="exponentials")(logarithms)
        unshifted = affine("unshifted", 1.0 * is_log, -np.array(self.shifts))(exponentials)
        return keras.layers.Add(name="values")([values, unshifted])

    def intervals(self, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives each answer's interval, whose ends are NaN until the task is calibrated."""
        logits = self.standardized(answers)
        margins = self.margins or math.nan
        return self.answers(logits - margins), self.answers(logits + margins)

    def csv_header(self, classes: Sequence[str]) -> Sequence[str]:
        return self.csv_columns if len(classes) == 1 else ("column", *self.csv_columns)

    def csv_rows(
        self, answers: np.ndarray, classes: Sequence[str], top_k: int
    ) -> Iterator[Sequence[str | float]]:
        for name, *numbers in zip(classes, answers, *self.intervals(answers)):
            yield numbers if len(classes) == 1 else [name, *numbers]

    def format_number(self, number: float) -> str:
        if math.isnan(number):
            return ""
        return np.format_float_positional(np.float32(number), trim="-")

    def export_metadata(self) -> dict[str, object]:
        """Describes the intervals: each end is `scale * value + offset`, kept within `range`."""
        if not self.margins:
            return {}
        interval: dict[str, object] = {"range": [self.lowest, self.highest]}
        for end, sign in (("low", -1), ("high", 1)):
            steps = sign * np.multiply(self.margins, self.spreads)
            scales = np.exp(steps * self.is_logarithmic)
            offsets = np.where(self.is_logarithmic, (scales - 1) * self.shifts, steps)
            interval[end] = {"scale": scales.tolist(), "offset": offsets.tolist()}
        return {"interval": interval}

    def gaps(self, found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
        # Values that are large beside their range, such as latitudes, have few digits to spare.
        extents = np.subtract(self.highest, self.lowest) + np.abs(self.highest) / 100 + 1e-30
        gap = np.max(np.abs(found - expected) / extents)
        return gap, gap

    def shift(self, before: np.ndarray, after: np.ndarray) -> float:
        return float(np.abs(self.standardized(before) - self.standardized(after)).mean())

    def _warped(self, values: np.ndarray) -> np.ndarray:
        floored = np.maximum(values + self.shifts, self._least_arguments())
        return np.where(self.is_logarithmic, np.log(floored), values)

    def _least_arguments(self) -> np.ndarray:
        """What keeps the logarithm finite, for a held-out value far below the training values."""
        return np.where(self.is_logarithmic, np.add(self.lowest, self.shifts) / 10, 1)


class RegressionEvaluation(Evaluation):
    """Scores values. Each score is the mean of the columns' own, as in scikit-learn."""

    task: Regression

    def __init__(
        self,
        task: Regression,
        logits: np.ndarray,
        targets: np.ndarray,
        tta_logits: np.ndarray | None,
    ) -> None:
        self.task = task
        self._targets = targets.astype(np.float64)
        self._logits = np.nan_to_num(logits)
        self._answers = task.answers(self._logits)
        self._errors = {"mae": np.abs(self._answers - self._targets)}
        if tta_logits is not None:
            self._errors["tta_mae"] = np.abs(task.answers(np.nan_to_num(tta_logits)) - targets)
        low, high = task.intervals(self._answers)
        self._is_covered = (low <= self._targets) & (self._targets <= high)
        losses = _huber(task.residuals(self._logits, targets)).mean(axis=1)
        self.loss = np.where(np.isfinite(logits).all(axis=1), losses, np.nan)

    def merit(self, is_balanced: bool = False) -> float:
        return self.task.merit_of_answers(self._answers, self._targets)

    def tracked(self) -> dict[str, float | None]:
        return {name: float(errors.mean()) for name, errors in self._errors.items()}

    def estimates(self) -> dict[str, Estimate]:
        count = len(self.loss)
        groups = self.groups
        covered = self._is_covered.mean(axis=1)
        coverage_effect = design_effects.of_share(covered, groups)
        coverage = estimates.share(float(self._is_covered.mean()), count, coverage_effect)
        error_effect, target_effect = (
            max(design_effects.of_mean(column**2, groups) for column in deviations.T)
            for deviations in (self._errors["mae"], self._targets - self._targets.mean(axis=0))
        )
        return {
            **{name: estimates.mean(x.mean(axis=1), groups) for name, x in self._errors.items()},
            "rmse": estimates.bootstrap(self._rmse, count, error_effect),
            "r2": estimates.bootstrap(self._r2, count, max(error_effect, target_effect)),
            "coverage": coverage if self.task.margins else estimates.UNKNOWN,
            "loss": estimates.UNKNOWN if self.not_finite else estimates.mean(self.loss, groups),
        }

    def baseline(self) -> float:
        return float(_baseline_errors(self._targets).mean())

    def beats_baseline(self) -> bool:
        """Compares image by image, since a few extreme values widen both scores' intervals."""
        baseline = _baseline_errors(self._targets)
        scales = np.where(baseline.any(axis=0), baseline.mean(axis=0), np.inf)
        gains = (baseline - self._errors["mae"]) / scales
        return estimates.is_clearly_positive(gains.mean(axis=1), self.groups)

    def per_class(self, classes: Sequence[str]) -> dict[str, dict[str, float | None]]:
        baselines = _baseline_errors(self._targets).mean(axis=0)
        coverages = self._is_covered.mean(axis=0)
        return {
            name: {
                "examples": len(self.loss),
                "mae": float(self._errors["mae"][:, column].mean()),
                "baseline": float(baselines[column]),
                "rmse": self._rmse(np.s_[:, [column]]),
                "r2": self._r2(np.s_[:, [column]]),
                "coverage": float(coverages[column]) if self.task.margins else None,
            }
            for column, name in enumerate(classes)
        }

    def per_image(self) -> PerImage:
        count = len(self._targets)
        return PerImage(self._targets, self._answers, np.full(count, np.nan), np.zeros((count, 0)))

    def mistakes(self) -> Mistakes:
        """The images with a value outside its interval."""
        residuals = self.task.residuals(self._logits, self._targets)
        return _mistakes(self._targets, self._answers, residuals, np.array(self.task.margins or 0))

    def scatters(self) -> list[Scatter]:
        is_covered = self._is_covered | (not self.task.margins)
        has_log_axes = np.logical_and(self.task.is_logarithmic, np.equal(self.task.shifts, 0))
        has_log_axes &= (self._targets > 0).all(axis=0)
        columns = zip(self._targets.T, self._answers.T, is_covered.T, has_log_axes.tolist())
        return [Scatter(*column) for column in columns]

    def _rmse(self, chosen: np.ndarray | tuple[slice, list[int]]) -> float:
        return float(np.sqrt(np.mean(self._errors["mae"][chosen] ** 2, axis=0)).mean())

    def _r2(self, chosen: np.ndarray | tuple[slice, list[int]]) -> float:
        squares = np.mean(self._errors["mae"][chosen] ** 2, axis=0)
        return _mean_gain(squares, self._targets[chosen].var(axis=0))


def _huber(errors: np.ndarray) -> np.ndarray:
    return scipy.special.huber(1, errors)


def _stretch(logits: np.ndarray, wanted: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The scale and offset that give one column's logits, kept within `ends`, the least loss."""
    unchanged = np.array([1.0, 0.0])

    def loss(line: np.ndarray) -> float:
        errors = np.clip(logits * line[0] + line[1], *ends) - wanted
        # The second term keeps a few images from stretching it far.
        return _huber(errors).sum() + np.sum((line - unchanged) ** 2) / 2

    return scipy.optimize.minimize(loss, unchanged, method="Powell").x


def _logarithm_shift(values: np.ndarray) -> float | None:
    """What to add before taking logarithms, or None unless those take most of a skew away."""
    if values.min() < 0 or _skewness(values) <= _SKEWED:
        return None
    shift = 0.0 if values.min() > 0 else float(np.quantile(values[values > 0], 0.1))
    return shift if abs(_skewness(np.log(values + shift))) < _skewness(values) / 2 else None


def _skewness(values: np.ndarray) -> float:
    if not np.ptp(values):
        return 0.0
    return float(np.mean((values - values.mean()) ** 3) / values.std() ** 3)


def _baseline_errors(targets: np.ndarray) -> np.ndarray:
    return np.abs(targets - np.median(targets, axis=0))


def _mean_gain(errors: np.ndarray, baselines: np.ndarray) -> float:
    """The columns' mean of `1 - error / baseline`. A constant column has 1 if exact, or else 0."""
    shares = np.divide(errors, baselines, out=1.0 * (errors > 0), where=baselines > 0)
    return float(1 - shares.mean())


def _mistakes(
    targets: np.ndarray, answers: np.ndarray, residuals: np.ndarray, limits: np.ndarray
) -> Mistakes:
    """The images with a residual over its column's limit, the largest first."""
    count = len(targets)
    every = Mistakes(np.arange(count), targets, answers, np.full(count, np.nan))
    order = np.argsort(-residuals.max(axis=1), kind="stable")
    return every.take(order[(residuals > limits)[order].any(axis=1)])
