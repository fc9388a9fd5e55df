"""Tables of examples whose images are in memory."""

from ipu_train.data.discovery.names import TRAIN, VALIDATION
from ipu_train.data.examples import Examples


def examples_of(images, labels, classes="ab", also_scored=False):
    """With `also_scored`, the same images are the validation images too."""
    splits = [TRAIN, VALIDATION] if also_scored else [TRAIN]
    return Examples.of_arrays(classes, dict.fromkeys(splits, (images, labels)))
