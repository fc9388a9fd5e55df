"""The recipes' update rules, a file each. Importing them does not load TensorFlow."""

from __future__ import annotations

import importlib

from ipu_train.optimizers.rules.base import UpdateRule


def _rule(module: str, name: str) -> type[UpdateRule]:
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


RULES = {
    "sgd": _rule("sgd", "SGD"),
    "adamw": _rule("adamw", "AdamW"),
    "rmsprop": _rule("rmsprop", "RMSprop"),
    "lars": _rule("lars", "LARS"),
    "muon": _rule("muon", "Muon"),
    "addsign": _rule("sign", "AddSign"),
    "powersign": _rule("sign", "PowerSign"),
}
