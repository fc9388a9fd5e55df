"""The speed of `keras.applications` on our CPU kernels, over that on TensorFlow's.

It times a micro-batch's forward and backward pass on one thread, by the CPU's clock.
"""

from __future__ import annotations

import argparse
import os
import time
from typing import Callable

# TensorFlow's default leaves oneDNN off with AVX2, which would flatter us.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"

import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.kernels.binding import open_kernels
from ipu_train.rewrites.deferred import deferred
from ipu_train.runtime.portable.forward import Forward

# The smallest of each family.
NAMES = (
    "ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2 InceptionV3 "
    "MobileNet MobileNetV2 MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 Xception"
).split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME")
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--micro-batch-size", type=int, default=8)
    arguments = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    size = arguments.image_size
    images = tf.random.uniform((arguments.micro_batch_size, size, size, 3), 0, 255)
    print("| Network | Our kernels | TensorFlow's | Ratio |\n|---|---|---|---|")
    for name in arguments.names:
        steps = [_step(name, images, choice) for choice in ("native", "tensorflow")]
        rounds = [[_seconds(step) for step in steps] for _ in range(3)]
        ours, stock = (len(images) / min(seconds) for seconds in zip(*rounds))
        print(f"| {name} | {ours:.1f} | {stock:.1f} | {ours / stock:.2f} |", flush=True)


def _step(name: str, images: tf.Tensor, cpu_kernels: str) -> Callable[[], object]:
    """Its first call builds the graph."""
    keras.backend.clear_session()
    build = getattr(keras.applications, name)
    model = deferred(build(weights=None, input_shape=tuple(images.shape[1:]), classes=10))
    forward = Forward(model, 0, open_kernels(cpu_kernels, 1))
    variables = [keras_api.tf_variable(x) for x in model.trainable_weights]

    @tf.function(autograph=False)
    def gradients(x: tf.Tensor) -> list[tf.Tensor]:
        with forward.with_fixed_weights():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(forward(x, tf.constant(0, tf.int64))[0][:, 0])
            return tape.gradient(loss, variables)

    return lambda: gradients(images)


def _seconds(step: Callable[[], object]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


if __name__ == "__main__":
    main()
