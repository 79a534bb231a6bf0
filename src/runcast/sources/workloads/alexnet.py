"""AlexNet in its single-tower form (Krizhevsky 2014), the one that PyTorch benchmarks use."""

from collections import OrderedDict

from torch import nn


def alexnet() -> nn.Module:
    def convolution(inputs: int, outputs: int, size: int, stride: int = 1, *, pool: bool = False) -> list[nn.Module]:
        layers = [nn.Conv2d(inputs, outputs, size, stride, padding=min(size // 2, 2)), nn.ReLU(inplace=True)]
        return [*layers, nn.MaxPool2d(3, 2)] if pool else layers

    def dense(inputs: int) -> list[nn.Module]:
        return [nn.Dropout(), nn.Linear(inputs, 4096), nn.ReLU(inplace=True)]

    features = nn.Sequential(
        *convolution(3, 64, 11, 4, pool=True),
        *convolution(64, 192, 5, pool=True),
        *convolution(192, 384, 3),
        *convolution(384, 256, 3),
        *convolution(256, 256, 3, pool=True),
    )
    classifier = nn.Sequential(*dense(256 * 6 * 6), *dense(4096), nn.Linear(4096, 1000))
    return nn.Sequential(
        OrderedDict(features=features, avgpool=nn.AdaptiveAvgPool2d(6), flatten=nn.Flatten(), classifier=classifier)
    )
