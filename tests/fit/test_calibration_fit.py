import itertools
import json
import statistics
from dataclasses import replace
from pathlib import Path

import pytest

from runcast.base.errors import RuncastError
from runcast.fit.calibration_fit import fit_device, fit_devices
from runcast.hardware.catalogue import find_device, load_device, save_device
from runcast.hardware.host import describe_host
from runcast.measure.recordings import write_recording
from runcast.runtimes.kernels import Collective, Convolution, Matmul, MemoryBoundKernel
from runcast.step.costs.calibrated.calibrated_model import CalibratedModel
from runcast.step.costs.calibrated.regression import KernelTimes
from runcast.step.costs.calibrated.stored import calibration_of, measured_on

STORED = Path(__file__).parents[1] / "stored"


def seconds(device, kernel):
    return CalibratedModel(device).price([kernel]).seconds[0]


def test_unseen_shapes_are_predicted_inside_and_beyond_the_measured_range(toy):
    device = fit_device(toy.sweep(noise=0.03), "toy")
    for kernel in (Matmul(1, 300, 500, 700, "fp32"), Matmul(1, 8192, 8192, 8192, "fp32"), toy.relu(123_456)):
        assert seconds(device, kernel) == pytest.approx(toy.true_seconds(kernel), rel=0.08)


def test_the_reported_error_is_that_of_rows_left_out(toy):
    exact, noisy = (calibration_of(fit_device(toy.sweep(noise=noise), "toy")).operators for noise in (0, 0.2))
    assert exact.mean_error < 0.01
    assert noisy.mean_error > 0.12  # noise cannot be predicted, though rows in the fit are reproduced exactly


def test_a_few_wild_timings_do_not_drag_the_rest(toy):
    device = fit_device([*toy.sweep(), *(toy.row(toy.matmul(), scale=20) for _ in range(2))], "toy")
    kernels = [toy.matmul() for _ in range(21)]
    errors = sorted(abs(seconds(device, kernel) / toy.true_seconds(kernel) - 1) for kernel in kernels)
    assert errors[10] < 0.05


def test_a_row_of_several_kernels_is_shared_out_and_keeps_its_total(toy):
    large, small = Matmul(1, 1024, 1024, 1024, "fp32"), toy.relu(10**6)
    device = fit_device([*toy.sweep(), toy.row(large, small, small, scale=1.5)], "toy")
    for kernel in (large, small):
        assert seconds(device, kernel) == pytest.approx(1.5 * toy.true_seconds(kernel), rel=0.05)


def test_time_between_operators_is_learned_from_whole_networks(toy):
    operators = toy.sweep()
    kernels = [each.kernels[0][0] for each in operators]
    networks = [
        toy.row(*kernels[n : n + 3], extra_seconds=count * 2e-5, between={"operator": count})
        for n, count in enumerate((100, 2000, 50, 700, 3000, 20))
    ]
    calibration = calibration_of(fit_device(operators + networks, "toy"))
    assert calibration.between_seconds["operator"] == pytest.approx(2e-5, rel=0.02)
    assert calibration.networks.count == 6


def test_an_accelerator_learns_its_launch_time_from_networks_that_wait_for_the_host(toy):
    on_gpu = {"torch_device": "cuda", "between": {"operator": 1}}
    tiny = [toy.relu(64)] * 100
    waiting = [toy.row(*tiny, scale=0, extra_seconds=100 * 3e-5 + n * 1e-9, **on_gpu) for n in range(4)]
    busy = toy.row(Matmul(1, 2048, 2048, 2048, "fp32"), **on_gpu)
    device = fit_device([*toy.sweep(torch_device="cuda"), *waiting, busy], "toy-gpu")
    assert device.architecture != "cpu"
    assert CalibratedModel(device).price(tiny[:1]).host_seconds[0] == pytest.approx(3e-5, rel=0.01)


def test_what_was_never_timed_is_said(toy):
    device = fit_device(toy.sweep(), "toy")
    convolution = Convolution(1, 64, 64, (56, 56), (56, 56), (3, 3), (1, 1), "fp32")
    costs = CalibratedModel(device).price([convolution])
    assert costs.seconds[0] == pytest.approx(2 * 56 * 56 * 64 * 64 * 9 / 100e9, rel=0.5)
    assert "fp32 convolution" in costs.notes[0]
    assert "bf16 matmul" in CalibratedModel(device).price([Matmul(1, 99, 99, 99, "bf16")]).notes[0]
    assert "Extrapolated" in CalibratedModel(device).price([Matmul(1, 9999, 9999, 9999, "fp32")]).notes[0]
    with pytest.raises(RuncastError, match="no measured link"):
        CalibratedModel(device).price([Collective("all_reduce", 1024, 2)])


def test_each_machine_in_a_merged_file_becomes_a_device_and_this_one_is_local(toy, tmp_path):
    here = describe_host().hardware_id
    write_recording(tmp_path / "all.parquet", toy.sweep(10, hardware_id=here) + toy.sweep(10))
    assert [device.name for device in fit_devices([tmp_path / "all.parquet"])] == ["local", "toy-cpu-1-thread-abcd"]


def test_a_new_recording_extends_the_saved_device_and_another_thread_count_leaves_it_alone(toy, tmp_path):
    here, own = describe_host().hardware_id, Matmul(1, 77, 777, 777, "fp32")
    save_device(fit_device(toy.sweep(10, hardware_id=here), "local"))
    write_recording(tmp_path / "own.csv", [toy.row(own, scale=3, hardware_id=here)])
    (extended,) = fit_devices([tmp_path / "own.csv"])
    assert len(measured_on(extended)) == 21
    assert seconds(extended, own) == pytest.approx(3 * toy.true_seconds(own), rel=1e-3)

    write_recording(tmp_path / "two.csv", [toy.row(own, hardware_id=here, threads=2)])
    assert fit_devices([tmp_path / "two.csv"])[0].name == f"toy-cpu-2-threads-{here[:4]}"
    with pytest.raises(RuncastError, match="another machine or thread count"):
        fit_devices([tmp_path / "two.csv"], name="local")


@pytest.mark.parametrize(
    "damage",
    [{"kernel_rows": []}, {"kernel_rows": ['["Matmul",1]']}, {"version": 2}, {"between_seconds": {"operator": -1}}],
)
def test_a_damaged_calibration_is_named(toy, damage):
    device = fit_device(toy.sweep(3), "toy")
    save_device(replace(device, calibration={**device.calibration, **damage}))
    with pytest.raises(RuncastError, match="calibration of toy is damaged"):
        seconds(find_device("toy"), toy.matmul())


def test_a_calibration_of_version_1_opens_whole():
    path = STORED / "runcast-calibration-v1" / "device.json"
    rows = [json.loads(row) for row in json.loads(path.read_text())["calibration"]["kernel_rows"]]
    device = load_device(path)
    measured = measured_on(device)
    stored = [(row[0].replace("Stream", "MemoryBoundKernel"), row[-1]) for row in rows]
    assert [(type(kernel).__name__, time) for kernel, time in measured.items()] == stored
    assert {row[0] for row in rows} == {"Matmul", "Convolution", "Attention", "Recurrent", "Stream"}
    assert list(CalibratedModel(device).price(list(measured)).seconds) == [row[-1] for row in rows]
    assert calibration_of(device).between_seconds


def with_pace(rows, slowness):
    """The rows as a machine would have given them that was slowed by these factors."""
    return [
        replace(
            row, samples_seconds=tuple(slow * s for s in row.samples_seconds), pace_seconds=(slow * 1e-4, slow * 5e-5)
        )
        for row, slow in zip(rows, slowness, strict=False)
    ]


def test_timings_from_fast_and_slow_moments_are_brought_to_the_average_pace(toy):
    rows = [toy.row(toy.matmul()) for _ in range(200)]
    measured = measured_on(fit_device(with_pace(rows, itertools.cycle((1.0, 1.6))), "toy"))
    ratios = [seconds / toy.true_seconds(kernel) for kernel, seconds in measured.items()]
    assert 1.15 < min(ratios) < max(ratios) < 1.5
    assert statistics.stdev(ratios) < 0.05


def test_a_long_recording_moves_the_whole_device_to_its_pace_and_a_brief_one_does_not(toy):
    rows = [toy.row(toy.matmul()) for _ in range(200)]
    device, old = fit_device(with_pace(rows, itertools.cycle((0.8, 1.2))), "toy"), Matmul(1, 900, 900, 900, "fp32")
    brief, long = [toy.row(toy.relu(99))], [toy.row(Matmul(1, 4000 + n, 4000, 4000, "fp32")) for n in range(60)]
    after = [seconds(fit_device(with_pace(new, itertools.repeat(1.5)), "toy", device), old) for new in (brief, long)]
    assert after[0] == pytest.approx(seconds(device, old), rel=0.02)
    assert after[1] == pytest.approx(1.5 * toy.true_seconds(old), rel=0.08)


def test_a_kind_timed_only_on_a_few_elements_is_not_extrapolated_from_its_cost_per_call():
    def stream(kind, elements):
        return MemoryBoundKernel(kind, 4 * elements, 4 * elements, elements, row_length=elements, name=kind)

    def on_a_gpu(elements):
        return 20e-6 + 8 * elements / 2e12

    measured = {stream("elementwise", 2**power): on_a_gpu(2**power) for power in range(4, 28)}
    measured |= {stream("sort", elements): on_a_gpu(elements) for elements in (5, 7, 10, 11)}
    (seconds,) = KernelTimes(measured).seconds([stream("sort", 2**24)])
    assert seconds < 3 * on_a_gpu(2**24)


def test_what_timing_adds_inside_a_model_is_taken_off_again(toy):
    kernel, added = Matmul(1, 256, 256, 256, "fp32"), 3e-5
    fields = {"pace_seconds": (1e-4, added), "parameters": {"timed_in_model": True}}
    fitted = measured_on(fit_device([toy.row(kernel, extra_seconds=added, **fields)], "toy"))
    assert fitted[kernel] == pytest.approx(toy.true_seconds(kernel), rel=0.01)
