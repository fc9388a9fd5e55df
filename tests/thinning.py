"""Deep networks with only one block of each kind. Tracing a run takes time for each layer."""

import inspect
import sys

from ipu_train.compat import keras
from ipu_train.model.families import cifar_resnet, mobilenet, resnet

# Group norm's 32 groups still have two channels each.
_WIDEST = 64
_RESNET_BLOCKS = ("conv2_block1", "conv2_block2", "conv3_block1")


def thin_resnets(monkeypatch, is_kept):
    """Keeps the blocks for whose names `is_kept` is true, and narrows the wide ones."""

    def thinned(block):
        def build(factory, x, name, width, *arguments):
            return block(factory, x, name, min(width, _WIDEST), *arguments) if is_kept(name) else x

        return build

    monkeypatch.setattr(resnet, "_block", thinned(resnet._block))
    monkeypatch.setattr(cifar_resnet, "_cifar_block", thinned(cifar_resnet._cifar_block))


def thin_out(monkeypatch, name):
    """Keeps a block with a shortcut and one with a stride. Other models stay as they are."""
    if name.startswith("keras:"):
        application = inspect.unwrap(getattr(keras.applications, name[len("keras:") :]))
        _APPLICATIONS[name](monkeypatch, sys.modules[application.__module__])
    elif name == "mobilenetv3_large":
        _thin_mobilenet_v3(monkeypatch)
    elif name.startswith(("resnet", "cifar_resnet")):
        thin_resnets(monkeypatch, lambda block: block in _RESNET_BLOCKS)


def _thin_mobilenet_v3(monkeypatch):
    first, *_, last = mobilenet._LARGE.stages
    variant = mobilenet._LARGE._replace(stages=[first, last[:2]], relu_stages=1)
    monkeypatch.setattr(mobilenet, "_LARGE", variant)


def _thin_mobilenet_v2(monkeypatch, module):
    block = module._inverted_res_block

    def first_three(x, block_id, **arguments):
        return block(x, block_id=block_id, **arguments) if block_id < 3 else x

    monkeypatch.setattr(module, "_inverted_res_block", first_three)


def _thin_efficientnet(monkeypatch, module):
    monkeypatch.setattr(module, "DEFAULT_BLOCKS_ARGS", module.DEFAULT_BLOCKS_ARGS[:2])


def _thin_convnext(monkeypatch, module):
    sizes = {"depths": [1, 1, 0, 0], "projection_dims": [16, 24, 32, 40]}
    monkeypatch.setitem(module.MODEL_CONFIGS, "tiny", {**module.MODEL_CONFIGS["tiny"], **sizes})


_APPLICATIONS = {
    "keras:MobileNetV2": _thin_mobilenet_v2,
    "keras:EfficientNetB0": _thin_efficientnet,
    "keras:ConvNeXtTiny": _thin_convnext,
}
