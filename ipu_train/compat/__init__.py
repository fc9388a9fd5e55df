"""The seam between Keras 2.6 (the Poplar SDK's) and Keras 3, and between the latter's `backends`.

`keras2` and `keras3` define the same names, as do their `_optimizers` modules, and
`tests/compat/test_private_apis.py` pins what they assume. No other package touches a private API
of Keras. The only other tests of a version are in `registration`, `runtime.onednn` and
`kernels.build`, which have to run before TensorFlow loads.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipu_train.compat import tree
from ipu_train.compat.backends import Array, Variable, backend, ops
from ipu_train.compat.common import (
    KERAS_3,
    Node,
    all_layers,
    become,
    copies_of,
    current_graph,
    forget_traces,
    in_loop_body,
    is_keras_own,
    keras,
    model_being_loaded,
    releasing_gradients,
    replacing_outputs,
    sublayers,
)
from ipu_train.compat.overriding import override, view_as
from ipu_train.compat.poplar import is_ipu_strategy

if TYPE_CHECKING or KERAS_3:
    from ipu_train.compat import keras3 as keras_api
    from ipu_train.compat import keras3_optimizers as optimizer_api
else:
    from ipu_train.compat import keras2 as keras_api
    from ipu_train.compat import keras2_optimizers as optimizer_api

__all__ = [
    "Array",
    "Node",
    "Variable",
    "all_layers",
    "backend",
    "become",
    "copies_of",
    "current_graph",
    "forget_traces",
    "in_loop_body",
    "is_ipu_strategy",
    "is_keras_own",
    "keras",
    "keras_api",
    "model_being_loaded",
    "ops",
    "optimizer_api",
    "override",
    "releasing_gradients",
    "replacing_outputs",
    "sublayers",
    "tree",
    "view_as",
]
