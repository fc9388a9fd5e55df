"""TrivialAugment, random erasing, mixup and CutMix, against Pillow and NumPy."""

import itertools
import math

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps

from ipu_train.data.transforms.cutmix import CutMix
from ipu_train.data.transforms.mixing import mix_pairs, symmetric_beta
from ipu_train.data.transforms.mixup import Mixup
from ipu_train.data.transforms.random_erasing import RandomErasing
from ipu_train.data.transforms.trivial_augment import TrivialAugment

grey_and_colour = pytest.mark.parametrize("channels", [1, 3])


def affine(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def enhancer(kind):
    return lambda image, level: kind(image).enhance(1 + 0.99 * level / 30)


# In the order in which the first draw picks them. Levels run from -30 to 30.
PILLOW = {
    "identity": lambda image, level: image,
    "shear_x": lambda image, level: affine(image, 1, 0.99 * level / 30, 0, 0, 1, 0),
    "shear_y": lambda image, level: affine(image, 1, 0, 0, 0.99 * level / 30, 1, 0),
    "translate_x": lambda image, level: affine(image, 1, 0, int(32 * level / 30), 0, 1, 0),
    "translate_y": lambda image, level: affine(image, 1, 0, 0, 0, 1, int(32 * level / 30)),
    "rotate": lambda image, level: image.rotate(135 * level / 30),
    "brightness": enhancer(ImageEnhance.Brightness),
    "colour": enhancer(ImageEnhance.Color),
    "contrast": enhancer(ImageEnhance.Contrast),
    "sharpness": enhancer(ImageEnhance.Sharpness),
    "posterize": lambda image, level: ImageOps.posterize(image, 8 - round(abs(level) / 5)),
    "solarize": lambda image, level: ImageOps.solarize(image, 255 - 8.5 * abs(level)),
    "auto_contrast": lambda image, level: ImageOps.autocontrast(image),
    "equalize": lambda image, level: ImageOps.equalize(image),
}


def by_pillow(name, image, level):
    changed = PILLOW[name](Image.fromarray(image.squeeze()), level)
    return np.asarray(changed).reshape(image.shape)


def varied_images(count, *shape):
    """Each channel has a range of its own, and the first images are flat or nearly so."""
    generator = np.random.default_rng(0)
    means, spreads = generator.uniform(0, [[[255]], [[90]]], (2, count, shape[-1]))[
        :, :, None, None
    ]
    spreads[:2] = np.reshape([0, 0.4], (2, 1, 1, 1))
    return np.uint8(np.clip(means + spreads * generator.normal(size=(count, *shape)), 0, 255))


def uniform(transform, count, seed=0):
    return np.random.default_rng(seed).random((count, transform.stream.width), np.float32)


def applied(transform, images, draws):
    apply = tf.function(lambda x, y: transform.apply(x, 7, y, 10), autograph=False)
    changed, targets = apply(tf.constant(images), tf.constant(draws))
    assert (changed.dtype, changed.shape, int(targets)) == (tf.uint8, images.shape, 7)
    return changed.numpy()


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test, at a level of 0.001."""
    points = np.concatenate([ours, theirs])
    first, second = (np.searchsorted(np.sort(x), points, "right") / len(x) for x in (ours, theirs))
    assert abs(first - second).max() < 1.95 * math.sqrt(1 / len(ours) + 1 / len(theirs))


def between_pixels(level, height, width):
    """Where a rotation's source lies on a border, within the rounding of Pillow's fixed point."""
    rows, columns = np.mgrid[:height, :width] + 0.5
    centre = complex(width, height) / 2
    source = (columns + 1j * rows - centre) * np.exp(1j * math.radians(4.5 * level)) + centre
    return np.any([abs(x - x.round()) < 1e-3 for x in (source.real, source.imag)], 0)


@pytest.mark.parametrize("shape", [(32, 32, 3), (37, 50, 3), (28, 28, 1), (4, 4, 3)], ids=str)
def test_every_operation_at_every_magnitude_equals_pillows(shape):
    cases = np.array(list(itertools.product(range(14), range(31), range(2))))
    images = varied_images(62, *shape)[np.arange(len(cases)) % 62]
    order = np.random.default_rng(0).permutation(len(cases))
    cases, images = cases[order], images[order]
    results = applied(TrivialAugment("trivial"), images, np.float32((cases + 0.5) / [14, 31, 2]))
    for (operation, magnitude, sign), image, ours in zip(cases.tolist(), images, results):
        name, level = list(PILLOW)[operation], magnitude if sign else -magnitude
        error = ours.astype(int) - by_pillow(name, image, level)
        if name == "rotate":
            error[between_pixels(level, *shape[:2])] = 0
        if name == "auto_contrast":  # Pillow's floats can fall just short of a whole result.
            whole = (image - image.min((0, 1))) * 255.0 % np.maximum(np.ptp(image, (0, 1)), 1) == 0
            error[whole & (error == 1)] = 0
        assert not error.any(), (name, level)


def test_operations_magnitudes_and_signs_are_equally_likely():
    transform, generator = TrivialAugment("trivial"), np.random.default_rng(1)
    image = generator.integers(40, 200, (20, 20, 3), np.uint8)
    ours = applied(transform, np.stack([image] * 10_000), uniform(transform, 10_000))
    cases = itertools.product(PILLOW, range(31), (-1, 1))
    theirs = np.stack([by_pillow(name, image, level * sign) for name, level, sign in cases] * 10)
    for measure in (np.mean, np.std):
        assert_same_distribution(*(measure(x[:, :10], (1, 2, 3)).round() for x in (ours, theirs)))


def boxes_in(masks):
    """The top, left, height and width of the one box in each mask."""
    rows, columns = masks.any(2), masks.any(1)
    assert (masks == rows[:, :, None] & columns[:, None, :]).all()
    return rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)


@grey_and_colour
def test_erasing_fills_the_drawn_box_and_nothing_else(channels):
    transform, images = RandomErasing(0.6), varied_images(100, 20, 27, channels)
    draws = uniform(transform, len(images))
    noise = applied(transform, images, draws)
    inverse = applied(transform, ~images, draws)
    for image, ours, other, drawn in zip(images, noise, inverse, np.float64(draws)):
        chance, area, aspect, top, left = drawn[:5]
        area, aspect = 20 * 27 * np.interp(area, [0, 1], [0.02, 1 / 3]), 0.3 / 0.09**aspect
        height, width = min(round((area * aspect) ** 0.5), 19), round((area / aspect) ** 0.5)
        top, left = int(top * (21 - height)), int(left * (28 - width))
        inside = np.zeros(image.shape, bool)
        inside[top : top + height, left : left + width] = chance < 0.6
        assert ((ours == other) == inside).all()
        assert (ours == image)[~inside].all()


def test_erased_boxes_are_those_of_rejection_sampling_and_hold_normal_noise():
    transform, black = RandomErasing(0.25), np.zeros((8000, 24, 24, 1), np.uint8)
    draws = uniform(transform, len(black))
    noise = applied(transform, black, draws)[..., 0]
    masks = noise == applied(transform, ~black, draws)[..., 0]
    erased = masks.any((1, 2))
    assert erased.mean() == pytest.approx(0.25, abs=0.015)
    generator = np.random.default_rng(1)
    area = generator.uniform(0.02, 1 / 3, 8000) * 24**2
    aspect = np.exp(generator.uniform(np.log(0.3), -np.log(0.3), 8000))
    sides = np.sqrt([area * aspect, area / aspect]).round().astype(int)
    sides = sides[:, sides.max(0) < 24]
    for ours, theirs in zip(boxes_in(masks[erased]), [*generator.integers(25 - sides), *sides]):
        assert_same_distribution(ours, theirs)
    normal = generator.normal(0.449 * 255, 0.226 * 255, 100_000).round().clip(0, 255)
    assert_same_distribution(noise[masks], normal)
    # Each image has noise of its own.
    assert noise[masks[:, 12, 12], 12, 12].std() > 50


@pytest.mark.parametrize("alpha", [0.1, 0.2, 0.5, 1, 8, 1000])
def test_shares_follow_the_beta_distribution(alpha):
    ours = symmetric_beta(alpha, tf.constant(uniform(Mixup(), 50_000))).numpy()
    theirs = np.random.default_rng(1).beta(alpha, alpha, 50_000)
    assert_same_distribution(ours.round(9), theirs.round(9))


@pytest.mark.parametrize("alpha", [1e-9, 0.01, 1e9])
def test_extreme_draws_give_a_share(alpha):
    draws = np.float32(list(itertools.product([0, 0.25, 0.5, 1 - 2**-23], repeat=3)))
    shares = symmetric_beta(alpha, tf.constant(draws)).numpy()
    assert ((shares >= 0) & (shares <= 1)).all()


def mixed(images, labels, *mixes):
    drawn = [(x, tf.constant(uniform(x, len(images), x.stream.number))) for x in mixes]
    pixels, targets = mix_pairs(tf.constant(images), tf.constant(labels, tf.int32), drawn, 5)
    assert (pixels.dtype, targets.dtype) == (tf.uint8, tf.float32)
    return pixels.numpy(), targets.numpy(), [draws for _, draws in drawn]


@grey_and_colour
@pytest.mark.parametrize(
    "mixes", [[Mixup(0.8)], [CutMix(1)], [Mixup(0.8), CutMix(1)]], ids=["mixup", "cutmix", "both"]
)
def test_mixed_images_and_targets_equal_numpys(mixes, channels):
    images, labels = varied_images(60, 9, 14, channels), np.random.default_rng(0).choice(5, 60)
    pixels, targets, draws = mixed(images, labels, *mixes)
    # The shares' distribution has a test of its own.
    shares = [symmetric_beta(*vars(x).values(), own).numpy() for x, own in zip(mixes, draws)]
    draws = [own.numpy() for own in draws]
    for own, partner in enumerate(np.arange(60).reshape(-1, 2)[:, ::-1].ravel()):
        chosen = np.argmax([x[own, 0] for x in draws])
        share, expected = shares[chosen][own], np.float64(images[own])
        if isinstance(mixes[chosen], Mixup):
            expected = (1 - share) * expected + share * images[partner]
        else:
            centre = np.int32(draws[chosen][own, 3:] * [9, 14])
            half = np.int32(share**0.5 * np.array([9, 14])) // 2
            box = tuple(map(slice, np.maximum(centre - half, 0), centre + half))
            expected[box] = images[partner][box]
            share = expected[box].size / expected.size
        assert abs(pixels[own] - expected).max() < 0.5001
        soft = (1 - share) * np.eye(5)[labels[own]] + share * np.eye(5)[labels[partner]]
        np.testing.assert_allclose(targets[own], soft, atol=1e-6)


def test_with_both_mixes_half_of_the_images_get_each_with_its_own_alpha():
    labels = np.arange(8000) % 2
    images = np.uint8(255 * labels[:, None, None, None] * np.ones((16, 16, 1)))
    pixels, targets, _ = mixed(images, labels, Mixup(8), CutMix(0.5))
    np.testing.assert_allclose(pixels.mean((1, 2, 3)) / 255, targets[:, 1], atol=0.002)
    black = pixels[::2, ..., 0]
    blended = black[:, 0, 0] % 255 > 0
    assert blended.mean() == pytest.approx(0.5, abs=0.025)
    generator = np.random.default_rng(1)
    assert_same_distribution(targets[::2, 1][blended], generator.beta(8, 8, 8000))
    half = np.int32(16 * np.sqrt(1 - generator.beta(0.5, 0.5, 8000))) // 2
    centres = generator.integers(16, size=(2, 8000))
    starts, ends = np.clip([centres - half, centres + half], 0, 16) * (half > 0)
    for ours, theirs in zip(boxes_in(black[~blended] > 0), [*starts, *(ends - starts)]):
        assert_same_distribution(ours, theirs)
