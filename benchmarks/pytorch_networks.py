"""The networks of the speed benchmark in PyTorch, layer for layer."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module, relu: bool = True) -> None:
        super().__init__()
        self.branch, self.shortcut, self.relu = branch, shortcut, relu

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        total = self.branch(x).add_(self.shortcut(x))
        return total.relu_() if self.relu else total


class HalvedAndPadded(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))


class ConvNextBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mlp, self.scale = _mlp(width), nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.mlp(self.depthwise(x).permute(0, 2, 3, 1)) * self.scale
        return x + y.permute(0, 3, 1, 2)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.projections = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.heads, self.output, self.mlp = heads, nn.Linear(width, width), _mlp(width)
        self.scales = nn.ParameterList([torch.ones(width), torch.ones(width)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        by_head = self.projections(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*by_head.unbind())
        x = x + self.output(mixed.transpose(1, 2).flatten(2)) * self.scales[0]
        return x + self.mlp(x) * self.scales[1]


class Tokens(nn.Module):
    """A class token and the patches, with their positions. Those are cut to size, not resized."""

    def __init__(self, width: int, patch: int, most: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.positions = nn.Parameter(0.02 * torch.randn(most, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = nn.functional.pad(self.patches(x).flatten(2).transpose(1, 2), (0, 0, 1, 0))
        return tokens + self.positions[: tokens.shape[1]]


class ClassTokenAndMeanPatch(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x[:, 0], x[:, 1:].mean(1)], 1)


def cifar_resnet20() -> nn.Module:
    layers, channels = [*_convolution(3, 16, 3), nn.ReLU(inplace=True)], 16
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        branch = _branch((channels, width, 3, width // channels), (width, width, 3, 1))
        layers.append(Residual(branch, HalvedAndPadded() if width > channels else nn.Identity()))
        channels = width
    return _classifier(layers, channels, 10)


def resnet18() -> nn.Module:
    return _resnet((2, 2, 2, 2), bottleneck=False)


def resnet50() -> nn.Module:
    return _resnet((3, 4, 6, 3), bottleneck=True)


def mobilenet_v2() -> nn.Module:
    layers, channels = [*_convolution(3, 32, 3, 2), nn.ReLU6(inplace=True)], 32
    widths, counts = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
    for width, count, stride in zip(widths, counts, (1, 2, 2, 2, 1, 2, 1)):
        for block in range(count):
            wide = channels if width == widths[0] else 6 * channels
            expand = [(channels, wide, 1, 1)] if wide > channels else []
            depthwise = (wide, wide, 3, 1 if block else stride, wide)
            branch = _branch(*expand, depthwise, (wide, width, 1, 1), activation=nn.ReLU6)
            layers.append(Residual(branch, nn.Identity(), relu=False) if block else branch)
            channels = width
    layers += [*_convolution(channels, 1280, 1), nn.ReLU6(inplace=True)]
    return _classifier(layers, 1280, 1000)


def convnext_tiny() -> nn.Module:
    layers = [nn.Conv2d(3, 96, 4, 4), ChannelNorm(96)]
    for width, count in zip((96, 192, 384, 768), (3, 3, 9, 3)):
        if width > 96:
            layers += [ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)]
        layers += [ConvNextBlock(width) for _ in range(count)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(768), nn.Linear(768, 1000)]
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


def dinov2_small() -> nn.Module:
    """For images of up to 224 pixels."""
    layers = [Tokens(384, 14, 257), *(TransformerBlock(384, 6) for _ in range(12))]
    head = [nn.LayerNorm(384), ClassTokenAndMeanPatch(), nn.Linear(768, 1000)]
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


def speedrun() -> nn.Module:
    """The record's, whose maps are a pixel smaller than ours, with the whitening's bias frozen."""
    layers, channels = [nn.Conv2d(3, 24, 2).requires_grad_(False), nn.GELU()], 24
    for width in (64, 256, 256):
        for pools in ([nn.MaxPool2d(2)], []):
            convolution, norm = _convolution(channels, width, 3)
            norm.weight.requires_grad_(False)
            layers += [convolution, *pools, norm, nn.GELU()]
            channels = width
    head = [nn.MaxPool2d(3), nn.Flatten(), nn.Linear(channels, 10, bias=False)]
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


def _resnet(counts: Sequence[int], bottleneck: bool) -> nn.Module:
    layers = [*_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, count in zip((64, 128, 256, 512), counts):
        for block in range(count):
            stride, wide = 2 if block == 0 and width > 64 else 1, 4 * width if bottleneck else width
            shapes = [(channels, width, 3, stride), (width, width, 3, 1)]
            if bottleneck:
                shapes = [(channels, width, 1, 1), (width, width, 3, stride), (width, wide, 1, 1)]
            shortcut = nn.Identity() if channels == wide else _branch((channels, wide, 1, stride))
            layers.append(Residual(_branch(*shapes), shortcut))
            channels = wide
    return _classifier(layers, channels, 1000)


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _branch(*convolutions: Sequence[int], activation: type = nn.ReLU) -> nn.Module:
    layers = [x for each in convolutions for x in (*_convolution(*each), activation(inplace=True))]
    return nn.Sequential(*layers[:-1])


def _mlp(width: int) -> nn.Module:
    expand, reduce = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    return nn.Sequential(nn.LayerNorm(width), expand, nn.GELU(), reduce)


def _classifier(layers: list[nn.Module], channels: int, classes: int) -> nn.Module:
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)
