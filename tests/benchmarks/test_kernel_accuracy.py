from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from runcast import RuncastError
from runcast.runtimes.kernels import Experts


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return lambda name: import_module(name if name == "kernel_accuracy" else f"kernel_suite.{name}")


def test_a_row_of_experts_is_the_busiest_device_s_share(suite, shared_data):
    (table,) = (each for each in suite("nvidia_rows").tables(shared_data) if each.path.endswith("/moe.csv.gz"))
    layer = {"hidden": 7168, "expert_width": 2048, "experts": 256, "topk": 8, "gated": 1, "tokens": 4096}
    run = {"device": "h200-sxm", "engine": "trtllm", "kernel": "moe_torch_flow_cutlass", "dtype": "fp8_block"}
    row = SimpleNamespace(**layer, **run, tp=1, ep=8, routing="power_law_1.01", regrouped=0, latency_ms=1.2)
    (timed,) = table.read(row)
    (kernel,) = timed.timing.kernels
    assert kernel == Experts(4096, kernel.rows, kernel.reached, 7168, 2048, "fp8", scaling="block", chosen=8)
    assert kernel.rows / 4096 == pytest.approx(1.5, abs=0.05)  # as the tables' own notes give it
    assert "engine=tensorrt-llm" in timed.traits
    assert timed.timing.seconds == pytest.approx(1.2e-3)
    assert not list(table.read(SimpleNamespace(**vars(row) | {"regrouped": 1})))


def test_the_kernels_read_from_a_trace_make_up_most_of_its_step(suite, shared_data):
    (sweeps,) = suite("sweeps").read_sweeps(shared_data, suite("served_traces").TABLES[0])
    in_a_layer, head = np.delete(sweeps.seen.seconds, 4).sum(), sweeps.seen.seconds[4]
    assert 0.8 < (36 * in_a_layer + head) / 9.765e-3 < 1


def test_no_row_is_scored_by_a_fit_that_saw_its_group(suite, shared_data, monkeypatch):
    benchmark = suite("kernel_accuracy")
    tables = [each for each in suite("amd_rows").TABLES if "mori" in each.path or "oci" in each.path]
    everything = [sweeps for table in tables for sweeps in suite("sweeps").read_sweeps(shared_data, table)]
    monkeypatch.setattr(benchmark, "fitted_on", lambda sweeps: {each.origin for each in sweeps})
    monkeypatch.setattr(benchmark, "ratios", lambda sweeps, seen_origins: (sweeps.origin, *seen_origins))
    assert set(benchmark.left_out_ratios(everything, benchmark.LEFT_OUT["origin"])) == {
        ("mori", "oci"),
        ("oci", "mori"),
    }


def test_a_folder_without_the_tables_is_refused(suite, tmp_path):
    with pytest.raises(RuncastError, match="is missing"):
        suite("tables").read_all(tmp_path)
