"""A trace's step on other GPUs, and among other numbers of replicas."""

import csv

import pytest

import runcast

A100 = "a100-sxm-80gb"
SQUARE = [4096, 4096]
GRADIENT_BYTES = 2 * 4096 * 4096


@pytest.fixture
def carried(gpu_job, tmp_path):
    """carried(step, on) gives the explanation of four of that step on an A100, and its prediction."""

    def explain(step, on, dp=None, **job_options):
        job = gpu_job(**job_options)
        for _ in job.steps(4):
            step(job)
        explanation = runcast.explain(job.save(tmp_path / "trace.json"), on=on, dp=dp)
        return explanation, explanation.predictions[0]

    return explain


def products(job, count=10):
    for _ in range(count):
        job.operator("aten::mm", "ampere_bf16_s16816gemm_bf16_128x128", 550, SQUARE, SQUARE)


def test_products_move_with_the_peak_and_the_hosts_time_stays(carried):
    def step(job):
        products(job)
        job.sync()
        job.work(3000)

    traced, h100 = carried(step, "h100-sxm")
    assert 2 < traced.kernel_seconds / h100.kernel_seconds < 989 / 312
    assert h100.seconds - h100.kernel_seconds == pytest.approx(3e-3, rel=0.02)
    assert h100.kernel_low_seconds < h100.kernel_seconds < h100.kernel_high_seconds
    assert (h100.fits, h100.peak_memory_bytes) == (None, None)


def test_a_host_that_the_gpu_hid_bounds_the_step_on_a_faster_one_and_its_interval_allows_for_another_host(carried):
    traced, h100 = carried(lambda job: (products(job), job.work(4900)), "h100-sxm")
    assert traced.breakdown_seconds["host"] < 0.01 * traced.step_seconds
    assert (h100.seconds, h100.bound) == (pytest.approx(5e-3, rel=0.02), "host")
    assert h100.low_seconds < 4.5e-3 < 5.5e-3 < h100.high_seconds
    assert any("host's time stays" in note for note in h100.notes)


def test_an_unknown_kernel_moves_with_the_memorys_bandwidth_and_is_said_to_be_unknown(carried):
    traced, h100 = carried(lambda job: job.launch("my_own_kernel", 5000), "h100-sxm")
    assert traced.kernel_seconds / h100.kernel_seconds == pytest.approx(3350 / 2039, rel=0.1)
    assert h100.unknown_share == 1
    assert any("unknown kernels" in note for note in h100.notes)


def test_a_square_moves_as_a_product_of_two_numbers_does(carried):
    def operator(name, value):
        values = {"Concrete Inputs": ["", value]}
        return lambda job: job.operator(name, "vectorized_elementwise_kernel", 40, SQUARE, None, **values)

    (_, squared), (_, doubled) = (carried(operator(name, "2"), "mi300x") for name in ("aten::pow", "aten::mul"))
    assert squared.kernel_seconds == pytest.approx(doubled.kernel_seconds)


def test_a_gpu_without_the_arithmetic_says_so(carried):
    assert "no bf16" in carried(products, "t4")[1].error


def training(job):
    products(job)
    with job.range("autograd::engine::evaluate_function: MmBackward0", "cpu_op"):
        products(job, 2)
        inputs = {"Input Dims": [SQUARE], "Input type": ["c10::BFloat16"]}
        for _ in range(8):
            with job.range("torch::autograd::AccumulateGrad", "cpu_op", inputs):
                job.work(1)
    job.work(1)
    job.operator("aten::add_", "vectorized_elementwise_kernel", 60, SQUARE, SQUARE)


def test_replicas_add_the_all_reduce_of_the_gradients(carried):
    (traced, node), (_, cluster) = (carried(training, A100, dp) for dp in (8, 64))
    # A ring sends 2 (n - 1) / n of the bytes, and NVLink carries 300 GB/s each way.
    at_the_peak = 2 * 7 / 8 * 8 * GRADIENT_BYTES / 300e9
    assert at_the_peak < node.collective_seconds < 2.5 * at_the_peak
    assert node.seconds == pytest.approx(traced.step_seconds + node.collective_seconds, rel=0.02)
    assert (cluster.seconds > node.seconds, cluster.kernel_seconds) == (True, pytest.approx(traced.kernel_seconds))


def test_one_replica_loses_the_collectives_and_ranks_that_share_a_model_are_no_replicas(carried):
    def summed(step):
        return lambda job: (step(job), job.launch("ncclDevKernel_AllReduce_Sum_bf16", 2000))

    traced, alone = carried(summed(training), A100, 1, rank=0, world_size=8)
    assert alone.seconds == pytest.approx(traced.step_seconds - 2e-3, rel=0.02)
    assert "no replicas" in carried(summed(products), A100, 16, rank=0, world_size=8)[1].error


@pytest.fixture(scope="module")
def index(shared_data):
    with (shared_data / "traces" / "index.csv").open(newline="") as file:
        return [row | {"file": shared_data / "traces" / row["file"]} for row in csv.DictReader(file)]


def test_each_real_trace_gives_its_own_step_on_its_own_gpu(index):
    assert len(index) == 21
    for row in index:
        device = row["device"] or A100
        explanation = runcast.explain(row["file"], on=device, traced_on=device)
        (own,) = explanation.predictions
        assert own.seconds == pytest.approx(explanation.step_seconds, rel=0.02), row["file"]
        assert own.kernel_seconds == pytest.approx(explanation.kernel_seconds, rel=0.02), row["file"]


@pytest.mark.parametrize("pair", ["vit-base", "bert-small", "owlv2-large"])
def test_the_intervals_of_the_shipped_fit_hold_the_other_vendors_trace(index, pair):
    """These pairs are in that fit. benchmarks/carrying_accuracy.py scores it without them."""
    rows = [row for row in index if row["pair"] == pair]
    for source, target in (rows, rows[::-1]):
        (there,) = runcast.explain(source["file"], on=target["device"]).predictions
        assert there.kernel_low_seconds < float(target["kernel_ms"]) / 1e3 < there.kernel_high_seconds
        assert there.low_seconds < float(target["mean_step_ms"]) / 1e3 < there.high_seconds


def test_the_convolutions_of_a_trace_without_strides_have_resnet_50s_work(index):
    (row,) = [each for each in index if each["file"].name.startswith("v100-resnet50")]
    flops = {"aten::cudnn_convolution": 0, "aten::cudnn_convolution_backward_weight": 0}
    for each in runcast.explain(row["file"]).operators:
        if each.name in flops:
            flops[each.name] += each.flops
    # torchvision gives 4.089 G multiply-adds for an image, of which the classifier has 0.002.
    assert list(flops.values()) == pytest.approx([2 * 32 * 4.087e9] * 2, rel=0.001)
