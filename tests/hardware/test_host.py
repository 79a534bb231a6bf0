import json
import socket
from dataclasses import replace
from pathlib import Path

from runcast.hardware.host import HostGpu, describe_host, parse_nvidia_smi
from runcast.hardware.host_cpu import parse_cpuinfo, read_caches


def test_an_x86_processor_is_read():
    text = "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Xeon  Gold\n"
    text += "flags\t\t: fpu avx2 avx512f sse4_2\npower management:\n\n"
    assert parse_cpuinfo(text) == ("Xeon Gold", "GenuineIntel-6-85", ("SSE4.2", "AVX2", "AVX-512"))


def test_an_arm_processor_is_named_from_its_cores_without_its_serial_number():
    core = "Features\t: fp asimd asimddp\nCPU implementer\t: 0x41\nCPU part\t: {}\n\n"
    text = core.format("0xd05") * 2 + core.format("0xd0b") + "Serial\t\t: 10000000abcd\n"
    assert parse_cpuinfo(text) == ("Arm Cortex-A55 + Arm Cortex-A76", "0x41:0xd05+0x41:0xd0b", ("NEON", "DotProd"))


def test_data_caches_are_read_and_one_without_a_size_is_passed_over(tmp_path):
    caches = [("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "2M"), ("3", "Unified")]
    for index, values in enumerate(caches):
        (tmp_path / f"index{index}").mkdir()
        for name, value in zip(("level", "type", "size"), values, strict=False):
            (tmp_path / f"index{index}" / name).write_text(value + "\n")
    assert read_caches(tmp_path) == {"L1": 48 * 1024, "L2": 2 * 1024**2}


def test_gpus_are_read_even_where_memory_is_shared():
    gpus = parse_nvidia_smi("NVIDIA L4, 23034, 550.54\nNVIDIA GB10, [N/A], 580.1\n")
    assert gpus == (HostGpu("NVIDIA L4", 23034 * 2**20, "550.54"), HostGpu("NVIDIA GB10", None, "580.1"))


def test_the_id_follows_the_hardware_and_not_the_software():
    host = replace(describe_host(), memory_bytes=31 * 2**30)
    updated = replace(host, os="Linux 99", governor="powersave", libraries={}, memory_bytes=31 * 2**30 - 4096)
    assert updated.hardware_id == host.hardware_id
    assert replace(host, gpus=(HostGpu("NVIDIA L4", 1, "1"), *host.gpus)).hardware_id != host.hardware_id


def test_the_description_does_not_name_the_machine_or_a_path():
    text = json.dumps(describe_host().to_dict())
    assert f'"{socket.gethostname()}' not in text
    assert str(Path.home()) not in text
