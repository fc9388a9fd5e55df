"""Rewrites from one Keras model to another. Keras itself always runs the result.

A rewrite takes a layer only if it knows that layer's exact class and every entry of its config.
It leaves any other layer as it is.
"""

from ipu_train.compat.common import require_tensorflow

require_tensorflow("Training, scoring or exporting a run")
