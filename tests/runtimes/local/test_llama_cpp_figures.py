"""The tables are those of llama.cpp b9222. benchmarks/llama_cpp_memory.py measures them; see docs/local-memory.md."""

import json
from importlib import import_module
from pathlib import Path

import pytest

TABLES = Path(__file__).parent / "llama_cpp"
CONFIGS = {
    name: config
    for group in json.loads((TABLES / "configs.json").read_text()).values()
    for name, config in group.items()
}
# How many compute buffers are more than 5% off: without a GPU, and with one or two.
KNOWN_MISSES = {
    "dense": (0, 1),
    "experts": (0, 2),
    "hybrid": (0, 4),
    "dense-7b": (0, 2),
    "shared-caches-8b": (2, 0),
    "narrow-experts": (0, 1),
    "narrow-hybrid": (0, 2),
    "narrow-latent": (0, 2),
    "narrow-shared-caches": (0, 5),
    "fused-4b": (3, 6),
    "narrow-dense": (0, 2),
    "narrow-hybrid-experts": (0, 7),
}


@pytest.fixture
def comparing(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return import_module("llama_cpp_check.comparing")


@pytest.mark.parametrize("name", CONFIGS)
def test_sizes_and_buffers_are_those_of_llama_cpp(name, comparing):
    trace = comparing.trace_of(CONFIGS[name])
    sizes = list(comparing.compare_sizes(trace, comparing.rows_in(TABLES / "sizes.csv", name)))
    assert max(abs(each.error) for each in sizes) < 0.01

    buffers = list(comparing.compare_buffers(trace, comparing.rows_in(TABLES / "buffers.csv", name)))
    assert max(abs(each.error) for each in buffers if each.kind == "cache") < 0.01
    # They were measured with no mapped file. llama.cpp then loads Gemma 4's tied embedding twice onto the host.
    loads_twice = CONFIGS[name]["model_type"] == "gemma4_text"
    assert max(abs(each.error) for each in buffers if each.kind == "model") < (0.1 if loads_twice else 0.01)

    missed = [each for each in buffers if each.kind == "compute" and abs(each.error) > 0.05]
    on_cpu = sum(each.row["gpus"] == "0" for each in missed)
    most_on_cpu, most_on_gpus = KNOWN_MISSES.get(name, (0, 0))
    assert on_cpu <= most_on_cpu
    assert len(missed) - on_cpu <= most_on_gpus
    assert all(abs(each.predicted - each.measured) < 120 for each in missed)  # MiB
