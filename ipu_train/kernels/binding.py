"""Loading the compiled kernels, and calling their ops."""

from __future__ import annotations

import contextlib
import functools
import logging
from pathlib import Path
from types import ModuleType
from typing import Callable, Dict, Iterator, Mapping, NoReturn, Sequence, Tuple

import tensorflow as tf

from ipu_train.compat import keras_api
from ipu_train.errors import UserError
from ipu_train.kernels import build

log = logging.getLogger(__name__)

# What `filter_key` gives, and the prepared filters by it.
Key = Tuple[int, bool, bool]
Filters = Dict[Key, tf.Tensor]
# What a `tf.custom_gradient` returns: a result, and the function that passes its gradient back.
WithGradient = Tuple[tf.Tensor, Callable[[tf.Tensor], object]]

_PREFIXES = {"float32": "Native", "bfloat16": "NativeBfloat16"}


def open_kernels(
    choice: str, threads: int, bfloat16: bool = False, is_quiet: bool = False
) -> NativeKernels | None:
    """Loads the kernels as the option `cpu-kernels` asks. None stands for TensorFlow's own."""
    if not build.wanted(choice):
        if choice == "auto" and not is_quiet:
            log.info("Using TensorFlow's CPU kernels, as is the default on Python 3.8.")
        return None
    try:
        builds = {dtype: build.in_background(dtype) for dtype in list(_PREFIXES)[: 1 + bfloat16]}
        return NativeKernels({dtype: job.result() for dtype, job in builds.items()}, threads)
    except build.BuildError as error:
        if choice == "native":
            raise UserError(f"cpu-kernels: the native kernels cannot be built: {error}.") from None
        if is_quiet:
            return None
        if isinstance(error, build.NotApplicableError):
            log.info("Using TensorFlow's CPU kernels. Ours do not apply here: %s.", error)
        else:
            log.warning("Using TensorFlow's slower kernels, since ours cannot be built: %s.", error)
        return None


class NativeKernels:
    """Has a library for each type of activation. Weights and sums are float32."""

    def __init__(self, libraries: Mapping[str, Path], threads: int) -> None:
        self._libraries = libraries
        self._modules = {dtype: _load(library) for dtype, library in libraries.items()}
        self._threads = threads
        self.filters: Filters = {}
        # A hint that a backward pass follows.
        self.is_training = False

    def with_threads(self, threads: int) -> NativeKernels:
        return NativeKernels(self._libraries, threads)

    def takes(self, dtype: str) -> bool:
        return dtype in self._modules

    def run(
        self, op: str, dtype: tf.DType | str, **arguments: object
    ) -> tf.Tensor | Sequence[tf.Tensor]:
        """Runs the op of this name in `ops.cc`. The outputs' shapes are unknown."""
        name = tf.as_dtype(dtype).name
        function = getattr(self._modules[name], _PREFIXES[name] + op)
        return function(**arguments, threads=self._threads)

    def gradients(
        self, op: str, at_once: bool, x: tf.Tensor, **arguments: object
    ) -> Sequence[tf.Tensor]:
        """Runs a backward op, which gives the gradient of `x` and then those of its weights.

        Unless `at_once`, each has an op of its own, so that a graph drops the one that goes unused.
        """

        def run(of_input: bool, of_filter: bool) -> Sequence[tf.Tensor]:
            wanted = {"input_gradient": of_input, "filter_gradient": of_filter}
            return self.run(op, x.dtype, x=x, **arguments, **wanted)

        return run(True, True) if at_once else (run(True, False)[0], *run(False, True)[1:])

    @contextlib.contextmanager
    def sharing(self, filters: Filters, is_training: bool = False) -> Iterator[None]:
        """Meanwhile, layers use these filters and do not prepare their own."""
        before = self.filters, self.is_training
        self.filters = filters
        self.is_training = is_training
        try:
            yield
        finally:
            self.filters, self.is_training = before


def filter_key(kernel: tf.Variable, backward: bool, strides: Sequence[int] = (1, 1)) -> Key:
    return id(kernel), max(strides) > 1, backward


def shaped(tensor: tf.Tensor, shape: Sequence[int | None]) -> tf.Tensor:
    tensor.set_shape(shape)
    return tensor


def stored(*weights: tf.Variable | None) -> list[tf.Tensor]:
    """The weights that are not None, in float32 even where Keras would hand over a cast copy."""
    return [tf.convert_to_tensor(keras_api.stored_value(x)) for x in weights if x is not None]


@functools.lru_cache(maxsize=None)
def _load(library: Path) -> ModuleType:
    try:
        module = tf.load_op_library(str(library))
    except tf.errors.OpError as error:
        raise build.BuildError(error.message) from None
    for op in dir(module):
        if op.startswith("Native") and op.endswith(("Backward", "SumPixels")):
            tf.RegisterGradient(op)(_refuse_second_order)
    return module


def _refuse_second_order(*_: object) -> NoReturn:
    raise UserError(
        "The model takes the gradient of a gradient, which our CPU kernels do not have. "
        "Give --cpu-kernels tensorflow."
    )
