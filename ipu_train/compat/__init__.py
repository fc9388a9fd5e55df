"""The seam between Keras 2.6 (the Poplar SDK's) and Keras 3, and between the latter's `backends`.

No other package touches a private API of Keras, and `tests/compat/` pins what this one assumes. The
only other tests of a version are in `registration`, `runtime.onednn` and `kernels.build`, which
have to run before TensorFlow loads.
"""

from ipu_train.compat import keras_api, optimizer_api, tree
from ipu_train.compat.backends import Array, GradientPairs, Variable, backend, ops
from ipu_train.compat.common import (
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

__all__ = [
    "Array",
    "GradientPairs",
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
