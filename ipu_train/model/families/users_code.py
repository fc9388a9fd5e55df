"""`mine.py:build`: the Keras model that a function of the user's returns."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import linecache
import os
import sys
import sysconfig
import traceback
import types
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator

from ipu_train.errors import UserError, suggestion
from ipu_train.lazy import keras, tf
from ipu_train.model.spec import ModelSpec, Tensor, refuse_other_norms

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

#: A user's function, which should give a Keras model for an input shape and a number of classes.
Builder = Callable[..., object]

_SIGNATURE = "(input_shape, num_classes)"
# Nothing is known of the model before TensorFlow loads, and most small ones halve three times.
_ASSUMED_STRIDE = 8
_NOT_THE_USERS = tuple(
    os.path.join(folder, "")
    for folder in (str(Path(__file__).parents[2]), *map(sysconfig.get_path, ("stdlib", "platlib")))
)
_layers_in_use: weakref.WeakSet[keras.layers.Layer] = weakref.WeakSet()


class NamedFunction(str):
    """A `model-name` that carries its function, so that nothing has to be imported."""

    function: Builder

    @classmethod
    def of(cls, function: Builder, name: str | None = None) -> NamedFunction:
        if hasattr(function, "trainable_weights"):
            raise ValueError(f"give a function {_SIGNATURE} that builds a new model, not a model")
        named = getattr(function, "func", function)
        named = named if hasattr(named, "__qualname__") else type(named)
        made = cls(name or f"{named.__module__}:{named.__qualname__}")
        made.function = function
        return made


def spec(name: str) -> ModelSpec:
    return ModelSpec(
        name,
        functools.partial(_build, name),
        head=None,
        total_stride=lambda _: _ASSUMED_STRIDE,
        check_norm=functools.partial(refuse_other_norms, name),
        brings_own_layers=True,
        is_users_code=True,
    )


def check_importable(name: str) -> None:
    """Refuses a name whose file or package is not there, and runs none of the code."""
    source = name.rpartition(":")[0]
    package = source.partition(".")[0]
    if isinstance(name, NamedFunction):
        return
    if _is_file(source):
        _text_of(Path(source).expanduser())
        return
    _make_importable(Path.cwd())
    if not (package in sys.modules or (package.isidentifier() and find_spec(package))):
        raise UserError(
            f"model-name: there is no module {package!r}, installed or in the working directory. "
            "Give FILE.py:FUNCTION or MODULE:FUNCTION."
        )


@contextlib.contextmanager
def explaining_errors(name: str, doing: str) -> Iterator[None]:
    """Turns an error in the user's code into a few lines that show their own line."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{name} failed {doing}. {_describe(error)}") from error


def _build(name: str, factory: LayerFactory, images: Tensor, num_classes: int) -> Tensor:
    function, shape = _function_named(name), tuple(images.shape[1:])

    def mistake(text: str) -> UserError:
        return UserError(f"{name} {text}{_definition(function)}")

    try:
        inspect.signature(function).bind(shape, num_classes)
    except TypeError:
        raise mistake(f"must take the arguments {_SIGNATURE}.") from None
    with factory.building_own_layers():
        with explaining_errors(name, f"for input_shape {shape} and {num_classes} classes"):
            network = function(shape, num_classes)
        if not isinstance(network, keras.Model):
            found = "None" if network is None else f"a {type(network).__name__}"
            raise mistake(f"returned {found}, but must return a Keras model.")
        try:
            with explaining_errors(name, f"on images of shape {shape}"):
                logits = network(images)
        except UserError as error:  # Keras itself may object, with no line of the user's.
            shown = "" if "\n  " in str(error) else _definition(function)
            raise UserError(f"{error}{shown}") from error.__cause__
    outputs = tf.nest.flatten(logits)
    if len(outputs) != 1:
        raise mistake(
            f"returned a model with {len(outputs)} outputs. It must give one, the logits."
        )
    (logits,) = outputs
    found_shape = tuple(logits.shape) if hasattr(logits, "shape") else None
    if found_shape is None or found_shape[1:] != (num_classes,):
        found = f"outputs of shape {found_shape}" if found_shape else f"a {type(logits).__name__}"
        raise mistake(
            f"returned a model that gives {found}, but the data has {num_classes} classes. It "
            f"must give one tensor of logits, of shape (None, {num_classes})."
        )
    if not _claim_layers(network):
        raise mistake(
            "returned layers that it has returned before. Make the model and all its layers inside "
            "the function, since a run builds several copies and changes their layers."
        )
    return logits


def _claim_layers(network: keras.Model) -> bool:
    from ipu_train.compat import all_layers

    layers = [layer for layer in all_layers(network) if layer.weights]
    are_new = not any(layer in _layers_in_use for layer in layers)
    _layers_in_use.update(layers)
    return are_new


def _function_named(name: str) -> Builder:
    if isinstance(name, NamedFunction):
        return name.function
    source, _, attribute = name.rpartition(":")
    module = _module_named(name, source)
    function: object = module
    for key in attribute.split("."):
        function = getattr(function, key, None)
    if not callable(function) or hasattr(function, "trainable_weights"):
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        hint = suggestion(attribute, own) or (f" It has {', '.join(own)}." if own else "")
        raise UserError(f"model-name: {source} has no function {attribute}{_SIGNATURE}.{hint}")
    return function


def _is_file(source: str) -> bool:
    return source.endswith(".py") or os.sep in source


def _text_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"model-name: cannot read {path}: {error.strerror}.") from None


def _module_named(name: str, source: str) -> types.ModuleType:
    if _is_file(source):
        path = Path(source).expanduser()
        with explaining_errors(name, "as its file was loaded"):
            return _module_of(path.resolve(), _text_of(path))
    _make_importable(Path.cwd())
    with explaining_errors(name, "as its module was imported"):
        return importlib.import_module(source)


@functools.lru_cache(maxsize=8)
def _module_of(path: Path, source: bytes) -> types.ModuleType:
    """Runs a file once, and again only when its text has changed."""
    module = types.ModuleType(f"ipu_train_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    linecache.checkcache(str(path))
    _make_importable(path.parent)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _describe(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg}{_quoted(error.filename or '', error.lineno or 0)}"
    # Keras adds colours and a listing of the call's arguments.
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split("Arguments received")[0]
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    summary = " ".join(lines[-1:] if text.startswith("in user code") else lines)[:400]
    frames: list[traceback.FrameSummary] = []
    cause: BaseException | None = error
    while cause is not None:
        frames += traceback.extract_tb(cause.__traceback__)
        cause = cause.__cause__ or cause.__context__
    places = [(x.filename, x.lineno or 0) for x in frames]
    # AutoGraph runs generated code, and keeps the original lines apart.
    converted = getattr(getattr(error, "ag_error_metadata", None), "translated_stack", ())
    places += [(x.filename, x.lineno) for x in reversed(converted)]
    own = [x for x in places if not x[0].startswith(_NOT_THE_USERS) and linecache.getline(*x)]
    return f"{type(error).__name__}: {summary}{_quoted(*own[-1]) if own else ''}"


def _definition(function: Builder) -> str:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return _quoted(code.co_filename, code.co_firstlineno) if code else ""


def _quoted(filename: str, line: int) -> str:
    return f"\n  {filename}, line {line}: {linecache.getline(filename, line).strip()}"
