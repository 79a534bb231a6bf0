"""The kernels of a mixture of experts in an engine's step."""

from collections import Counter

import pytest

import runcast
from runcast.jobs.serving.step_table import StepTable
from runcast.jobs.simulate import parse_serving_jobs
from runcast.runtimes.kernels import Collective, ExpertExchange, Experts, Matmul, MemoryBoundKernel
from runcast.runtimes.step_shape import Decodes, StepShape
from runcast.step.pricing import price

EIGHT_REQUESTS = StepShape((Decodes(8, 100),))


@pytest.fixture(scope="module")
def mixture(small):
    return small("qwen3_moe", num_experts=16, num_experts_per_tok=2, moe_intermediate_size=512)


def job_of(model, **options):
    return parse_serving_jobs(model, "b200", {"concurrency": 1, **options})[0][0]


def launched(job, kind, shape=EIGHT_REQUESTS):
    step = price(job, [shape])
    counts = Counter()
    for number, runs in zip(step.timeline.kernel, step.launch_counts(), strict=True):
        if isinstance(kernel := step.timeline.kernels[number], kind):
            counts[kernel] += runs
    return counts


def test_each_layer_of_experts_is_one_kernel_that_also_chooses_them(mixture):
    ((kernel, layers),) = launched(job_of(mixture), Experts).items()
    assert (layers, kernel.tokens, kernel.rows, kernel.hidden, kernel.width, kernel.gated) == (
        4,
        8,
        16,
        1024,
        512,
        True,
    )
    assert 2 < kernel.reached < 16 * (1 - (1 - 2 / 16) ** 8)  # as many as even routing would reach
    assert not any(each.kind == "sort" for each in launched(job_of(mixture), MemoryBoundKernel))


def test_tp_cuts_each_expert_and_ep_deals_whole_ones(mixture):
    (cut,), (dealt,) = (launched(job_of(mixture, tp=4, ep=ep), Experts) for ep in (1, 4))
    assert (cut.width, cut.rows) == (128, 16)
    assert dealt.width == 512
    assert 4 < dealt.rows < 16  # the busiest device has more than its share


def test_tokens_are_dispatched_only_where_they_would_miss_most_devices(mixture):
    few, many = job_of(mixture, dp=2, ep=2), job_of(mixture, dp=8, ep=8)
    assert {each.kind for each in launched(few, Collective)} == {"all_gather", "reduce_scatter"}
    assert not launched(few, ExpertExchange)
    sent = {each.direction: layers for each, layers in launched(many, ExpertExchange).items()}
    assert sent == {"dispatch": 4, "combine": 4}


def test_one_replicas_prompt_is_spread_over_the_experts_of_all(mixture):
    job = job_of(mixture, dp=4, ep=4)
    (kernel,) = launched(job, Experts, StepTable(job).shape_of(0, 0, [(4096, 0)]))
    assert kernel.tokens == 4096 * (1 - (3 / 4) ** 2)  # those with one of their two experts on this device of four


@pytest.mark.parametrize(("quantize", "scaling"), [("fp8", "tensor"), ("fp8-block", "block"), ("mxfp8", "micro")])
def test_each_format_of_fp8_has_its_own_kernels(mixture, quantize, scaling):
    kernels = launched(job_of(mixture, quantize=quantize), Experts | Matmul)
    assert {each.scaling for each in kernels if each.dtype == "fp8"} == {scaling}


def test_a_checkpoint_says_how_its_fp8_is_scaled(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(
        """{"model_type": "llama", "num_hidden_layers": 1, "dtype": "bfloat16",
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}"""
    )
    runcast.profile(path, mode="generate", seq=2, new_tokens=2).save(tmp_path / "saved.json")
    kernels = launched(job_of(tmp_path / "saved.json"), Matmul)
    assert {each.scaling for each in kernels if each.dtype == "fp8"} == {"block"}


def test_a_shared_expert_runs_with_the_routed_ones(small):
    figures = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    job = job_of(small("qwen2_moe", shared_expert_intermediate_size=1024, **figures))
    (kernel,) = launched(job, Experts, StepShape((Decodes(1, 100),)))
    assert (kernel.rows, kernel.reached) == pytest.approx((2 + 1024 / 512, 2 + 1024 / 512))


def test_a_model_that_copies_each_token_for_every_expert_is_served_without_the_copies(small):
    def traffic(experts):
        model = small("llama4_text", num_local_experts=experts, num_experts_per_tok=1, intermediate_size_mlp=2048)
        kernels = launched(job_of(model), MemoryBoundKernel)
        return sum((each.read_bytes + each.written_bytes + each.elements) * runs for each, runs in kernels.items())

    assert traffic(128) == pytest.approx(traffic(4), rel=0.05)


def test_experts_run_in_the_library_that_the_release_had(mixture):
    def seconds(on, **options):
        return runcast.simulate(mixture, on=on, concurrency=1, seq=8000, new_tokens=2, **options).ttft_seconds

    def experts(**options):
        return next(iter(launched(job_of(mixture, **options), Experts)))

    assert [experts(engine="sglang", engine_version=each).library for each in ("0.5.7", "0.5.8")] == ["triton", ""]
    old, new = (seconds("h100-sxm", quantize="mxfp4", engine_version=each) for each in ("0.11.0", "0.11.1"))
    assert old > new


def test_four_bits_are_for_the_experts_alone(mixture):
    kernels = launched(job_of(mixture, quantize="nvfp4"), Experts | Matmul)
    assert {(type(each), each.dtype) for each in kernels} == {(Experts, "fp4"), (Matmul, "bf16")}
