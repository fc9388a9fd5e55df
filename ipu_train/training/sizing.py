"""Suiting a recipe's batch and number of epochs to the size of the data."""

from __future__ import annotations

import math
from dataclasses import replace

from ipu_train.training.settings import Settings

# The images that a run sees grow with the root of the data's size, through this point.
_IMAGES = 2_000
_EPOCHS = 6
_FEWEST_EPOCHS = 2
_MOST_EPOCHS = 30
_SHARE_IN_A_TRIAL = 1 / 3


def sized_options(settings: Settings) -> set[str]:
    """The options whose values depend on the data."""
    epochs = {"num-epochs"} if settings.run.num_epochs == "auto" else set()
    return epochs | ({"micro-batch-size", "global-batch-size"} if settings.run.fit_batch else set())


def automatic_epochs(training_images: int, share: float = 1) -> int:
    """What `num-epochs: auto` stands for, or a `share` of that."""
    epochs = min(_EPOCHS * math.sqrt(_IMAGES / max(training_images, 1)), _MOST_EPOCHS)
    return max(round(share * epochs), _FEWEST_EPOCHS)


def sized(settings: Settings, training_images: int) -> Settings:
    """Decides `num-epochs: auto`, and under `fit-batch` shrinks the batch to the data.

    Shrinking each micro-batch, and not their number, keeps the layout on the devices.
    """
    run = settings.run
    batch = settings.runtime.batch
    if run.num_epochs == "auto":
        is_trial = settings.model.tunes and settings.model.init_from
        share = _SHARE_IN_A_TRIAL if is_trial else 1
        run = replace(run, num_epochs=automatic_epochs(training_images, share))
    size = training_images * batch.micro_batch_size // batch.global_batch_size
    if run.fit_batch and 0 < size < batch.micro_batch_size:
        batch = replace(batch, micro_batch_size=size, global_batch_size=None)  # type: ignore[arg-type]
    return replace(settings, run=run, runtime=replace(settings.runtime, batch=batch))
