"""One placement for a range of shapes against eager and each backend set up by hand, raced at every shape.

DistilBERT over 50 mixed lengths and ResNet-50 over batches 1 to 16, with random weights, in fp32 and int8. The rivals
use torch's exporter and ONNX Runtime's quantiser directly. A shape that misses a target in a short race is raced again
at length, and the long race counts. `placement_fixed.py` has more models, at one shape each.

    python benchmarks/placement.py [--threads 1] [--models distilbert,resnet-50] [--image-size 224] [--max-length 128]
"""

import argparse
import copy
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
from placement_fixed import build
from torch import Tensor, nn

import runcast
from runcast.base.timing.clocks import WALL
from runcast.base.timing.noise import busy_warning
from runcast.base.timing.samples import Samples
from runcast.base.timing.sampling import Budget, race, time_once
from runcast.placement.backends import onnxruntime, openvino
from runcast.placement.capture.checking import relative_error
from runcast.placement.capture.exporting import hushed
from runcast.placement.planning.plan_runner import RestingClock

Runner = Callable[..., Tensor]

TOLERANCES = {"fp32": 1e-4, "int8": 0.1}
MAX_OVER_BEST, MAX_OVER_EAGER = 1.05, 1.0
SHORT = Budget(seconds=0, min_samples=3, max_samples=3, warmup_calls=0, warmup_seconds=0, min_sample_seconds=0)
LONG = replace(SHORT, seconds=1, min_samples=11, max_samples=51, uncertainty=0)
HOPELESS = 1.8  # what is this many times slower in a first call does not run again


@dataclass(frozen=True)
class Case:
    model: nn.Module
    example: tuple[Tensor, ...]
    axis: int
    calls: list[tuple[Tensor, ...]]


class HiddenStates(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def distilbert(arguments: argparse.Namespace) -> Case:
    def text(length: int) -> tuple[Tensor, ...]:
        return torch.randint(30_000, (1, length)), torch.ones(1, length, dtype=torch.long)

    lengths = [8, arguments.max_length, *random.Random(0).sample(range(9, arguments.max_length), 48)]
    return Case(HiddenStates(build("distilbert")[0]).eval(), text(32), 1, [*map(text, lengths)])


def resnet(arguments: argparse.Namespace) -> Case:
    def images(batch: int) -> tuple[Tensor, ...]:
        return (torch.randn(batch, 3, arguments.image_size, arguments.image_size),)

    return Case(build("resnet-50")[0], images(2), 0, [*map(images, range(1, 17))])


CASES = {"distilbert": distilbert, "resnet-50": resnet}


def on_both_runtimes(path: Path, form: str) -> dict[str, Runner]:
    threads, runtime = torch.get_num_threads(), onnxruntime._import()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino._import().Core().compile_model(path, "CPU", settings).create_infer_request()

    def on_onnxruntime(*tensors: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {n: t.numpy() for n, t in zip(names, tensors, strict=True)})[0])

    def on_openvino(*tensors: Tensor) -> Tensor:
        return torch.from_numpy(request.infer([tensor.numpy() for tensor in tensors], share_inputs=True)[0])

    return {f"onnxruntime{form}": on_onnxruntime, f"openvino{form}": on_openvino}


def by_hand(case: Case, folder: Path) -> dict[str, dict[str, Runner]]:
    from onnxruntime import quantization

    plain, folded, dynamic, static = (folder / f"{name}.onnx" for name in ("plain", "folded", "dynamic", "static"))
    shapes = tuple({case.axis: torch.export.Dim.DYNAMIC} for _ in case.example)
    is_text = case.axis == 1
    with hushed():
        program = torch.onnx.export(case.model, case.example, dynamic_shapes=shapes, verbose=False)
        program.save(plain, external_data=False)
        quantization.quant_pre_process(plain, folded, skip_symbolic_shape=True)
        feeds = iter([{p.name: t.numpy() for p, t in zip(program.model.graph.inputs, case.example, strict=True)}])
        quantization.quantize_static(
            folded,
            static,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["MatMul", "Gemm"] if is_text else None,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
        )
        if is_text:
            quantization.quantize_dynamic(folded, dynamic)
    fp32 = {"eager": case.model, **on_both_runtimes(plain, "")}
    if not is_text:
        twin = copy.deepcopy(case.model).to(memory_format=torch.channels_last)
        fp32["channels-last"] = lambda images: twin(images.contiguous(memory_format=torch.channels_last))
    int8 = on_both_runtimes(static, " static") | (on_both_runtimes(dynamic, " dynamic") if is_text else {})
    return {"fp32": fp32, "int8": int8}


def ratio(samples: dict[str, Samples], top: str, bottom: str) -> float:
    return median(a / b for a, b in zip(samples[top].seconds, samples[bottom].seconds, strict=True))


def at_shape(
    inputs: Sequence[Tensor], placed: dict[str, Runner], rivals: dict[str, dict[str, Runner]]
) -> dict[str, dict[str, Any]]:
    runners = {name: partial(run, *inputs) for table in (placed, *rivals.values()) for name, run in table.items()}
    outputs, once = {}, {}
    for name, run in runners.items():
        once[name] = time_once(lambda name=name, run=run: outputs.update({name: run()}))
    errors = {name: relative_error(output, outputs["eager"]) for name, output in outputs.items()}
    clock = RestingClock(WALL, torch.get_num_threads())
    rows = {}
    for precision in placed:
        # If no rival is within the tolerance, the placed module is held to them all.
        fit = [name for name in rivals[precision] if errors[name] <= TOLERANCES[precision]] or rivals[precision]
        close = [name for name in fit if once[name] <= HOPELESS * min(map(once.get, fit))]
        samples = race({name: runners[name] for name in (precision, *close)}, budget=SHORT, clock=clock)
        best = min(close, key=lambda name: samples[name].median_seconds)
        over_eager = samples[precision].median_seconds / once["eager"]
        if over_eager > 1 / HOPELESS:
            pair = race({name: runners[name] for name in (precision, "eager")}, budget=SHORT, clock=clock)
            over_eager = ratio(pair, precision, "eager")
        if ratio(samples, precision, best) > MAX_OVER_BEST:
            samples = race({name: runners[name] for name in (precision, best)}, budget=LONG, clock=clock)
        rows[precision] = {
            "best": best,
            "over_best": ratio(samples, precision, best),
            "over_eager": over_eager,
            "error": errors[precision],
            "best_error": errors[best],
        }
    return rows


def measure(name: str, case: Case, folder: Path) -> list[dict[str, Any]]:
    sizes = [call[0].shape[case.axis] for call in case.calls]
    options: dict[str, Any] = {("batches", "lengths")[case.axis]: (min(sizes), max(sizes))}
    placed, planning_seconds = {}, {}
    for precision in TOLERANCES:
        # One tolerance for both, so that the plan by layer is made once. The fp32 error is checked below.
        placed[precision] = runcast.place(
            case.model,
            case.example,
            precision=None if precision == "fp32" else precision,
            tolerance=TOLERANCES["int8"],
            opencl=False,
            **options,
        )
        planning_seconds[precision] = placed[precision].report.planning_seconds
        print(placed[precision].report, file=sys.stderr)
    # On a copy: a placed module checks its weights in full after anything else has had write access to them.
    rivals = by_hand(replace(case, model=copy.deepcopy(case.model)), folder)
    shapes = [at_shape(call, placed, rivals) for call in case.calls]
    results = []
    for precision in TOLERANCES:
        rows = [row[precision] | {"size": size} for size, row in zip(sizes, shapes, strict=True)]
        results.append(
            {
                "model": name,
                "precision": precision,
                "threads": torch.get_num_threads(),
                "planning_seconds": planning_seconds[precision],
                "median_speedup": median(1 / row["over_eager"] for row in rows),
                "least_speedup": min(1 / row["over_eager"] for row in rows),
                "median_over_best": median(row["over_best"] for row in rows),
                "worst_over_best": max(row["over_best"] for row in rows),
                "worst_error": max(row["error"] for row in rows),
                "shapes": rows,
            }
        )
    return results


def shortfalls(result: dict[str, Any]) -> list[str]:
    limits = {"over_best": MAX_OVER_BEST, "over_eager": MAX_OVER_EAGER, "error": TOLERANCES[result["precision"]]}
    return [
        f"{result['model']} in {result['precision']} at {row['size']}: {key} is {row[key]:.3g}, above {limit}"
        for row in result["shapes"]
        for key, limit in limits.items()
        if row[key] > limit
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--models", default=",".join(CASES))
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--max-length", type=int, default=128, help="at least 57, to hold 50 lengths")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    if warning := busy_warning():
        print(warning, file=sys.stderr)
    missed, start = [], time.monotonic()
    for name in arguments.models.split(","):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as os.environ["RUNCAST_HOME"]:
            for result in measure(name, CASES[name](arguments), Path(os.environ["RUNCAST_HOME"])):
                print(json.dumps(result), flush=True)
                missed += shortfalls(result)
    for text in missed:
        print(f"short of target: {text}", file=sys.stderr)
    print(f"{time.monotonic() - start:.0f} s in all", file=sys.stderr)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
