"""The ResNets of Graphcore's application in float64 NumPy, and checkpoints in its layout."""

from pathlib import Path

import h5py
import numpy as np

DATASETS = {"mnist": (1, 10), "cifar10": (3, 10), "imagenet": (3, 1000)}
BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}


class Oracle:
    """One of the application's ResNets in float64 NumPy. It draws each weight on first use.

    `preprocessing` is where pixels are normalized: `host`, `ipu`, or `fused` on the IPU.
    """

    def __init__(self, model, norm, dataset="cifar10", preprocessing="host", dtype=np.float32):
        self.model, self.norm, self.dataset = model, norm, dataset
        self.preprocessing, self.dtype = preprocessing, dtype
        self.channels, self.classes = DATASETS[dataset]
        self.weights, self._random = {}, np.random.default_rng(0)

    def save(self, path="epoch_1.h5"):
        self.logits(pixels(self.channels, 4))
        before = ["input_1", *["preprocessing_layer"] * (self.preprocessing != "host")]
        return write_checkpoint(path, self.weights, before)

    def logits(self, images):
        x = self._preprocessed(np.float64(images))
        cifar = self.model.startswith("cifar")
        x = (self._cifar_features if cifar else self._imagenet_features)(x).mean((1, 2))
        head = "fc_layer" if cifar else "predictions"
        kernel = self._kernel(head, (x.shape[-1], self.classes))
        return x @ kernel + self._weight(f"{head}/bias", self.classes, -0.1, 0.1)

    def _preprocessed(self, x):
        if self.dataset == "mnist":
            return x if self.preprocessing == "host" else x / 255
        if self.dataset == "cifar10":
            return (x - x.mean((1, 2, 3), keepdims=True)) / x.std((1, 2, 3), keepdims=True)
        x = (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return more_channels(x, 1) if self.preprocessing == "fused" else x

    def _cifar_features(self, x):
        x = relu(self._normalized(self._conv(x, "conv1_conv", 16, 3), "conv1"))
        for stage, width in ((2, 16), (3, 32), (4, 64)):
            for block in range(1, int(self.model[len("cifar_resnet") :]) // 6 + 1):
                name = f"conv{stage}_block{block}_layer"
                if width == x.shape[-1]:
                    y = self._conv(x, f"{name}1_conv", width, 3)
                else:
                    y = self._conv(x, f"{name}1_conv_ds", width, 3, 2)
                    x = more_channels(x[:, ::2, ::2], width // 2)
                y = self._conv(relu(self._normalized(y, f"{name}1")), f"{name}2_conv", width, 3)
                x = relu(x + self._normalized(y, f"{name}2"))
        return x

    def _imagenet_features(self, x):
        x = relu(self._normalized(self._conv(x, "conv1_conv", 64, 7, 2, (3, 3)), "conv1"))
        x = windows(x, 3, 2, (1, 1)).max((-2, -1))
        for stage, count in enumerate(BLOCKS[self.model], 2):
            for block in range(1, count + 1):
                name, width = f"conv{stage}_block{block}", 16 * 2**stage
                stride = 2 if block == 1 and stage > 2 else 1
                path = [(width, 3, stride), (width, 3, 1)]
                if self.model == "resnet50":
                    path = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                y = x
                for index, shape in enumerate(path, 1):
                    y = self._conv(relu(y), f"{name}_{index}_conv", *shape)
                    y = self._normalized(y, f"{name}_{index}")
                if block == 1:
                    x = self._conv(x, f"{name}_0_conv", y.shape[-1], 1, stride)
                    x = self._normalized(x, f"{name}_0")
                x = relu(x + y)
        return x

    def _conv(self, x, name, width, size, stride=1, padding=None):
        missing = max(size - 1 - (x.shape[1] - 1) % stride, 0)
        patches = windows(x, size, stride, padding or (missing // 2, missing - missing // 2))
        kernel = self._kernel(name, (size, size, x.shape[-1], width))
        return np.tensordot(patches, kernel, ((4, 5, 3), (0, 1, 2)))

    def _normalized(self, x, name):
        width = x.shape[-1]
        if self.norm["name"] == "group_norm":
            name += "_gn"
            groups = self.norm.get("num_groups") or width // self.norm["channels_per_group"]
            mean, variance = np.empty((2, len(x), 1, 1, width))
            for group in range(groups):
                members = x[..., group::groups]
                mean[..., group::groups] = members.mean((1, 2, 3), keepdims=True)
                variance[..., group::groups] = members.var((1, 2, 3), keepdims=True)
        else:
            name += "_bn"
            mean = self._weight(f"{name}/moving_mean", width, -0.3, 0.3)
            variance = self._weight(f"{name}/moving_variance", width, 0.7, 1.5)
        gamma = self._weight(f"{name}/gamma", width, 0.5, 1)
        beta = self._weight(f"{name}/beta", width, -0.3, 0.3)
        return gamma * (x - mean) / np.sqrt(variance + 1.001e-5) + beta

    def _kernel(self, layer, shape):
        limit = np.sqrt(3 / np.prod(shape[:-1]))
        return self._weight(f"{layer}/kernel", shape, -limit, limit)

    def _weight(self, name, shape, low, high):
        if name not in self.weights:
            self.weights[name] = self._random.uniform(low, high, shape).astype(self.dtype)
        return np.float64(self.weights[name])


def relu(x):
    return np.maximum(x, 0)


def more_channels(x, count):
    return np.pad(x, [(0, 0), (0, 0), (0, 0), (0, count)])


def windows(x, size, stride, padding):
    padded = np.pad(x, [(0, 0), padding, padding, (0, 0)])
    steps = range(0, padded.shape[1] - size + 1, stride)
    rows = [[padded[:, i : i + size, j : j + size] for j in steps] for i in steps]
    return np.transpose(rows, (2, 0, 1, 5, 3, 4))


def pixels(channels, size):
    return np.random.default_rng(1).integers(0, 256, (2, size, size, channels), np.uint8)


def write_checkpoint(path, weights, weightless_layers=("input_1",)):
    """In the layout of Keras 2's `save_weights`."""
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for layer in weightless_layers:
            file.create_group(layer)
        for name, values in weights.items():
            file[f"{name.partition('/')[0]}/{name}:0"] = values
        file.attrs["layer_names"] = [name.encode() for name in file]
    return str(path)
