"""The random transforms of training images, a file each, in the order that they apply."""

from ipu_train.data.transforms import flip, random_crop, shift

TRANSFORMS = (
    random_crop.RandomCrop,
    shift.Shift,
    flip.Flip,
)
