"""Lower learning rates for earlier layers (Clark et al., 2020), block by block as in timm."""

from __future__ import annotations

import re

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.model.weights import named_variables

# As in block3_query, conv2_block1_0_bn, and Keras's block_4_expand and block2a_dwconv.
_BLOCK = re.compile(r".*?block_?\d+[a-z]?(?=[_/])")


def rate_factors(model: keras.Model, decay: float) -> list[tuple[tf.Variable, float]]:
    """Gives each weight's rate factor: 1 after the last block, times `decay` for each before.

    Where no layer is named for a block, each layer with a kernel counts as one.
    """
    variables = named_variables(model)
    blocks = [match[0] if match else "" for match in map(_BLOCK.match, variables)]
    if not any(blocks):
        blocks = [name if name.endswith("kernel") else "" for name in variables]
    else:
        last = max(place for place, block in enumerate(blocks) if block)
        blocks[last + 1 :] = ["head"] * len(blocks[last + 1 :])
    # A weight outside every block goes with the block before it, or with the stem.
    for place in range(1, len(blocks)):
        blocks[place] = blocks[place] or blocks[place - 1]
    from_head = list(dict.fromkeys(blocks))[::-1]
    return [(x, decay ** from_head.index(block)) for x, block in zip(variables.values(), blocks)]
