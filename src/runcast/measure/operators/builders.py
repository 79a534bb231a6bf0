"""The operators that `record` knows. Each takes its parameters and gives (module or function, inputs)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Built = tuple[Callable[..., Any], tuple[torch.Tensor, ...]]

OPERATORS: dict[str, Callable[..., Built]] = {}

_UNARY: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(functional, name) for name in ("relu", "relu6", "leaky_relu", "gelu", "silu", "mish")},
    **{name: getattr(functional, name) for name in ("hardswish", "hardsigmoid", "softplus", "elu")},
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "exp", "neg", "clone")},
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "square": lambda x: x**2,
    "cube": lambda x: x**3,
    "scale": lambda x: x * 0.5,
    "shift": lambda x: x + 1.0,
    "dropout": partial(functional.dropout, p=0.1),
    "transpose": lambda x: x.t().contiguous(),
    "split_heads": lambda x: x.unflatten(1, (-1, min(64, x.shape[1] & -x.shape[1]))).transpose(0, 1).contiguous(),
    "row_mean": lambda x: x.mean(-1),
    "column_sum": lambda x: x.sum(0),
}
_BINARY: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div")},
    "add_bias": lambda x, y: x + y[0],
    "scale_rows": lambda x, y: x * y[:, :1],
    "cat": lambda x, y: torch.cat((x, y), -1),
}
CHOICES = {("elementwise", "function"): (*_BINARY, *_UNARY)}


def _operator(build: Callable[..., Built]) -> Callable[..., Built]:
    OPERATORS[build.__name__] = build
    return build


class _InputMajorLinear(nn.Linear):
    """The weight is stored as [in, out], as in GPT-2."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weight.view(self.in_features, -1).t(), self.bias)


def _images(batch: int, channels: int, size: int, channels_last: bool) -> tuple[torch.Tensor]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return (torch.randn(batch, channels, size, size).contiguous(memory_format=layout),)


@_operator
def linear(
    batch: int = 64, in_features: int = 1024, out_features: int = 1024, bias: bool = True, input_major: bool = False
) -> Built:
    layer = (_InputMajorLinear if input_major else nn.Linear)(in_features, out_features, bias)
    return layer, (torch.randn(batch, in_features),)


@_operator
def bmm(batch: int = 8, m: int = 128, n: int = 128, k: int = 64, transposed: bool = False) -> Built:
    right = torch.randn(batch, n, k).mT if transposed else torch.randn(batch, k, n)
    return torch.bmm, (torch.randn(batch, m, k), right)


@_operator
def conv2d(
    batch: int = 1,
    in_channels: int = 64,
    out_channels: int = 64,
    image_size: int = 56,
    kernel_size: int = 3,
    stride: int = 1,
    groups: int = 1,
    bias: bool = False,
    channels_last: bool = False,
) -> Built:
    padding = (kernel_size - 1) // 2 if stride < kernel_size else 0
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=bias)
    if channels_last:
        layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return layer, _images(batch, in_channels, image_size, channels_last)


@_operator
def depthwise_conv2d(
    batch: int = 1,
    channels: int = 64,
    image_size: int = 56,
    kernel_size: int = 3,
    stride: int = 1,
    channels_last: bool = False,
) -> Built:
    return conv2d(batch, channels, channels, image_size, kernel_size, stride, channels, False, channels_last)


@_operator
def conv1d(
    batch: int = 1, in_channels: int = 64, out_channels: int = 64, seq: int = 1000, kernel_size: int = 3
) -> Built:
    layer = nn.Conv1d(in_channels, out_channels, kernel_size, padding=(kernel_size - 1) // 2)
    return layer, (torch.randn(batch, in_channels, seq),)


def _recurrent(cell: Callable[..., nn.Module]) -> Callable[..., Built]:
    def build(
        batch: int = 8,
        seq: int = 32,
        input_size: int = 256,
        hidden_size: int = 256,
        layers: int = 1,
        bidirectional: bool = False,
    ) -> Built:
        return cell(input_size, hidden_size, layers, bidirectional=bidirectional), (
            torch.randn(seq, batch, input_size),
        )

    return build


OPERATORS |= {"lstm": _recurrent(nn.LSTM), "gru": _recurrent(nn.GRU)}


@_operator
def attention(
    batch: int = 1,
    heads: int = 12,
    seq: int = 256,
    head_dim: int = 64,
    kv_heads: int = 0,
    queries: int = 0,
    causal: bool = False,
    masked: bool = False,
    dropout: float = 0.0,
) -> Built:
    """Builds scaled dot-product attention.

    `kv_heads` of 0 is as many as `heads`, and `queries` of 0 as many as `seq`. One query is a decode step.
    """
    queries, kv_heads = queries or seq, kv_heads or heads
    query = torch.randn(batch, queries, heads, head_dim).transpose(1, 2)
    key, value = (torch.randn(batch, kv_heads, seq, head_dim) for _ in range(2))
    mask = (torch.ones(batch, 1, queries, seq, dtype=torch.bool),) if masked else ()
    settings = {
        "dropout_p": dropout,
        "is_causal": causal and not masked and queries > 1,
        "enable_gqa": kv_heads != heads,
    }
    return partial(functional.scaled_dot_product_attention, **settings), (query, key, value, *mask)  # type: ignore[arg-type]


@_operator
def layer_norm(batch: int = 256, features: int = 1024) -> Built:
    return nn.LayerNorm(features), (torch.randn(batch, features),)


@_operator
def rms_norm(batch: int = 256, features: int = 1024) -> Built:
    return nn.RMSNorm(features), (torch.randn(batch, features),)


@_operator
def batch_norm(batch: int = 8, channels: int = 64, image_size: int = 56, channels_last: bool = False) -> Built:
    return nn.BatchNorm2d(channels), _images(batch, channels, image_size, channels_last)


@_operator
def group_norm(batch: int = 8, channels: int = 64, image_size: int = 56, groups: int = 8) -> Built:
    return nn.GroupNorm(groups, channels), _images(batch, channels, image_size, False)


@_operator
def max_pool2d(
    batch: int = 8, channels: int = 64, image_size: int = 56, kernel_size: int = 3, channels_last: bool = False
) -> Built:
    return nn.MaxPool2d(kernel_size, 2, (kernel_size - 1) // 2), _images(batch, channels, image_size, channels_last)


@_operator
def avg_pool2d(
    batch: int = 8, channels: int = 64, image_size: int = 56, kernel_size: int = 2, channels_last: bool = False
) -> Built:
    return nn.AvgPool2d(kernel_size, 2, (kernel_size - 1) // 2), _images(batch, channels, image_size, channels_last)


@_operator
def softmax(batch: int = 256, features: int = 1024, log: bool = False) -> Built:
    return nn.LogSoftmax(-1) if log else nn.Softmax(-1), (torch.randn(batch, features),)


@_operator
def embedding(batch: int = 256, vocabulary: int = 30000, features: int = 256) -> Built:
    return nn.Embedding(vocabulary, features), (torch.randint(vocabulary, (batch,)),)


@_operator
def elementwise(function: str = "add", batch: int = 256, features: int = 1024) -> Built:
    arity = 2 if function in _BINARY else 1
    inputs = tuple(torch.randn(batch, features) for _ in range(arity))
    return (_BINARY | _UNARY)[function], inputs
