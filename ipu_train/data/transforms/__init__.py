"""The random transforms of training images, a file each, in the order that they apply."""

from ipu_train.data.transforms import (
    cutmix,
    flip,
    mixup,
    random_crop,
    random_erasing,
    shift,
    trivial_augment,
)

TRANSFORMS = (
    random_crop.RandomCrop,
    shift.Shift,
    flip.Flip,
    trivial_augment.TrivialAugment,
    random_erasing.RandomErasing,
    mixup.Mixup,
    cutmix.CutMix,
)
