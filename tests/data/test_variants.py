"""The crops and mixtures that a teacher labels."""

import numpy as np

from ipu_train.data.examples import Examples
from ipu_train.data.pipeline import TrainingStream, plain_batches
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.data.variants import with_variants

# Red rises to the right and green downwards, and blue tells the two images apart.
RAMP = np.broadcast_to(np.arange(0, 256, 17), (16, 16))
PIXELS = np.uint8([np.dstack([RAMP, RAMP.T, 0 * RAMP + blue]) for blue in (0, 200)])


def varied(odds=(1, 1), seed=0):
    examples = Examples.of_arrays("ab", {"train": (PIXELS, np.arange(2))})
    return examples, with_variants(examples, 200, np.array(odds, float), seed)


def pixels_of(examples):
    indices = np.arange(len(examples))
    ((images, _),) = plain_batches(examples, Preprocessing(16, 16), indices, len(examples))
    return images.numpy().astype(int)


def test_the_examples_stay_as_they_are_and_their_variants_are_crops_flips_and_mixtures():
    examples, both = varied()
    pixels = pixels_of(both)
    assert np.array_equal(pixels[:2], PIXELS)
    assert np.array_equal(both.digests[:2], examples.digests)
    blues = pixels[2:, 0, 0, 2]
    assert np.all(abs(blues - 200 * both.targets[2:]) <= 100)
    assert 0.15 < np.mean((blues > 0) & (blues < 200)) < 0.35
    heights = pixels[2:, -1, 0, 1] - pixels[2:, 0, 0, 1]
    assert 0.6 * 255 - 1 <= heights.min() < 0.7 * 255
    assert 0.35 < np.mean(pixels[2:, 0, 0, 0] > pixels[2:, 0, -1, 0]) < 0.65


def test_the_seed_fixes_the_variants_and_each_has_a_digest_of_its_own():
    first, again, other = (varied(seed=seed)[1] for seed in (0, 0, 1))
    assert np.array_equal(first.digests, again.digests)
    assert len({*first.digests, *other.digests}) == 2 + 2 * 200


def test_sources_are_drawn_by_their_odds():
    assert 0.8 < varied(odds=(1, 9))[1].targets[2:].mean() < 0.97


def test_batch_norm_is_recalibrated_without_the_variants():
    examples, both = varied()
    stream = TrainingStream(both, 2, Preprocessing(16, 16), [], 0, True, 1, 2)
    assert np.array_equal(stream.undistorted().examples.digests, examples.digests)
