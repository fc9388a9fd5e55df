"""What every entry of `TASKS` must do. A new task needs a line in `TARGETS`."""

import json

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.results.export.serving import named_outputs
from ipu_train.tasks import TASKS, task_from_mapping
from ipu_train.tasks.settings import LossSettings

CLASSES = ["a", "b", "c"]
# From three hidden numbers for each image to its target.
TARGETS = {
    "single-label": lambda x: np.int32(x.argmax(axis=1)),
    "multi-label": lambda x: np.float32(x > [0, 0.5, 1]),
    "regression": lambda x: np.float32(np.c_[np.exp(13 + x[:, 0]), 5 * x[:, 1], 2000 + x[:, 2]]),
}


@pytest.fixture(scope="module", params=TASKS)
def case(request):
    """A task that is fitted to a cross-validated head, with the logits and the targets."""
    generator = np.random.default_rng(0)
    hidden = generator.normal(size=(200, 3))
    targets = TARGETS[request.param](hidden)
    features = np.float32(hidden @ generator.normal(size=(3, 8)) + generator.normal(size=(200, 8)))
    task = TASKS[request.param].for_targets(targets)
    folds = np.arange(200) % 5
    logits = np.float32(task.cross_validate_head(features, [8], targets, folds, 3, False).logits)
    return task.calibrated(logits, targets), logits, targets


def test_it_is_stored_whole(case):
    task, *_ = case
    assert not task.lacks_calibration
    assert task_from_mapping(json.loads(json.dumps(task.to_mapping()))) == task


def test_tensorflow_gives_numpys_answers(case):
    task, logits, _ = case
    logits = np.r_[logits, 30 * logits]
    found = named_outputs(task, task.final_layers(tf.constant(logits)))[task.answer_name].numpy()
    assert np.less(task.gaps(found, task.answers(logits)), [1e-5, 1e-3]).all()
    assert min(task.gaps(found[::-1], task.answers(logits))) > 0.1


def test_training_and_scoring_have_one_loss(case):
    task, logits, targets = case
    logits = logits / 2  # Answers beyond a range would be clipped.
    encoded = task.encoded(tf.constant(targets))
    assert np.isfinite(np.float16(encoded)).all()
    trained = task.losses(encoded, tf.constant(logits), LossSettings())
    np.testing.assert_allclose(
        trained, task.uncalibrated().evaluate(logits, targets).loss, 1e-3, 1e-4
    )


def test_every_score_that_is_shown_exists_and_lies_in_its_interval(case):
    task, logits, targets = case
    evaluation = task.evaluation(task.result_rows(logits, targets, logits), has_tta=True)
    scores = json.loads(json.dumps(evaluation.scores(), allow_nan=False))
    for key in task.headline_metrics:
        low, high = scores[f"validation_{key}_interval"]
        assert low < scores[f"validation_{key}"] < high
    assert next(iter(evaluation.tracked())) == task.main_metric == task.headline_metrics[0]
    assert set(task.per_class_metrics) <= set(evaluation.per_class(CLASSES)["a"])
    shown = (*task.headline_metrics, *task.per_class_metrics, *task.training_metric_names)
    assert {task.merit_metric, *shown} <= set(task.metrics)
    assert task.merit_of_answers(task.answers(logits), targets) == pytest.approx(evaluation.merit())


def test_a_model_that_has_learned_beats_the_baseline_and_luck_seldom_does(case):
    task, logits, targets = case
    assert task.evaluate(logits, targets).beats_baseline()
    generator = np.random.default_rng(0)
    lucky = [task.evaluate(generator.permutation(logits)[:30], targets[:30]) for _ in range(100)]
    assert sum(x.beats_baseline() for x in lucky) <= 5


def test_outputs_that_are_not_finite_are_counted_and_lower_the_merit(case):
    task, logits, targets = case
    broken = np.r_[logits[:150], np.full((50, 3), np.nan)]
    evaluation = task.evaluate(broken, targets)
    assert (evaluation.not_finite, evaluation.mean_loss) == (50, None)
    assert evaluation.merit() < task.evaluate(logits, targets).merit()
    json.dumps(evaluation.scores(), allow_nan=False)
