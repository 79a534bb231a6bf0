"""The OpenCL-free path on Arm: ONNX Runtime's aarch64 wheel runs a planned segment under qemu-user and matches x86.

It checks values only: emulated times say nothing about Arm hardware. It needs x86 Debian with qemu-user, and unpacks
Debian's arm64 Python and the aarch64 wheels into FOLDER. Nothing is installed.

    python benchmarks/placement_arm.py FOLDER
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from runcast.placement.backends.onnx_model import build_model, to_arrays
from runcast.placement.capture.checking import relative_error
from runcast.placement.placer import Settings, plain_torch, prepare
from runcast.placement.planning.plan_runner import PlanRunner
from runcast.placement.planning.planner import find_plan
from runcast.sources.workloads.loading import load_workload
from runcast.trace.workload_options import Options

MAX_ERROR = 1e-4

CORTEX_A72 = """processor\t: {}
Features\t: fp asimd
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""

ON_ARM = """
import platform, sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1] + "/segment.onnx", options, ["CPUExecutionProvider"])
numpy.savez(sys.argv[1] + "/outputs.npz", *session.run(None, dict(numpy.load(sys.argv[1] + "/inputs.npz"))))
print(platform.machine(), onnxruntime.__version__)
"""


def run(*command: object, **environment: str) -> str:
    done = subprocess.run(list(map(str, command)), env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout.strip()


def unpack_arm_python(folder: Path) -> Path:
    root, apt = folder / "root", folder / "apt"
    if not (root / "usr/bin/python3").exists():
        for part in ("lists/partial", "archives/partial"):
            (apt / part).mkdir(parents=True, exist_ok=True)
        (apt / "status").touch()
        settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "Dir::State": apt, "Dir::Cache": apt}
        settings["Dir::State::status"] = apt / "status"
        apt_get = ["apt-get", *(f"-o{name}={value}" for name, value in settings.items())]
        run(*apt_get, "update")
        run(*apt_get, "install", "--yes", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
        for package in (apt / "archives").glob("*.deb"):
            run("dpkg", "--extract", package, root)
    # Older qemu shows the guest the x86 /proc/cpuinfo, on which ONNX Runtime's probe of the processor crashes.
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(CORTEX_A72.format(number) for number in range(os.cpu_count() or 1)))
    return root


def fetch_wheels(folder: Path, python_version: str) -> Path:
    wheels = folder / f"onnxruntime-{version('onnxruntime')}"
    if not wheels.exists():
        platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "2014")]
        pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:", "--target", wheels]
        run(*pip, *platforms, f"--python-version={python_version}", f"onnxruntime=={version('onnxruntime')}")
    return wheels


def write_planned_segment(folder: Path) -> tuple[int, list[torch.Tensor], list[torch.Tensor]]:
    """Gives the segment's number of operators, and its outputs here on ONNX Runtime and on eager."""
    import onnx

    workload = load_workload("resnet-18", options=Options(image_size=96), weights=True)
    settings = Settings(backends="onnxruntime", pin={"*": "onnxruntime"}, opencl=False)
    with plain_torch():
        problem, *_ = prepare(
            workload.module.eval(),
            [(workload.args, dict(workload.kwargs))],
            settings,
            is_fragment=False,
            is_checked=False,
        )
        ((stage,),) = find_plan(problem, PlanRunner(problem)).plan
    segment, example = problem.captures[0].graph.segment(stage.start, stage.stop), problem.captures[0].examples[0]
    model, weights = build_model(segment)
    for port in [port for port in model.graph.input if port.name in weights]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights[port.name], port.name))
        model.graph.input.remove(port)
    onnx.save(model, folder / "segment.onnx")
    names = [port.name for port in model.graph.input]
    np.savez(folder / "inputs.npz", **dict(zip(names, to_arrays(example.inputs), strict=True)))
    here = problem.roster.present[stage.backend].compile(segment, 1)(*example.inputs)
    return len(segment.nodes), list(here), list(segment.to_fx()(*example.inputs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    if not (shutil.which("qemu-aarch64") and shutil.which("apt-get")):
        sys.exit("This check needs Debian's apt-get and qemu-user.")
    root = unpack_arm_python(folder)
    python = ("qemu-aarch64", "-cpu", "cortex-a72", "-L", root, root / "usr/bin/python3")
    wheels = fetch_wheels(folder, run(*python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])"))
    operators, on_x86, on_eager = write_planned_segment(folder)
    machine = run(*python, "-c", ON_ARM, folder, PYTHONPATH=str(wheels), ORT_DISABLE_TELEMETRY="1")
    on_arm = [torch.from_numpy(array) for array in np.load(folder / "outputs.npz").values()]
    errors = {
        f"relative_error_to_{name}": max(relative_error(*pair) for pair in zip(on_arm, outputs, strict=True))
        for name, outputs in (("x86", on_x86), ("eager", on_eager))
    }
    opencl = "pyopencl" in sys.modules
    print(json.dumps({"ran_on": machine, "operators": operators, "imported_pyopencl": opencl, **errors}))
    return opencl or not machine.startswith("aarch64") or max(errors.values()) > MAX_ERROR


if __name__ == "__main__":
    sys.exit(main())
