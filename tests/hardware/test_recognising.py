import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from runcast.hardware import system
from runcast.hardware.catalogue import find_device, save_device
from runcast.hardware.device import Device
from runcast.hardware.host import HostGpu
from runcast.hardware.host_cpu import Cpu
from runcast.hardware.machines import this_cpu, this_machine
from runcast.hardware.system import System

GIB = 2**30
ZEN4 = ("AVX2", "AVX-512", "AVX-512 VNNI", "AVX-512 BF16")


def x86(name, vectors=ZEN4, cores=16, model="AuthenticAMD-25-97"):
    return Cpu(name, model, "x86_64", cores, 2 * cores, vectors, {})


def arm(name, cores, vectors=("NEON", "DotProd"), model="0x41:0xd0b"):
    return Cpu(name, model, "aarch64", cores, cores, vectors, {})


DESKTOP = x86("AMD Ryzen 9 7950X 16-Core Processor")


@pytest.fixture
def on(monkeypatch):
    def pretend(cpu, gib, **facts):
        described = System(cpu=cpu, memory_bytes=round(gib * GIB), **{"usable_cores": cpu.cores, **facts})
        monkeypatch.setattr(system, "describe_system", lambda: described)

    return pretend


def test_a_desktop_without_a_gpu_is_its_cpu_with_the_usable_cores(on):
    on(DESKTOP, 62, usable_cores=4)
    device = find_device("local")
    assert (device.name, device.is_cpu, device.memory_bytes) == ("local", True, 62 * GIB)
    assert [(cores.design, cores.count) for cores in device.processor.cores] == [("zen4", 4)]


def test_threads_that_a_virtual_machine_shows_as_cores_are_not_counted(on):
    on(replace(DESKTOP, cores=32), 62)
    assert this_cpu().processor.core_count == 16


def test_a_gpu_is_told_by_its_name_and_its_size(on):
    on(DESKTOP, 62, nvidia_gpus=(HostGpu("NVIDIA GeForce RTX 4060 Ti", 16380 * 2**20, "550"),))
    assert (this_machine().name, find_device("local").name) == ("rtx-4060-ti-16gb",) * 2
    assert (this_cpu().is_cpu, find_device("local-cpu").is_cpu) == (True, True)


@pytest.mark.parametrize("gpu", [HostGpu("NVIDIA Prototype", 2**34, "1"), HostGpu("NVIDIA L4", 2**32, "1")])
def test_a_gpu_that_is_not_listed_is_said_to_be_left_out(on, gpu):
    on(DESKTOP, 62, nvidia_gpus=(gpu,))
    assert this_machine().is_cpu
    assert gpu.name in this_machine().assumptions[0]


@pytest.mark.parametrize(
    ("cpu", "design"),
    [
        (x86("AMD EPYC", (*ZEN4, "AVX-VNNI"), 2), "zen5"),
        (x86("Intel(R) Xeon(R) CPU @ 2.20GHz", ("AVX2",), 1, "GenuineIntel-6-79"), "haswell"),
        (x86("Intel(R) Xeon(R) Processor", (*ZEN4, "AMX"), 4, "GenuineIntel-6-143"), "sapphire-rapids"),
        (x86("QEMU Virtual CPU version 2.5+", ("SSE4.2",), 2, "GenuineIntel-15-107"), "sandy-bridge"),
        (x86("Intel64 Family 6 Model 158 Stepping 10, GenuineIntel", (), 6, ""), "skylake"),
        (arm("Arm core 0xc0:0xac3", 8), "neoverse-n1"),
        (arm("Arm core 0x61:0x000", 8, model="0x61:0x000"), "apple-m4"),
    ],
)
def test_a_hidden_model_is_told_by_its_instructions_and_that_is_said(on, cpu, design):
    on(cpu, 8)
    assert this_cpu().processor.cores[0].design == design
    assert "is not listed" in this_cpu().assumptions[0]


def test_a_mac_is_its_chip_with_its_gpu_cores_and_memory_and_pytorch_gets_its_cpu(on):
    on(arm("Apple M4 Max", 14, ("NEON",), ""), 36, gpu_cores=32)
    mac = this_machine()
    assert (mac.name, mac.memory_bytes_per_second, mac.gpu_memory_bytes) == ("m4-max-32c", 410e9, 27 * GIB)
    assert (mac.assumptions, "sme" in mac.processor.instructions) == ((), True)
    assert [cores.count for cores in find_device("local").processor.cores] == [10, 4]
    assert find_device("local").is_cpu


def test_a_mac_that_hides_its_gpu_is_said_to_be_taken_as_the_full_one(on):
    on(arm("Apple M1 (Virtual)", 3, ("NEON",), ""), 7)
    assert (this_machine().name, this_machine().assumptions) == ("m1", ("8 GPU cores",))


def test_boards_are_told_by_their_model(on):
    on(arm("Arm Cortex-A76", 4), 7.9, board="Raspberry Pi 5 Model B Rev 1.0")
    assert this_machine().memory_bytes_per_second == pytest.approx(17.1e9)
    on(arm("Arm core 0x41:0xd42", 8), 29.9, board="NVIDIA Jetson AGX Orin Developer Kit")
    assert this_machine().name == "jetson-agx-orin-32gb"
    on(arm("Arm core 0x41:0xd42", 6), 7.4, board="NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super")
    assert this_machine().name == "jetson-orin-nano-super"


def test_a_dgx_spark_is_told_by_its_gpu(on):
    on(arm("Arm core 0x41:0xd87", 20), 119.7, nvidia_gpus=(HostGpu("NVIDIA GB10", None, "580"),))
    assert (this_machine().name, this_cpu().processor.cores[0].design) == ("gb10", "cortex-x925")


def test_strix_halo_counts_what_its_firmware_set_aside_and_a_desktop_does_not(on):
    split = {"set_aside_bytes": 96 * GIB, "gpu_limit_bytes": 111 * GIB}
    on(x86("AMD RYZEN AI MAX+ 395 w/ Radeon 8060S"), 31, **split)
    assert (this_machine().memory_bytes, this_machine().gpu_memory_bytes) == (127 * GIB, 111 * GIB)
    on(DESKTOP, 31, **split)
    assert this_machine().memory_bytes == 31 * GIB


def test_a_calibration_wins_as_local_but_not_as_this_machine(on):
    on(DESKTOP, 62)
    save_device(Device(name="local", memory_bytes=GIB, architecture="cpu", calibration={}))
    assert (find_device("local").memory_bytes, this_machine().memory_bytes) == (GIB, 62 * GIB)


@pytest.fixture
def large_machine(monkeypatch):
    monkeypatch.setattr(system, "describe_cpu", lambda: DESKTOP)
    monkeypatch.setattr(system, "physical_cores", lambda: list(range(16)))
    monkeypatch.setattr(system, "nvidia_gpus", tuple)
    monkeypatch.setattr(system.psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))


@pytest.mark.parametrize(
    ("files", "cores", "gib"),
    [
        ({}, 16, 64),
        ({"": "0::/", "cpu.max": "max 100000", "memory.max": "max"}, 16, 64),
        ({"": "0::/a/b", "a/cpu.max": "250000 100000", "a/b/memory.max": str(8 * GIB)}, 3, 8),
        (
            {
                "": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1",
                "memory/memory.limit_in_bytes": str(4 * GIB),
                "cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
            4,
        ),
    ],
)
def test_the_limits_of_a_control_group_and_of_those_above_it_hold(tmp_path, large_machine, files, cores, gib):
    for name, text in files.items():
        path = tmp_path / (f"sys/fs/cgroup/{name}" if name else "proc/self/cgroup")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    found = system.linux_system(tmp_path)
    assert (found.usable_cores, found.memory_bytes) == (cores, gib * GIB)


def test_macos_tells_its_gpu_cores_and_a_raised_limit(large_machine, monkeypatch):
    registry = '+-o AGXAcceleratorG16X\n    {\n      "model" = "Apple M4 Pro"\n      "gpu-core-count" = 16\n    }\n'
    monkeypatch.setattr(system.sys, "platform", "darwin")
    monkeypatch.setattr(system.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=registry))
    monkeypatch.setattr(system, "sysctl", {"iogpu.wired_limit_mb": "57344"}.get)
    found = system.describe_system.__wrapped__()
    assert (found.gpu_cores, found.gpu_limit_bytes) == (16, 56 * GIB)


def test_this_very_machine_is_described_without_torch():
    code = "import sys; from runcast.hardware.machines import this_cpu; print(this_cpu().kind, 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "cpu False\n"
