"""`cifar_resnet20` and `resnet50` in PyTorch, layer for layer."""

from __future__ import annotations

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class HalvedAndPadded(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))


def cifar_resnet20() -> nn.Module:
    layers, channels = [*_convolution(3, 16, 3), nn.ReLU(inplace=True)], 16
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        branch = _branch((channels, width, 3, width // channels), (width, width, 3, 1))
        layers.append(Residual(branch, HalvedAndPadded() if width > channels else nn.Identity()))
        channels = width
    return _classifier(layers, channels, 10)


def resnet50() -> nn.Module:
    layers = [*_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride, wide = 2 if block == 0 and width > 64 else 1, 4 * width
            branch = _branch(
                (channels, width, 1, 1), (width, width, 3, stride), (width, wide, 1, 1)
            )
            shortcut = nn.Identity() if block else _branch((channels, wide, 1, stride))
            layers.append(Residual(branch, shortcut))
            channels = wide
    return _classifier(layers, channels, 1000)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _branch(*convolutions: tuple[int, int, int, int]) -> nn.Module:
    layers = [x for each in convolutions for x in (*_convolution(*each), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])


def _classifier(layers: list[nn.Module], channels: int, classes: int) -> nn.Module:
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)
