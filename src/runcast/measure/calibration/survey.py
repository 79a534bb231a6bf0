"""The default sweep of `calibrate`: rounds of one whole network, its operators, and random layers of every kind."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from runcast.measure.calibration.networks import NETWORKS, draw_network, network_workload
from runcast.measure.operators.builders import CHOICES
from runcast.measure.operators.configurations import build, is_own, trace_configuration
from runcast.measure.operators.distinct import Distinct
from runcast.measure.operators.in_place import step_totals
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.trace.counting import work_of
from runcast.trace.trace import Segment

ROUNDS = len(NETWORKS)

_OPERATOR_SECONDS = 0.015
_NETWORK_SECONDS = 0.3
_TRAINING_SHARE = 0.3
_MAIN_DTYPE_SHARE = 0.88
_ATTEMPTS = 30


class _Draws(random.Random):
    def size(self, low: int, high: int, multiple: int = 1) -> int:
        """Draws a size evenly over the doublings. Larger sizes are rounder, as in real models."""
        size = low * (high / low) ** self.random()
        multiple = max(multiple, 2 ** (math.floor(math.log2(size)) - 2)) if multiple > 1 else 1
        return max(low, round(size / multiple) * multiple)

    def chance(self, share: float) -> bool:
        return self.random() < share

    def images(self) -> dict[str, Any]:
        batch, size = 1 if self.chance(0.4) else self.size(2, 64), self.size(6, 160)
        return {"batch": batch, "image_size": size, "channels_last": self.chance(0.2)}

    def rows(self) -> dict[str, int]:
        return {"batch": self.size(16, 16384), "features": self.size(128, 8192, 32)}


def _linear(draw: _Draws) -> dict[str, Any]:
    batch = 1 if draw.chance(0.2) else draw.size(2, 16) if draw.chance(0.25) else draw.size(16, 8192, 2)
    inner, outer = draw.size(96, 6144, 32), draw.size(8000, 60000) if draw.chance(0.12) else draw.size(96, 6144, 32)
    return {
        "batch": batch,
        "in_features": inner,
        "out_features": outer,
        "bias": draw.chance(0.6),
        "input_major": draw.chance(0.3),
    }


def _conv2d(draw: _Draws) -> dict[str, Any]:
    shape = {
        **draw.images(),
        "in_channels": draw.size(16, 2048, 8),
        "out_channels": draw.size(16, 2048, 8),
        "bias": draw.chance(0.25),
    }
    if draw.chance(0.12):
        window, stride = draw.choice(((3, 1), (3, 2), (3, 2), (7, 2), (4, 4), (11, 4), (16, 16)))
        stem = {
            "in_channels": 3,
            "out_channels": draw.size(16, 96, 8) * (8 if window == 16 else 1),
            "image_size": draw.size(96, 320),
        }
        return {**shape, **stem, "kernel_size": window, "stride": stride}
    window = draw.choices((1, 3, 5), (10, 10, 1))[0]
    return {
        **shape,
        "kernel_size": window,
        "stride": 2 if draw.chance(0.2) else 1,
        "groups": draw.choice((2, 4, 8)) if draw.chance(0.1) else 1,
    }


def _attention(draw: _Draws) -> dict[str, Any]:
    heads, decode = draw.size(4, 32, 4), draw.chance(0.3)
    return {
        "batch": draw.size(1, 16),
        "heads": heads,
        "seq": draw.size(16, 2048),
        "queries": int(decode),
        "head_dim": draw.choice((32, 64, 64, 64, 96, 128)),
        "kv_heads": heads // 4 if draw.chance(0.2) else heads,
        "causal": draw.chance(0.4),
        "masked": draw.chance(0.3),
        "dropout": 0.1 if not decode and draw.chance(0.15) else 0.0,
    }


def _recurrent(draw: _Draws) -> dict[str, Any]:
    return {
        "batch": draw.size(1, 128),
        "seq": draw.size(12, 200),
        "input_size": draw.size(64, 1024, 8),
        "hidden_size": draw.size(96, 1536, 8),
    }


def _channels(draw: _Draws) -> dict[str, Any]:
    return {**draw.images(), "channels": draw.size(16, 1536, 8)}


# Operator -> (layers per round, how to draw one).
_LAYERS: dict[str, tuple[float, Callable[[_Draws], dict[str, Any]]]] = {
    "linear": (11, _linear),
    "conv2d": (10, _conv2d),
    "depthwise_conv2d": (
        3,
        lambda d: {**_channels(d), "kernel_size": d.choice((3, 3, 5, 7)), "stride": 2 if d.chance(0.25) else 1},
    ),
    "conv1d": (
        0.4,
        lambda d: {
            "batch": d.size(1, 8),
            "in_channels": d.size(32, 768, 8),
            "out_channels": d.size(32, 768, 8),
            "seq": d.size(100, 4000),
        },
    ),
    "bmm": (
        2,
        lambda d: {
            "batch": d.size(4, 256),
            "m": d.size(1, 1024),
            "n": d.size(16, 1024),
            "k": d.size(16, 512, 8),
            "transposed": d.chance(0.5),
        },
    ),
    "attention": (3, _attention),
    "lstm": (2, _recurrent),
    "gru": (0.8, _recurrent),
    "batch_norm": (2, _channels),
    "group_norm": (0.4, lambda d: {key: value for key, value in _channels(d).items() if key != "channels_last"}),
    "max_pool2d": (1, lambda d: {**_channels(d), "kernel_size": d.choice((2, 3))}),
    "avg_pool2d": (0.4, _channels),
    "layer_norm": (1, _Draws.rows),
    "rms_norm": (0.5, _Draws.rows),
    "softmax": (1.5, lambda d: {"batch": d.size(16, 16384), "features": d.size(32, 50000), "log": d.chance(0.5)}),
    "embedding": (
        0.6,
        lambda d: {"batch": d.size(16, 4096), "vocabulary": d.size(2000, 50000), "features": d.size(128, 1024, 32)},
    ),
    "elementwise": (12, lambda d: {**d.rows(), "function": d.choice(CHOICES["elementwise", "function"])}),
}


def survey(*, cpu: bool, threads: int, dtypes: Sequence[str], seed: int) -> Iterator[dict[str, Any]]:
    """Tasks, made as they are asked for. The first dtype gets most of them."""
    draw, distinct = _Draws(seed), Distinct(cpu=cpu)
    # Large enough to reach the device's steady rate and to outgrow its caches, and no larger.
    most_flops, most_bytes = (3e9 * threads**0.8, 160e6 * threads**0.3) if cpu else (2e11, 1e9)
    for number in range(ROUNDS):
        layers = [name for name, (rate, _) in _LAYERS.items() for _ in range(int(rate + draw.random()))]
        draw.shuffle(layers)
        for operator in layers:
            main = len(dtypes) == 1 or draw.chance(_MAIN_DTYPE_SHARE if cpu else 1 / len(dtypes))
            dtype = dtypes[0] if main else draw.choice(dtypes[1:])
            # A CPU without half-precision arithmetic emulates it, tens of times slower.
            limit = most_flops / (30 if cpu and dtype != "fp32" else 1)
            if segment := _draw_layer(operator, dtype, draw, limit, most_bytes):
                yield from ({**task, "seconds": _OPERATOR_SECONDS} for task in distinct.calls(segment, is_own))
        drawn = draw_network(number, draw)
        trace = trace_workload(network_workload(drawn, weights=False))
        for segment in trace.segments:
            yield from ({**task, "seconds": _OPERATOR_SECONDS} for task in distinct.calls(segment))
        described = {"operator": "network", "pass": drawn["mode"], "dtype": "fp32", "parameters": drawn}
        yield {**described, **step_totals(trace, cpu=cpu), "network": drawn, "seconds": _NETWORK_SECONDS}


def _draw_layer(operator: str, dtype: str, draw: _Draws, most_flops: float, most_bytes: float) -> Segment | None:
    trains = draw.chance(_TRAINING_SHARE)
    optimizer = draw.choices(("none", "adamw", "adam", "sgd"), (14, 3, 1, 2))[0]
    for _ in range(_ATTEMPTS):
        parameters = _LAYERS[operator][1](draw)
        forward = trace_configuration(build(operator, parameters, dtype, "meta", backward=False))
        works = [work_of(op.call) for op in forward.ops]
        share = 0.5 if trains else 1
        if (
            sum(work.flops for work in works) <= share * most_flops
            and sum(work.read_bytes + work.written_bytes for work in works) <= share * most_bytes
        ):
            return (
                trace_configuration(build(operator, parameters, dtype, "meta", backward=True), optimizer=optimizer)
                if trains
                else forward
            )
    return None
