"""The recipes' update rules, a file each. Importing this table does not load TensorFlow."""

from __future__ import annotations

import importlib
from typing import Any

from ipu_train.config.values import Parser, boolean, integer, number, positive


class Rule:
    """Where an `UpdateRule` class is, and a parser for each key of its `optimizer-params`."""

    def __init__(self, location: str, **parameters: Parser) -> None:
        self._module, _, self._name = location.partition(".")
        self.parameters = parameters

    def load(self) -> Any:
        return getattr(importlib.import_module(f"{__name__}.{self._module}"), self._name)


_DECAY = number(below=1)
_MOMENTUM = {"momentum": _DECAY, "nesterov": boolean}
_SIGN = {"mu": number(most=1), "alpha": positive, "clip": positive}

RULES = {
    "sgd": Rule("sgd.SGD", **_MOMENTUM),
    "adamw": Rule("adamw.AdamW", beta_1=_DECAY, beta_2=_DECAY, epsilon=number()),
    "rmsprop": Rule(
        "rmsprop.RMSprop",
        momentum=_DECAY,
        epsilon=number(),
        rho=_DECAY,
        base_decay_exponent=number(-126, 0),
    ),
    "lars": Rule("lars.LARS", **_MOMENTUM, weight_decay=number(), eeta=number(), epsilon=number()),
    "muon": Rule(
        "muon.Muon",
        **_MOMENTUM,
        steps=integer(1, 100),
        renormalize=boolean,
        sgd_momentum=_DECAY,
        sgd_rate_ratio=number(),
    ),
    "addsign": Rule("sign.AddSignClip", **_SIGN),
    "powersign": Rule("sign.PowerSignClip", **_SIGN),
}
