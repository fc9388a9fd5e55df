"""How often a spiking network's neurons fire."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.data.pipeline import plain_batches
from ipu_train.model.spiking_layers import LIF
from ipu_train.training.evaluation import framing_of
from ipu_train.training.job import Job

_MOST_IMAGES = 256


def firing_rates(model: keras.Model, job: Job) -> dict[str, float]:
    """Spikes per neuron and time step in each `LIF` layer, on an even sample of the images."""
    neurons = [layer for layer in model.layers if isinstance(layer, LIF)]
    if not neurons:
        return {}
    probe = keras.Model(model.input, [layer.output for layer in neurons])
    split = job.data.validation if job.data.validation.size else job.data.train
    count = min(split.size, _MOST_IMAGES)
    size = min(count, job.settings.micro_batch_size)
    indices = np.linspace(0, split.size - 1, count // size * size)
    rates = [
        [np.mean(spikes) for spikes in probe(tf.cast(images, tf.float32), training=False)]
        for images, _ in plain_batches(split, framing_of(job.architecture), indices, size)
    ]
    return {layer.name: float(rate) for layer, rate in zip(neurons, np.mean(rates, axis=0))}
