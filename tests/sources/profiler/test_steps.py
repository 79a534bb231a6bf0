from dataclasses import astuple

import pytest

from runcast import RuncastError
from runcast.sources.profiler.reading import read_trace

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def microseconds(*seconds):
    return [round(each * 1e6) for each in seconds]


def test_each_moment_of_a_step_counts_once(gpu_job, tmp_path):
    job = gpu_job()
    for _ in job.steps(3):
        with job.range(LOADER):
            job.work(500)
        job.launch("Memcpy HtoD (Pinned -> Device)", 100, category="gpu_memcpy")
        job.launch("gemm", 1000)
        job.work(680)
        job.launch("ncclDevKernel_AllReduce", 700, stream=20)  # its first 400 us are beside the product
        job.sync()
        job.work(40)
    trace = read_trace(job.save(tmp_path / "trace.json"))
    # The collective starts 690 us after the upload does, and the product ends 1,100 us after it.
    assert microseconds(*astuple(trace.breakdown)) == [1000, 700 - 400, 500 + 100, 10 + 40]
    assert microseconds(trace.step_seconds, trace.kernel_seconds, trace.collective_seconds) == [1950, 1000, 700]


def test_a_step_lasts_until_the_gpu_has_finished_it(gpu_job, tmp_path):
    job = gpu_job()
    job.launch("of_an_earlier_step", 5000)
    for _ in job.steps(4):
        job.launch("gemm", 1000)
    job.launch("of_a_later_step", 5000)
    trace = read_trace(job.save(tmp_path / "trace.json"))
    assert microseconds(trace.step_seconds, trace.kernel_seconds, trace.breakdown.host) == [1000, 1000, 0]


def test_the_wait_behind_work_that_was_not_recorded_is_not_the_hosts(gpu_job, tmp_path):
    job = gpu_job()
    job.free[7] = 50_000
    for _ in job.steps(2):
        job.launch("gemm", 1000)
    assert microseconds(read_trace(job.save(tmp_path / "trace.json")).step_seconds) == [1000]


def test_a_slow_first_step_and_an_empty_last_one_are_left_out(gpu_job, tmp_path):
    job = gpu_job()
    for number in job.steps(5):
        job.work(1_000_000 if number == 0 else 90)
        if number < 4:
            job.launch("gemm", 0)
    trace = read_trace(job.save(tmp_path / "trace.json"))
    assert (len(trace.steps), *microseconds(trace.step_seconds)) == (3, 100)
    assert "The first step took 1 s, and is left out" in trace.notes[0]


def layers(job):
    for _ in range(6):
        job.launch("gemm", 100)
        job.launch("relu", 50)


def with_two_optimizers(job):
    for _ in range(2):  # micro-batches
        with job.range(LOADER):
            job.work(5)
        layers(job)
    for name in ("Adam", "Muon"):
        with job.range(f"Optimizer.step#{name}.step"):
            job.launch(name, 25)


def with_a_loader(job):
    with job.range(LOADER):
        job.work(5)
    layers(job)


def annotated(name):
    def step(job):
        with job.range(name.format(len(job.events))):
            layers(job)

    return step


def with_a_result(job):
    layers(job)
    job.sync()


@pytest.mark.parametrize(
    ("step", "mark", "kernel_us"),
    [
        (with_two_optimizers, "the optimizer's steps", 1850),
        (with_a_loader, "the data loader's batches", 900),
        (annotated("execute_context_0(0)_generation_{}(32)"), "the serving engine's annotations", 900),
        (annotated("iteration {}"), "an annotation that repeats", 900),
        (with_a_result, "kernels that repeat", 900),
    ],
)
def test_steps_are_found_without_profiler_step_ranges(gpu_job, tmp_path, step, mark, kernel_us):
    job = gpu_job()
    for _ in range(4):
        step(job)
    trace = read_trace(job.save(tmp_path / "trace.json"))
    assert (len(trace.steps), trace.steps_found_by, *microseconds(trace.kernel_seconds)) == (4, mark, kernel_us)


@pytest.mark.parametrize("step", [layers, with_two_optimizers])
def test_the_layers_and_micro_batches_of_one_step_are_not_taken_for_steps(gpu_job, tmp_path, step):
    job = gpu_job()
    step(job)
    job.sync()
    trace = read_trace(job.save(tmp_path / "trace.json"))
    assert len(trace.steps) == 1
    assert len(trace.steps[0].kernels) == len(trace.kernels)
    assert "marks no steps" in trace.notes[0]


def write_rank(gpu_job, path, rank, compute_us, world_size=4):
    job = gpu_job(rank=rank, world_size=world_size)
    job.now += (rank or 0) * 10**7  # the hosts' clocks differ
    for _ in job.steps(2):
        job.launch("gemm", compute_us)
        job.launch("ncclDevKernel_AllReduce", 4000 - compute_us)
    return job.save(path)


def test_the_rank_that_comes_last_to_the_collectives_is_the_awaited_one(gpu_job, tmp_path):
    for rank, compute_us in enumerate([2000, 2100, 3500, 1900]):
        write_rank(gpu_job, tmp_path / f"{3 - rank}.json", rank, compute_us)
    (tmp_path / "config.json").write_text("{}")
    trace = read_trace(tmp_path)
    assert (trace.awaited_rank, trace.rank) == (2, 2)
    assert microseconds(*(each.breakdown.communication for each in trace.ranks)) == [2000, 1900, 500, 2100]
    assert "Not traces, and left out: config.json." in trace.notes


def test_no_rank_is_blamed_when_they_are_equal(gpu_job, tmp_path):
    for rank in range(2):
        write_rank(gpu_job, tmp_path / f"{rank}.json", rank, 2000 + rank)
    trace = read_trace(tmp_path)
    assert (trace.awaited_rank, len(trace.ranks)) == (None, 2)


def test_of_a_workers_cycles_the_last_is_read(gpu_job, tmp_path):
    for time, compute_us in ((1700000000001, 1000), (1700000000002, 3000)):
        write_rank(gpu_job, tmp_path / f"host_12.{time}.pt.trace.json", None, compute_us)
    assert microseconds(read_trace(tmp_path).kernel_seconds) == [3000]


@pytest.mark.parametrize(
    ("ranks", "cause"),
    [
        ([(0, 4), (0, 4)], "both are of rank 0"),
        ([(0, 4), (1, 8)], "differ in size"),
        ([(None, None)] * 2, "which rank"),
    ],
)
def test_a_folder_of_different_runs_is_refused(gpu_job, tmp_path, ranks, cause):
    for name, (rank, world_size) in zip("ab", ranks, strict=True):
        write_rank(gpu_job, tmp_path / f"{name}.json", rank, 2000, world_size)
    with pytest.raises(RuncastError, match=cause):
        read_trace(tmp_path)


@pytest.mark.parametrize(
    ("gpu", "device"),
    [
        (("NVIDIA H100 PCIe", 85_000_000_000, 114), "h100-pcie"),
        (("NVIDIA H200", 150_100_000_000, 132), "h200-sxm"),
        (("NVIDIA A100 80GB PCIe", 85_000_000_000, 108), "a100-pcie-80gb"),
        (("NVIDIA A100-SXM4-40GB", 42_300_000_000, 108), "a100-sxm-40gb"),
        (("Tesla T4", 15_800_000_000, 40), "t4"),
        (("NVIDIA GeForce RTX 4090", 25_300_000_000, 128), "rtx-4090"),
        (("NVIDIA GeForce RTX 4090 Laptop GPU", 16_900_000_000, 76), None),
        (("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 42_300_000_000, 42), None),
    ],
)
def test_a_gpu_is_found_by_its_name_and_its_figures(gpu_job, tmp_path, gpu, device):
    job = gpu_job(gpu)
    layers(job)
    assert read_trace(job.save(tmp_path / "trace.json")).device == device
