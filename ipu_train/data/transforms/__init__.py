"""The random transforms of training images, a file each, in the order that they apply."""

from ipu_train.data.transforms.cutmix import CutMix
from ipu_train.data.transforms.flip import Flip
from ipu_train.data.transforms.mixup import Mixup
from ipu_train.data.transforms.random_crop import RandomCrop
from ipu_train.data.transforms.random_erasing import RandomErasing
from ipu_train.data.transforms.shift import Shift
from ipu_train.data.transforms.trivial_augment import TrivialAugment

TRANSFORMS = (RandomCrop, Shift, Flip, TrivialAugment, RandomErasing, Mixup, CutMix)
