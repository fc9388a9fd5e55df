"""Prints the images a second of stock Keras's `fit` on `cifar10_resnet20` with other options.

`speed` runs this. The model, update rule and input pipeline are the recipe's, and the threads
are TensorFlow's choice.
"""

from __future__ import annotations

import argparse
import time

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.config.recipes import Given, read_recipe
from ipu_train.config.resolve import resolve
from ipu_train.data.loading import chosen_transforms, load_data
from ipu_train.data.pipeline import TrainingStream
from ipu_train.rewrites.stock import stock
from ipu_train.training.resolve import architecture_for
from ipu_train.training.settings import Settings

_WARM_UP_UPDATES = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", nargs="*", metavar="NAME=VALUE")
    arguments = parser.parse_args()
    pairs = (option.split("=", 1) for option in arguments.options)
    flags = {name.replace("_", "-"): Given(value, name) for name, value in pairs}
    settings = resolve(Settings, [*read_recipe("cifar10_resnet20"), flags])
    batch = settings.runtime.batch.config
    updates = settings.run.weight_updates_per_epoch
    count = batch.gradient_accumulation_count

    data = load_data(settings.data, seed=1)
    architecture = architecture_for(settings, data.classes)
    stream = TrainingStream(
        data.train,
        len(data.classes),
        architecture.preprocessing,
        chosen_transforms(settings.data),
        seed=1,
        shuffle=True,
        updates_per_epoch=updates,
        global_batch_size=batch.global_batch_size,
    )
    dataset = stream.micro_batches(batch.micro_batch_size, range(count))
    dataset = dataset.map(lambda images, labels: (tf.cast(images, tf.float32), labels))

    model = stock(architecture.build())
    optimizer = keras.optimizers.SGD(
        0.01, 0.9, True, weight_decay=5e-4, gradient_accumulation_steps=count if count > 1 else None
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], jit_compile=False)
    model.fit(dataset, steps_per_epoch=_WARM_UP_UPDATES * count, verbose=0, shuffle=False)
    start = time.perf_counter()
    model.fit(dataset, steps_per_epoch=updates * count, verbose=0, shuffle=False)
    print(updates * batch.global_batch_size / (time.perf_counter() - start))


if __name__ == "__main__":
    main()
