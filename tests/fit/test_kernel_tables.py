from dataclasses import replace

import numpy as np
import pytest

from runcast.fit.kernel_tables import Timing, fit_kernel_tables, observe_timings
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import cluster_of
from runcast.runtimes.kernels import Experts, Matmul
from runcast.step.costs.choosing import cost_model_for
from runcast.step.costs.datasheet.parameters import shipped_parameters

EXPERTS = [Experts(tokens, 8 * tokens, min(8 * tokens, 128), 2048, 768, "bf16") for tokens in (1, 2, 4, 8, 16, 32)]
PRODUCTS = [Matmul(1, rows, 8192, 8192, "bf16") for rows in (2048, 4096, 8192, 16384)]


def observed(device, kernels, seconds_of, *traits, **method):
    timings = [Timing((kernel,), seconds_of(kernel), **method) for kernel in kernels]
    return observe_timings(cluster_of(find_device(device)), timings, np.full(len(timings), 5.0), traits)


def predicted(parameters, device, kernels, *traits):
    return cost_model_for(find_device(device), parameters=parameters, traits=traits).price(kernels).seconds


def invented_experts(kernel):
    return 60e-6 + kernel.reached * 3 * 2048 * 768 * 2 / 2.8e12


def test_an_engine_s_timings_are_recovered_without_the_start_of_the_graph_that_timed_them():
    replay_seconds = 10 * shipped_parameters().values["table.replay_us"] * 1e-6
    seen = observed("h100", EXPERTS, lambda each: invented_experts(each) + replay_seconds, "engine=vllm", replays=10)
    fitted = fit_kernel_tables([seen], shipped_parameters())
    expected = [invented_experts(each) for each in EXPERTS]
    assert predicted(fitted, "h100", EXPERTS, "engine=vllm") == pytest.approx(expected, rel=0.04)


def test_an_engine_s_products_move_no_other_software_s():
    seen = observed("h100", PRODUCTS, lambda each: 2 * each.macs / 400e12, "engine=vllm")
    base = shipped_parameters()
    fitted = fit_kernel_tables([seen], base)
    assert (predicted(fitted, "h100", PRODUCTS) == predicted(base, "h100", PRODUCTS)).all()
    assert (predicted(fitted, "h100", PRODUCTS, "engine=vllm") > 1.2 * predicted(base, "h100", PRODUCTS)).all()


def test_a_new_architecture_moves_neither_older_ones_nor_what_training_fitted():
    base = shipped_parameters()
    base = replace(base, factors={**base.factors, "training_architecture=cdna3": {"matrix.sustained_cost": 1.25}})
    fitted = fit_kernel_tables([observed("mi300x", PRODUCTS, lambda each: 2 * each.macs / 450e12)], base)
    assert predicted(fitted, "mi300x", PRODUCTS) == pytest.approx(
        [2 * each.macs / 450e12 for each in PRODUCTS], rel=0.06
    )
    assert (predicted(fitted, "mi250", PRODUCTS) == predicted(base, "mi250", PRODUCTS)).all()
    assert fitted.factors["training_architecture=cdna3"] == {"matrix.sustained_cost": 1.25}


def test_the_fit_forgets_an_earlier_one():
    seen = [observed("h100", EXPERTS, invented_experts, "engine=vllm")]
    once = fit_kernel_tables(seen, shipped_parameters())
    assert fit_kernel_tables(seen, once) == once
    assert "engine_architecture=sglang blackwell" not in once.factors
