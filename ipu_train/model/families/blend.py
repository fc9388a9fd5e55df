"""Several networks side by side, under one head. `rewrites/blending.py` joins them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipu_train.model.families.published import HEAD
from ipu_train.model.spec import ModelSpec, Tensor

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

NAME = "blend"


def _head(factory: LayerFactory, features: Tensor, num_classes: int) -> Tensor:
    return factory.dense(features, HEAD, num_classes)


#: It builds only the head. An `Architecture` of this name lists the networks as its `members`.
SPEC = ModelSpec(NAME, _head, HEAD, lambda _: 4, preprocess=lambda images: images)
