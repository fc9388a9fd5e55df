"""Heat maps: how much each place of an image contributes to a model's answer.

A place's share is the gradient of the answer, times how the features there differ from their mean
over the image. It is taken where the network last has places: before each pooling, or for a class
token, in the values of the last attention. This is Grad-CAM (Selvaraju et al., 2017) without its
averaging of the gradient, so it holds for a maximum and for attention too. Earlier layers then
sharpen it, as in LayerCAM (Jiang et al., 2021).
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Iterator, NamedTuple, Sequence, Tuple

import numpy as np
import scipy.ndimage
import tensorflow as tf

from ipu_train.compat import Node, keras, keras_api, releasing_gradients
from ipu_train.cpu import usable_cores
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.errors import UserError
from ipu_train.kernels.binding import open_kernels
from ipu_train.model.architecture import doubled_if_alone
from ipu_train.model.spec import Tensor
from ipu_train.results.inputs import Inputs
from ipu_train.rewrites.accelerated import accelerated
from ipu_train.rewrites.prepared import prepared_filters
from ipu_train.runtime.host import has_gpu
from ipu_train.tasks import Task

# A grid of fewer places says too little.
_FEWEST_PLACES = 5
_FINER_STAGES = 2
# In places. A maximum gives all its share to one place, which is seldom the middle of its cause.
_BLUR = 0.6
_PIXELS_AT_ONCE = 2 * 224 * 224
# Batches that each core gets between two waits for the other cores.
_ROUNDS = 4

# From images to the taps' features and their gradients.
_Passes = Callable[[tf.Tensor], Tuple[Sequence[tf.Tensor], Sequence[tf.Tensor]]]


class _Tap(NamedTuple):
    """A tensor whose last `rows * columns` places are a grid over the image.

    `finer` are earlier tensors, which tell more exactly where the evidence lies.
    """

    tensor: Tensor
    rows: int
    columns: int
    finer: Sequence[_Tap] = ()

    @property
    def has_class_token(self) -> bool:
        return math.prod(self.tensor.shape[1:-1]) > self.rows * self.columns


class Explainer:
    """Makes the heat maps of a functional classifier, whose layers it puts on our kernels."""

    def __init__(self, classifier: keras.Model, task: Task, cpu_kernels: str = "auto") -> None:
        self.weight_count = classifier.count_params()
        self._task = task
        self._size = tuple(classifier.input.shape[1:3])
        self._batch_size = max(_PIXELS_AT_ONCE // math.prod(self._size), 2)
        self._taps = list(_Graph(classifier).taps())
        if not self._taps:
            raise UserError(
                "A heat map needs a functional model with layers that keep the places of the image "
                "apart, as convolutions do."
            )
        self._flat = [own for tap in self._taps for own in (tap, *tap.finer)]
        tensors = [tap.tensor for tap in self._flat]
        model = keras.Model(classifier.input, [classifier.output, *tensors])
        self._kernels = None if has_gpu() else open_kernels(cpu_kernels, 1, is_quiet=True)
        self._model = accelerated(model, self._kernels, training=False)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Gives [images, height, width] for prepared images. Each map runs from 0 to 1."""
        if not len(images):
            return np.zeros((0, *self._size), np.float32)
        cores = usable_cores()
        size = min(self._batch_size, math.ceil(len(images) / cores))
        batches = [images[x : x + size] for x in range(0, len(images), size)]
        maps = functools.partial(self._maps, self._features_and_gradients)
        with ThreadPoolExecutor(cores) as pool:
            return np.concatenate(list(pool.map(maps, batches)))

    def of(self, images: object, preprocessing: Preprocessing) -> np.ndarray:
        """Gives the maps of a user's files or arrays."""
        inputs = Inputs(images, preprocessing)
        remaining = (image for _, pixels in inputs.batches() for image in pixels)
        maps = [self(np.zeros(0))]
        at_once = _ROUNDS * usable_cores() * self._batch_size
        while chunk := list(itertools.islice(remaining, at_once)):
            maps.append(self(np.stack(chunk)))
        inputs.report(skip_unreadable=False)
        return np.concatenate(maps)

    @functools.cached_property
    def _features_and_gradients(self) -> _Passes:
        """One graph for both passes, which keeps only the activations after the first tap."""
        kernels = self._kernels
        filters = prepared_filters(self._model, kernels, backward=False)
        # TensorFlow 2.6 keeps a callback for ever, so this one must not lead to the model.
        evidence_weights = functools.partial(_evidence_weights, self._task)

        def passes(pixels: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
            sharing = kernels and kernels.sharing(filters, is_training=True)
            with sharing or contextlib.nullcontext():
                logits, *features = self._model(pixels, training=False)
                direction = tf.numpy_function(evidence_weights, [logits], logits.dtype)
                direction.set_shape(logits.shape)
                gradients = tf.gradients(logits, features, direction, unconnected_gradients="zero")
            return features, list(map(tf.convert_to_tensor, gradients))

        images = tf.TensorSpec((None, *self._model.input.shape[1:]))
        with releasing_gradients():
            return tf.function(passes, autograph=False).get_concrete_function(images)

    def _maps(self, passes: _Passes, images: np.ndarray) -> np.ndarray:
        pixels = doubled_if_alone(tf.constant(images, tf.float32))
        features, gradients = passes(pixels)
        terms = iter(map(_terms, self._flat, features, gradients))
        total = np.zeros((len(pixels), *self._size), np.float32)
        for tap in self._taps:
            shares = next(terms).sum(axis=-1)
            finer = [next(terms) for _ in tap.finer]
            if finer and tap.has_class_token:
                shares += finer[0].sum(axis=-1)
            focus = [_scaled(self._spread(np.abs(own).sum(axis=-1))) for own in finer]
            total += self._spread(shares) * (np.mean(focus, axis=0) if focus else 1)
        return _scaled(np.nan_to_num(np.maximum(total[: len(images)], 0)))

    def _spread(self, grids: np.ndarray) -> np.ndarray:
        """Spreads each place's number smoothly over its pixels."""
        smooth = scipy.ndimage.gaussian_filter(grids, (0, _BLUR, _BLUR)) * grids[0].size
        return tf.image.resize(smooth[..., None], self._size, "bicubic").numpy()[..., 0]


def _evidence_weights(task: Task, logits: np.ndarray) -> np.ndarray:
    return task.evidence_weights(logits).astype(logits.dtype)


def _terms(tap: _Tap, features: tf.Tensor, gradient: tf.Tensor) -> np.ndarray:
    """Gives the share of each channel at each place: [images, rows, columns, channels]."""
    places = tap.rows * tap.columns
    values, slopes = (
        np.reshape(x, (len(x), -1, x.shape[-1]))[:, -places:] for x in (features, gradient)
    )
    terms = (values - values.mean(axis=1, keepdims=True)) * slopes
    return terms.reshape(len(terms), tap.rows, tap.columns, -1)


class _Graph:
    """Walks a classifier's graph back from its output."""

    def __init__(self, classifier: keras.Model) -> None:
        self._output = classifier.output
        self._shape = classifier.input.shape[1] / classifier.input.shape[2]
        self._nodes = keras_api.graph_nodes(classifier)
        self._makers = {id(x): node for node in self._nodes for x in node.outputs}

    def taps(self) -> Iterator[_Tap]:
        """Yields the last tensor with places on each path, unless an earlier one stands for it."""
        found = list(filter(None, map(self._as_tap, self._before(self._output, True))))
        for tap in found:
            upstream = {id(x) for x in self._before(tap.tensor) if x is not tap.tensor}
            if not any(id(other.tensor) in upstream for other in found):
                yield tap._replace(finer=self._finer(tap))

    def _before(self, last: Tensor, stops_at_places: bool = False) -> Iterator[Tensor]:
        """Yields a tensor and those that it is computed from, latest first."""
        wanted = {id(last)}
        for node in reversed(self._nodes):
            for tensor in (x for x in node.outputs if id(x) in wanted):
                yield tensor
                if not (stops_at_places and self._as_tap(tensor)):
                    wanted.update(map(id, node.inputs))

    def _as_tap(self, tensor: Tensor) -> _Tap | None:
        """Takes images as they are, and a row of tokens as the grid that fits the input's shape."""
        shape = tuple(tensor.shape[1:-1])
        if None in shape or len(shape) not in (1, 2) or math.prod(shape) < _FEWEST_PLACES:
            return None
        is_tokens = len(shape) == 1 or (shape[0] == 1 and self._last_attention(tensor))
        if not is_tokens:
            return _Tap(tensor, *shape)
        count = shape[-1]
        grids = [(x, n // x) for n in (count, count - 1) for x in range(1, n + 1) if n % x == 0]
        return _Tap(tensor, *min(grids, key=lambda x: abs(math.log(x[0] / x[1] / self._shape))))

    def _last_attention(self, tensor: Tensor) -> Node | None:
        kinds = keras.layers.Attention, keras.layers.MultiHeadAttention
        makers = (self._makers[id(x)] for x in self._before(tensor))
        return next((node for node in makers if isinstance(node.operation, kinds)), None)

    def _finer(self, tap: _Tap) -> list[_Tap]:
        """Finds the last attention's values, or the last tensors of the stages before this one."""
        attention = self._last_attention(tap.tensor)
        if attention:
            values = attention.inputs[min(1, len(attention.inputs) - 1)]
            whole = (x for x in self._before(values) if x.shape[1:] == tap.tensor.shape[1:])
            return [tap._replace(tensor=x) for x in itertools.islice(whole, 1)]
        stages = [tap]
        for own in filter(None, map(self._as_tap, self._before(tap.tensor))):
            is_padding = isinstance(
                self._makers[id(own.tensor)].operation, keras.layers.ZeroPadding2D
            )
            if own.rows >= 1.5 * stages[-1].rows and not is_padding:
                stages.append(own)
        return stages[1 : 1 + _FINER_STAGES]


def _scaled(maps: np.ndarray) -> np.ndarray:
    return maps / np.maximum(maps.max(axis=(1, 2), keepdims=True), 1e-30)
