import pytest

import runcast

V100 = ("Tesla V100-SXM2-32GB", 34_000_000_000, 80)
SQUARE = [4096, 4096]


@pytest.fixture
def findings(gpu_job, tmp_path):
    """findings(step) explains four of that step, and gives the findings by kind."""

    def explain(step, **job_options):
        job = gpu_job(**job_options)
        for _ in job.steps(4):
            step(job)
        return {each.kind: each for each in runcast.explain(job.save(tmp_path / "trace.json")).findings}

    return explain


def product(job, length=550):
    """With so many rows that an A100 takes about this long."""
    job.operator("aten::mm", "ampere_bf16_s16816gemm_bf16_128x128", length, [4096 * length // 550, 4096], SQUARE)


def test_a_step_that_keeps_the_gpu_at_its_best_has_no_findings(findings):
    assert findings(lambda job: [product(job) for _ in range(30)]) == {}


@pytest.mark.parametrize(("workers", "advice"), [("SingleProcess", "Give"), ("MultiProcessing", "Raise")])
def test_the_loader_costs_only_the_time_in_which_the_gpu_idles(findings, workers, advice):
    def step(job):
        with job.range(f"enumerate(DataLoader)#_{workers}DataLoaderIter.__next__"):
            job.work(5000)
        product(job, 2000)

    found = findings(step)
    assert list(found) == ["loader"]
    assert found["loader"].saved_seconds == pytest.approx(3000e-6)
    assert found["loader"].advice.startswith(advice)


def test_a_loader_that_the_gpu_hides_is_no_finding(findings):
    def step(job):
        with job.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
            job.work(1500)
        product(job, 2000)

    assert findings(step) == {}


def reading_the_loss(gpu_us, host_us, call="cudaStreamSynchronize"):
    def step(job):
        product(job, gpu_us)
        with job.range("train.py(31): main", "python_function"), job.range("aten::item", "cpu_op"):
            job.sync(call)
        job.work(host_us)

    return step


@pytest.mark.parametrize(("gpu_us", "host_us"), [(3000, 800), (300, 800)])
def test_a_sync_costs_the_lesser_of_the_wait_and_the_idling_after_it(findings, gpu_us, host_us):
    found = findings(reading_the_loss(gpu_us, host_us))["syncs"]
    # No kernel follows the last of the four.
    assert found.saved_seconds == pytest.approx(min(gpu_us, host_us + 10) * 1e-6 * 3 / 4)
    assert found.places == ("aten::item at train.py(31): main",)
    assert "once a step" in found.title


def test_a_cheap_sync_and_a_wait_for_an_event_are_no_findings(findings):
    assert "syncs" not in findings(reading_the_loss(3000, 10))
    assert "syncs" not in findings(reading_the_loss(3000, 800, "cudaEventSynchronize"))


@pytest.mark.parametrize("call", ["cudaLaunchKernel", "cudaGraphLaunch"])
def test_tiny_kernels_cost_the_gaps_between_their_launches(findings, call):
    found = findings(lambda job: [job.launch("add", 2, call=call) for _ in range(100)])
    expected = {"tiny_kernels": pytest.approx(100 * 8e-6, rel=0.01)} if call == "cudaLaunchKernel" else {}
    assert {kind: each.saved_seconds for kind, each in found.items()} == expected


def test_tiny_kernels_that_queue_behind_a_long_one_are_no_finding(findings):
    def step(job):
        product(job, 5000)
        for _ in range(100):
            job.launch("add", 2)

    assert findings(step) == {}


def test_long_work_of_the_hosts_is_named(findings):
    def step(job):
        product(job)
        job.sync()
        with job.range("save_checkpoint"):
            job.work(20_000)

    found = findings(step)["host_work"]
    assert (found.places, found.saved_seconds) == (("save_checkpoint",), pytest.approx(0.02, rel=0.01))


def fp32_product(kernel, length, host_us=0):
    def step(job):
        job.operator("aten::mm", kernel, length, SQUARE, SQUARE, dtype="float")
        job.work(host_us)

    return step


def test_fp32_products_are_told_to_use_what_the_gpu_has(findings):
    found = findings(fp32_product("ampere_sgemm_128x64_nn", 7500))["fp32_products"]
    assert "set_float32_matmul_precision" in found.advice
    # 137 GFLOP take at least 0.88 ms at an A100's peak in TF32.
    assert 5.5e-3 < found.saved_seconds < 7.5e-3 - 0.88e-3
    advice = findings(fp32_product("volta_sgemm_128x64_nn", 10_000), gpu=V100)["fp32_products"].advice
    assert "with float16" in advice


@pytest.mark.parametrize("kernel", ["cutlass_80_tensorop_s1688gemm_128x256_32x3_nn_align4", "some_new_gemm"])
def test_products_that_use_tf32_already_are_no_finding(findings, kernel):
    assert findings(fp32_product(kernel, 1100)) == {}


def test_a_faster_kernel_saves_nothing_while_the_host_bounds_the_step(findings):
    found = findings(fp32_product("ampere_sgemm_128x64_nn", 7500, host_us=9000))["fp32_products"]
    assert found.saved_seconds < 1e-4 < 5.5e-3 < found.saved_kernel_seconds
    assert "fix those first" in found.advice


def test_fp32_products_are_found_by_their_kernels_names_alone(findings):
    assert findings(lambda job: job.launch("ampere_sgemm_128x64_nn", 7500))["fp32_products"].saved_seconds > 3e-3


def attention(between="aten::mul", head_dim=64):
    def step(job):
        heads, scores = [64, 2048, head_dim], [64, 2048, 2048]
        job.operator("aten::bmm", "gemm", 600, heads, [64, head_dim, 2048])
        job.operator(between, "elementwise", 700, scores, None)
        job.operator("aten::_softmax", "softmax", 900, scores, None, None)
        job.operator("aten::bmm", "gemm", 500, scores, heads)

    return step


def test_unfused_attention_saves_all_but_one_fused_kernel(findings):
    # Its 69 GFLOP take at least 0.22 ms at an A100's peak.
    assert 1.8e-3 < findings(attention())["unfused_attention"].saved_seconds < 2.7e-3 - 0.22e-3


@pytest.mark.parametrize("step", [attention(between="aten::tanh"), attention(head_dim=512)])
def test_attention_that_no_fused_kernel_runs_is_no_finding(findings, step):
    assert "unfused_attention" not in findings(step)


def head(vocabulary, length):
    return lambda job: job.operator("aten::mm", "cutlass_gemm_bf16", length, [8192, 768], [768, vocabulary])


def test_an_unaligned_product_is_told_the_size_to_pad_to(findings):
    found = findings(head(50257, 7000))["unaligned_shapes"]
    assert "Pad 50,257 to 50,264" in found.advice
    # Its 632 GFLOP take at least 2 ms at an A100's peak.
    assert 2e-3 < found.saved_seconds < 5e-3


@pytest.mark.parametrize("step", [head(50304, 7000), head(50257, 2600)], ids=["aligned", "fast anyway"])
def test_padding_is_not_advised_where_it_gains_nothing(findings, step):
    assert "unaligned_shapes" not in findings(step)


def test_an_odd_number_of_tokens_needs_no_padding(findings):
    found = findings(lambda job: job.operator("aten::mm", "gemm_bf16", 2000, [4099, 4096], SQUARE))
    assert list(found) == ["slow_kernels"]


def test_collectives_cost_what_the_step_would_gain_without_them(findings):
    def step(host_us):
        def run(job):
            product(job)
            job.launch("ncclDevKernel_AllReduce_Sum_bf16", 2000)
            job.work(host_us)
            job.sync()

        return run

    assert findings(step(0))["communication"].saved_seconds == pytest.approx(2000e-6, rel=0.02)
    assert findings(step(2040))["communication"].saved_seconds == pytest.approx(500e-6, rel=0.05)


def test_an_operator_far_slower_than_its_shapes_call_for_is_named(findings):
    found = findings(lambda job: [job.operator("aten::mm", "gemm_bf16", 2200, SQUARE, SQUARE) for _ in range(10)])
    assert (list(found), found["slow_kernels"].places) == (["slow_kernels"], ("aten::mm",))
    assert found["slow_kernels"].saved_seconds == pytest.approx(10 * (2200 - 550) * 1e-6, rel=0.1)


def test_the_slow_rank_is_named_with_what_slows_it(gpu_job, tmp_path):
    for rank, compute_us in enumerate([2000, 3000, 2000]):
        job = gpu_job(rank=rank, world_size=3)
        for _ in job.steps(2):
            job.launch("kernel", compute_us)
            job.launch("ncclDevKernel_AllReduce", 3500 - compute_us)
        job.save(tmp_path / f"{rank}.json")
    found = runcast.explain(tmp_path).findings[0]
    assert found.title == "The others wait for rank 1, which spends 1 ms more on computing."
    assert found.saved_seconds == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("file", "kinds"),
    [
        ("tracelens/h100-owlv2-large", {"loader", "unfused_attention"}),
        ("tracelens/h100-vit-base", {"tiny_kernels"}),
        ("tracelens/vllm-gpt-oss-mixed", set()),
        ("modded-nanogpt/h100-2025-10-before-rank0", set()),
        ("kineto/v100-resnet50-4-workers", {"tiny_kernels", "syncs", "uploads", "host_work", "fp32_products"}),
    ],
)
def test_real_runs_get_the_findings_that_their_workloads_call_for(shared_data, file, kinds):
    explanation = runcast.explain(shared_data / "traces" / f"{file}.json.gz")
    savings = [each.saved_seconds for each in explanation.findings]
    assert {each.kind for each in explanation.findings} == kinds
    assert savings == sorted(savings, reverse=True)
    assert all(seconds < explanation.step_seconds for seconds in savings)
