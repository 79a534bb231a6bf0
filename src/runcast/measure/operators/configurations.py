"""An operator at one choice of parameters, built so that it can be traced or run."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

from runcast.base.errors import RuncastError, did_you_mean
from runcast.measure.operators.builders import OPERATORS
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.sources.workloads.factories import find_function
from runcast.sources.workloads.naming import is_factory
from runcast.sources.workloads.tensors import DTYPES, map_tensors, tensors_in
from runcast.sources.workloads.workload import Workload
from runcast.trace.trace import Op, Segment
from runcast.trace.workload_options import Options

_OTHER_NAMES = {"conv": "conv2d", "depthwise": "depthwise_conv2d", "sdpa": "attention", "matmul": "bmm"}


class _Wrapper(nn.Module):
    def __init__(self, operator: Callable[..., Any]) -> None:
        super().__init__()
        self.operator = operator

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.operator(*args, **kwargs)


@dataclass(frozen=True, slots=True)
class Configuration:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def operator_name(name: str) -> str:
    """A built-in operator's own name, whatever the case or separators."""
    known = {key.replace("_", ""): own for key, own in ({own: own for own in OPERATORS} | _OTHER_NAMES).items()}
    if (folded := name.strip().lower().replace("_", "").replace("-", "")) not in known:
        raise RuncastError(
            f'unknown operator "{name}".{did_you_mean(name, OPERATORS)} Choose from {", ".join(OPERATORS)}; '
            "or give your own as file.py:function, a sweep as FILE.toml, or a model with --model."
        )
    return known[folded]


@cache
def find_builder(operator: str) -> Callable[..., Any]:
    if not is_factory(operator):
        return OPERATORS[operator_name(operator)]
    return find_function(operator)[1]


def build(
    operator: str, parameters: Mapping[str, Any], dtype: str, device: torch.device | str, *, backward: bool
) -> Configuration:
    builder = find_builder(operator)
    given = {**parameters, **({"dtype": DTYPES[dtype]} if "dtype" in inspect.signature(builder).parameters else {})}
    with torch.device(device):
        made = builder(**given)
    if not isinstance(made, tuple | list) or len(made) not in (2, 3) or not callable(made[0]):
        raise RuncastError("an operator's function must return (module or function, args), or add kwargs as a third.")
    function, args, kwargs = made[0], made[1], made[2] if len(made) == 3 else {}
    module = _Wrapper(function if isinstance(function, nn.Module) else _Wrapper(function))

    def prepare(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.to(device)
        return tensor.detach().to(device, DTYPES[dtype]).requires_grad_(backward)

    args, kwargs = map_tensors(
        prepare, (tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))
    )
    return Configuration(module.to(device, DTYPES[dtype]).train(backward), args, kwargs)


def _dense_loss(output: Any) -> torch.Tensor:
    # A bare sum would hand back one broadcast number as the gradient, which no layer inside a network gets.
    return (tensors_in(output)[0] * 2).sum()


def trace_configuration(configuration: Configuration, *, optimizer: str = "none") -> Segment:
    options = Options(mode="train" if configuration.module.training else "forward", optimizer=optimizer)
    workload = Workload(
        "operator", configuration.module, configuration.args, configuration.kwargs, options, _dense_loss
    )
    return trace_workload(workload).segments[0]


def is_own(op: Op) -> bool:
    """Whether an op of a traced configuration is the operator's or the optimizer's, and not the loss's."""
    return op.module != "" or op.phase == "optimizer"
