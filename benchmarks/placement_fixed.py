"""`runcast.place` at one shape against eager, each single backend and torch.compile, all interleaved in one race.

fp32, batch 1, random weights. The race is separate from the planner's own, so its noise cannot flatter the choice.

    python benchmarks/placement_fixed.py [--threads 1] [--models resnet-50,alexnet-lrn] [--no-compile] [--seconds 1]
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import timm
import torch
from torch import Tensor, nn

import runcast
from runcast.base.timing.clocks import WALL
from runcast.base.timing.sampling import Budget, race, time_once
from runcast.placement.capture.checking import relative_error
from runcast.placement.capture.snapshot import reachable_tensors
from runcast.placement.placer import Settings, prepare
from runcast.placement.planning.plan_runner import PlanRunner, RestingClock
from runcast.placement.runtime.pipeline import merge
from runcast.sources.workloads.loading import load_workload
from runcast.trace.workload_options import Options

Case = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]

MAX_OVER_BEST_SINGLE, MAX_ERROR = 1.05, 1e-4
MAX_PLANNING_PASSES, MAX_RELOADING_PASSES = 600, 120


def named(name: str, **options: Any) -> Case:
    workload = load_workload(name, options=Options(**options), weights=True)
    return workload.module.eval(), workload.args, dict(workload.kwargs)


class BranchingResNet(nn.Module):
    """ResNet-50 that leaves early when its first half sees next to nothing."""

    def __init__(self) -> None:
        super().__init__()
        net = named("timm:resnet50")[0]
        self.front = nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool, net.layer1, net.layer2)
        self.back = nn.Sequential(net.layer3, net.layer4, net.global_pool, net.fc)
        self.early = nn.Linear(512, 1000)

    def forward(self, image: Tensor) -> Tensor:
        features = self.front(image)
        if features.amax() < 1e-6:
            return self.early(features.mean((2, 3)))
        return self.back(features)


class MobileUNet(nn.Module):
    """A segmentation network: a MobileNetV2 encoder, and a U-Net decoder of two 3x3 convolutions per scale."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = timm.create_model("mobilenetv2_100", features_only=True)
        *skips, deepest = self.encoder.feature_info.channels()
        widths = [deepest, 256, 128, 64, 32]
        self.decoder = nn.ModuleList(
            nn.Sequential(*self.layer(before + skip, after), *self.layer(after, after))
            for (before, after), skip in zip(pairwise(widths), reversed(skips), strict=True)
        )
        self.head = nn.Conv2d(widths[-1], 21, 1)

    @staticmethod
    def layer(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    def forward(self, image: Tensor) -> Tensor:
        *skips, features = self.encoder(image)
        for block, skip in zip(self.decoder, reversed(skips), strict=True):
            features = block(torch.cat([nn.functional.interpolate(features, scale_factor=2), skip], 1))
        return self.head(features)


def alexnet_with_lrn() -> Case:
    """The normalisation of the 2012 network, after each of the first two ReLUs."""
    model, args, kwargs = named("alexnet")
    for position in (5, 2):
        model.features.insert(position, nn.LocalResponseNorm(5, 1e-4, 0.75, 2.0))
    return model.eval(), args, kwargs


CASES: dict[str, Callable[[], Case]] = {
    "resnet-50": partial(named, "timm:resnet50"),
    "mobilenet-v2": partial(named, "timm:mobilenetv2_100"),
    "distilbert": partial(named, "distilbert", task="base", seq=128),
    "branching-resnet": lambda: (BranchingResNet().eval(), (torch.randn(1, 3, 224, 224),), {}),
    "alexnet-lrn": alexnet_with_lrn,
    "mobile-unet": lambda: (MobileUNet().eval(), (torch.randn(1, 3, 224, 224),), {}),
}


def build(name: str) -> Case:
    """timm starts each block's last norm at zero, which would hide the block from the error."""
    torch.manual_seed(0)
    model, args, kwargs = CASES[name]()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and not module.weight.any():
            module.weight.fill_(0.5)
    return model, args, kwargs


def single_backends(case: Case, names: list[str]) -> dict[str, Callable[[], None]]:
    """Each backend with all of the model that it can take, and no planner."""
    model, args, kwargs = case
    problem, *_ = prepare(model, [(args, kwargs)], Settings(), is_fragment=False, is_checked=False)
    runner = PlanRunner(problem)
    for name in names:
        plan = []
        for nodes in (capture.graph.nodes for capture in problem.captures):
            lacked = problem.roster.present[name].lacks(nodes)
            plan.append(merge(range(len(nodes) + 1), ["eager" if node in lacked else name for node in nodes]))
        if not runner.enter(name, tuple(plan)):
            raise RuntimeError(runner.dropped[name])
    return {name: runner.timed_call(name) for name in names}


def measure(name: str, with_compile: bool, seconds: float) -> dict[str, Any]:
    model, args, kwargs = case = build(name)
    runners: dict[str, Callable[[], object]] = {"eager": partial(model, *args, **kwargs)}
    placed = []
    # An empty home: neither a plan nor a translated operator is left from an earlier run.
    with tempfile.TemporaryDirectory() as os.environ["RUNCAST_HOME"]:
        planning_seconds, reloading_seconds = (time_once(lambda: placed.append(runcast.place(*case))) for _ in range(2))
        print(placed[0].report, file=sys.stderr)
        report = placed[-1].report
        runners["placed"] = partial(placed[-1], *args, **kwargs)
        runners |= single_backends(case, [b.name for b in report.backends[1:] if b.name in report.race_seconds])
    if with_compile:
        runners["torch.compile"] = partial(torch.compile(model), *args, **kwargs)
    error = max(map(relative_error, reachable_tensors(runners["placed"]()), reachable_tensors(runners["eager"]())))
    budget = Budget(
        seconds=seconds, min_samples=15, uncertainty=0, warmup_calls=2, warmup_seconds=0, min_sample_seconds=0.04
    )
    samples = race(runners, budget=budget, clock=RestingClock(WALL, torch.get_num_threads()))

    def ratio(top: str, bottom: str) -> float:
        return median(a / b for a, b in zip(samples[top].seconds, samples[bottom].seconds, strict=True))

    rivals = [key for key in samples if key not in ("placed", "torch.compile")]
    best_single = max(rivals, key=partial(ratio, "placed"))
    eager_seconds = samples["eager"].median_seconds
    return {
        "model": name,
        "threads": torch.get_num_threads(),
        "plan": report.winner,
        "backends_used": sorted({layer.backend for layer in report.layers}),
        "eager_seconds": eager_seconds,
        "speedups": {key: ratio("eager", key) for key in samples if key != "eager"},
        "best_single": best_single,
        "over_best_single": ratio("placed", best_single),
        "relative_error": error,
        "planning_passes": planning_seconds / eager_seconds,
        "reloading_passes": reloading_seconds / eager_seconds,
        "was_reloaded": report.reused,
        "planner_race_seconds": report.race_seconds,
    }


def shortfalls(row: dict[str, Any]) -> list[str]:
    limits = {"over_best_single": MAX_OVER_BEST_SINGLE, "relative_error": MAX_ERROR}
    if row["model"] == "resnet-50":
        limits |= {"planning_passes": MAX_PLANNING_PASSES, "reloading_passes": MAX_RELOADING_PASSES}
    missed = [f"{key} is {row[key]:.3g}, above {limit}" for key, limit in limits.items() if row[key] > limit]
    return [f"{row['model']}: {text}" for text in missed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--models", default=",".join(CASES))
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on each runner")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    missed = []
    for name in arguments.models.split(","):
        row = measure(name, not arguments.no_compile, arguments.seconds)
        print(json.dumps(row), flush=True)
        missed += shortfalls(row)
    for text in missed:
        print(f"short of target: {text}", file=sys.stderr)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
