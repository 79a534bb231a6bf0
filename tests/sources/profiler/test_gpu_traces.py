"""The reader on other people's traces from real GPUs."""

import csv
from functools import cache

import pytest

from runcast.sources.profiler.breakdown import Coverage
from runcast.sources.profiler.reading import read_trace

# Holistic Trace Analysis 0.5.0, by benchmarks/explain_peer.py: milliseconds of computing, other GPU work and idling.
HTA_MS = {
    "mi300x-resnet-ddp-checkpointing": (19.234, 37.000, 0.284),
    "mi210-kernels-only": (5.343, 0.000, 0.636),
    "mi300x-sglang-qwen3-8b-decode": (9.760, 0.013, 463.977),
    "vllm-gpt-oss-decode": (10.675, 0.043, 0.025),
    "vllm-gpt-oss-mixed": (156.008, 0.077, 0.381),
    "h100-vit-base": (1.221, 0.004, 6.335),
    "mi300x-vit-base": (1.716, 0.000, 5.153),
    "h100-bert-small": (0.307, 0.002, 3.598),
    "mi300x-bert-small": (0.388, 0.002, 3.105),
    "h100-owlv2-large": (551.452, 15.308, 511.529),
    "mi300x-owlv2-large": (327.417, 4.399, 576.522),
    "mi250-toy-training": (0.111, 0.038, 8.763),
    "a100-alexnet": (10.637, 55.690, 12929.684),
    "unnamed-128-rank0": (210.320, 337.336, 675.191),
    "unnamed-128-rank1": (271.973, 308.077, 651.136),
    "a100-one-triton-kernel": (0.002, 0.000, 0.000),
    "v100-resnet50-4-workers": (594.868, 19.545, 187.137),
    "h100-2025-10-before-rank0": (225.344, 14.264, 4.411),
    "h100-2025-12-rank0": (117.561, 38.863, 11.721),
    "h100-2025-12-rank1": (117.578, 16.319, 34.469),
}


@pytest.fixture(scope="module")
def shared(shared_data):
    """shared("h100-vit-base") gives that trace and its row of the index."""
    with (shared_data / "traces" / "index.csv").open(newline="") as file:
        rows = {row["file"].split("/")[1].removesuffix(".json.gz"): row for row in csv.DictReader(file)}
    return cache(lambda name: (read_trace(shared_data / "traces" / rows[name]["file"]), rows[name]))


@pytest.mark.parametrize("name", [*HTA_MS, "mi300x-norms"])
def test_the_device_and_every_kernel_are_those_of_the_index(shared, name):
    trace, row = shared(name)
    kernels = [kernel for kernel in trace.kernels if kernel.kind in ("compute", "collective")]
    collective_ms = sum(kernel.seconds for kernel in kernels if kernel.kind == "collective") * 1e3
    assert (trace.device or "", len(kernels)) == (row["device"], int(row["kernels"]))
    assert sum(kernel.seconds for kernel in kernels) * 1e3 == pytest.approx(float(row["kernel_ms"]), abs=1e-3)
    assert collective_ms == pytest.approx(float(row["collective_kernel_ms"]), abs=1e-3)
    assert trace.breakdown.seconds == pytest.approx(trace.step_seconds)


@pytest.mark.parametrize("name", HTA_MS)
def test_the_breakdown_agrees_with_holistic_trace_analysis(shared, name):
    """Its stretch is from the first kernel to the last. Transfers to and from the host are other work to it."""
    trace, _ = shared(name)
    compute_ms, other_ms, idle_ms = HTA_MS[name]
    kernels, steps = list(trace.step_kernels()), len(trace.steps)
    first, last = min(kernel.start for kernel in kernels), max(kernel.end for kernel in kernels)
    edges = (first - trace.steps[0].start) + (trace.steps[-1].end - last)

    def exposed(kinds, behind):
        hiding = [kernel for kernel in kernels if kernel.kind in behind]
        both = hiding + [kernel for kernel in kernels if kernel.kind in kinds]
        return Coverage(both).seconds(first, last) - Coverage(hiding).seconds(first, last)

    transfers = exposed(("upload", "download"), behind=("compute", "collective", "bucket_copy", "copy", "fill"))
    parts = trace.breakdown
    own = (
        parts.compute * steps,
        parts.communication * steps + transfers,
        (parts.loading + parts.host) * steps - transfers - edges,
    )
    assert [each * 1e3 for each in own] == pytest.approx(
        HTA_MS[name], abs=0.02 * (compute_ms + other_ms + idle_ms) + 1e-3
    )


def test_a_kernel_has_its_operator_shapes_and_source_line(shared):
    trace, _ = shared("h100-bert-small")
    operator = next(kernel.operator for kernel in trace.kernels if kernel.operator.name == "aten::addmm")
    bias, rows, weight, beta, _ = operator.inputs
    assert (bias.shape, rows.shape, rows.dtype, weight.strides, beta.value) == ((512,), (141, 512), "bf16", (1, 512), 1)
    assert operator.parent.name == "aten::linear"
    assert "modeling_bert.py(" in operator.source
    assert operator.module.startswith("Linear")


def test_a_trace_of_2021_ties_the_backward_pass_to_the_forward_line(shared):
    trace, _ = shared("v100-resnet50-4-workers")
    operator = next(each for each in trace.operators if each.name == "aten::cudnn_convolution_backward_weight")
    assert (operator.is_backward, operator.forward.name) == (True, "aten::cudnn_convolution")
    assert "torchvision/models/resnet.py(" in operator.source


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("h100-2025-12-rank0", ("reduce_scatter", 50304 * 768 * 2, 8)),
        ("unnamed-128-rank0", ("all_reduce", 19618307 * 4, None)),
        ("mi300x-resnet-ddp-checkpointing", ("all_reduce", 2873320 * 2, 8)),
    ],
)
def test_a_collective_has_its_size_and_group(shared, name, first):
    collectives = [kernel.collective for kernel in shared(name)[0].step_kernels() if kernel.kind == "collective"]
    assert first in {(each.name, each.input_bytes, each.group_size) for each in collectives}


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("mi210-kernels-only", "ProfilerActivity.CPU"),
        ("a100-alexnet", "record_shapes=True"),
        ("a100-alexnet", "Record later steps"),
        ("vllm-gpt-oss-decode", "graphs off"),
        ("h100-vit-base", "without with_stack"),
    ],
)
def test_a_trace_that_lacks_something_says_what_to_record(shared, name, advice):
    assert advice in " ".join(shared(name)[0].notes)
    assert advice not in " ".join(shared("h100-2025-12-rank0")[0].notes)


def test_the_memory_of_a_gpu_that_rocm_numbers_otherwise_is_found(shared):
    """Its kernels are on device 2, and its allocations on device 0."""
    assert shared("mi300x-vit-base")[0].memory.allocated_bytes == 272_628_736
