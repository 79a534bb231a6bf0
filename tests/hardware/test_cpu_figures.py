import csv

import pytest

from runcast.base.errors import RuncastError
from runcast.hardware.cpu_figures import is_known_cpu
from runcast.hardware.datasheet import from_datasheet
from runcast.hardware.tables import table_rows


def machine(**figures):
    return from_datasheet({"name": "mine", "mem_gb": 64, **figures})


def test_a_listed_processor_needs_only_its_name():
    device = machine(cpu="AMD Ryzen 9 7950X 16-Core Processor")
    (cores,) = device.processor.cores
    assert (device.is_cpu, cores.design, cores.count) == (True, "zen4", 16)
    assert device.memory_bytes_per_second == pytest.approx(2 * 8 * 5200e6)
    assert device.assumptions == ("mem_bw_gb_s = 83.2",)


def test_a_slice_has_the_sockets_memory_and_only_its_own_chiplets():
    device = machine(cpu="AMD EPYC 9R14", cpu_cores=16, read_gb_s=70, instructions="fpu avx2 avx512f sse4_2")
    processor = device.processor
    assert device.memory_bytes_per_second == pytest.approx(12 * 8 * 4800e6)
    assert (processor.cache_bytes, processor.read_bytes_per_second) == (2 * 32 * 2**20, 70e9)
    assert processor.fabric_bytes_per_second == pytest.approx(2 * 32 * 1800e6)
    assert processor.instructions == ("avx2", "avx512f")


def test_more_cores_than_a_server_processor_has_are_several_sockets():
    device = machine(cpu="Intel Xeon Platinum 8380", cpu_cores=80)
    assert device.memory_bytes_per_second == pytest.approx(2 * 8 * 8 * 3200e6)
    assert "2 sockets" in device.assumptions


@pytest.mark.parametrize(
    ("cpu", "design"),
    [
        ("AMD EPYC 7B13", "zen3"),
        ("AMD EPYC 9B14", "zen4"),
        ("AMD EPYC-Rome Processor", "zen2"),
        ("AMD Ryzen 5 8600G", "zen4"),
        ("Intel(R) Xeon(R) Gold 6338 CPU @ 2.00GHz", "ice-lake"),
        ("Intel(R) Xeon(R) CPU E5-2650 v3 @ 2.30GHz", "haswell"),
        ("12th Gen Intel(R) Core(TM) i5-12600K", "golden-cove"),
        ("Intel(R) Core(TM) i5-1135G7 @ 2.40GHz", "sunny-cove"),
        ("Neoverse-V2", "neoverse-v2"),
    ],
)
def test_an_unlisted_processor_takes_its_familys_design_and_says_so(cpu, design):
    device = machine(cpu=cpu, cpu_cores=4)
    assert (device.processor.cores[0].design, device.processor.core_count) == (design, 4)
    assert "same family" in device.assumptions[0]


def test_each_family_goes_by_a_listed_processor():
    assert [row for row in table_rows("cpu_families.csv") if not is_known_cpu(row["usual_member"])] == []


def test_a_peak_clock_bounds_that_of_all_cores_and_a_stated_one_is_kept():
    assert machine(cpu="Ryzen 9 7950X", clock_mhz=3000).clock_mhz == 3000
    assert machine(cpu="Ryzen 9 7950X", clock_mhz=5700).clock_mhz < 5700
    assert machine(cpu="Ryzen 9 7950X", cpu_clock_mhz=5500).clock_mhz == 5500


def test_a_measured_rate_overrules_assumed_limits():
    device = machine(cpu="Ryzen 7 7700X", read_gb_s=95)
    assert device.memory_bytes_per_second > 95e9
    assert device.processor.fabric_bytes_per_second == 0


@pytest.mark.parametrize("typed", ["AVX-512, AVX-512_VNNI", ["avx2", "AVX512F", "avx512_vnni"], "avx512f;avx512vnni"])
def test_instructions_are_read_as_people_type_them(typed):
    assert machine(cpu="EPYC 9654", instructions=typed).processor.instructions == ("avx2", "avx512f", "avx512_vnni")


def test_a_gpu_and_a_cpu_in_one_sheet_share_the_memory():
    figures = {"mem_bw_gb_s": 256, "fp32_tflops": 20, "architecture": "rdna3.5", "clock_mhz": 2900, "gpu_mem_gb": 60}
    device = machine(cpu_design="zen5", cpu_cores=8, cpu_clock_mhz=4000, **figures)
    assert (device.is_unified, device.gpu_memory_bytes) == (True, 60 * 2**30)
    assert (device.clock_mhz, device.processor.cores[0].clock_mhz) == (2900, 4000)


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ({"cpu": "Zilog Z80", "cpu_cores": 1}, 'unknown cpu "Zilog Z80"'),
        ({"cpu_cores": 8}, "cpu is missing"),
        ({"cpu": "Neoverse-V2"}, "cpu_cores is missing"),
        ({"cpu": "Ryzen 9 7950X", "cpu_cores": 32}, "not threads"),
        ({"cpu": "Ryzen 9 7950X", "cpu_cores": 7.5}, "whole number"),
        ({"cpu": "Ryzen 9 7950X", "clock_mhz": 5.7}, "in MHz"),
        ({"cpu": "Ryzen 9 7950X", "instructions": "sve"}, "has no sve"),
        ({"cpu": "Ryzen 9 7950X", "instructions": "fast"}, "names none of"),
        ({"cpu": "Ryzen 9 7950X", "mem_bw_gb_s": 60, "read_gb_s": 70}, "above mem_bw_gb_s"),
        ({"cpu": "Ryzen 9 7950X", "efficiency_cores": 4}, "needs efficiency_design"),
        ({"cpu": "Ryzen 9 7950X", "gpu_mem_gb": 128, "mem_bw_gb_s": 60, "fp32_tflops": 1}, "share of mem_gb"),
        ({"cpu_design": "zen4", "cpu_cores": 8}, "mem_bw_gb_s is missing"),
    ],
)
def test_an_impossible_sheet_is_refused_with_its_cause(figures, message):
    with pytest.raises(RuncastError, match=message):
        machine(**figures)


def test_every_rented_machine_of_the_public_tables_can_be_described(shared_data):
    with (shared_data / "local/devices.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["measured_read_source"] == "sparecores"]
    assert rows
    for row in rows:
        figures = {key: row[key] for key in ("cpu_cores", "clock_mhz")}
        cpu = row["device"].split(" (")[0]
        device = machine(cpu=cpu, read_gb_s=row["measured_read_gb_s"], instructions=row["note"], **figures)
        assert device.processor.core_count == int(row["cpu_cores"])
        assert 0 < device.processor.read_bytes_per_second <= device.memory_bytes_per_second
