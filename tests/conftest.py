import json
import os
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import runcast
from runcast.cli.main import main
from runcast.jobs.parsing import parse_jobs
from runcast.runtimes.lower import lower
from runcast.runtimes.target import Target

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI nothing may be skipped but the tests that need a GPU."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def runcast_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("RUNCAST_HOME", str(home))
    monkeypatch.delenv("RUNCAST_STORE", raising=False)
    monkeypatch.delenv("RUNCAST_TOKEN", raising=False)
    return home


@pytest.fixture(scope="session")
def need():
    """need(present, what): skips where something outside the project is absent, but fails in CI."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")

    return check


@pytest.fixture(scope="session")
def shared_data(need):
    folder = Path(os.environ.get("RUNCAST_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    need(folder.is_dir(), "the public data sets in ../shared/data")
    return folder


@pytest.fixture
def cli(capsys):
    """cli("devices", "--json") runs a command in this process and gives its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, stdout=stdout, stderr=stderr)

    return run


LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 16384,
}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """llama(**options) is the profile of a three-layer Llama."""
    path = tmp_path_factory.mktemp("llama") / "config.json"
    path.write_text(json.dumps(LLAMA))
    return cache(lambda **options: runcast.profile(str(path), **options))


@pytest.fixture(scope="session")
def launches():
    """launches(profile, kind, **options) counts the kernels of that type in the first step, or in `step`."""

    def count(profile, kind, step=0, cpu=False, **options):
        (job,) = parse_jobs(profile, "h100-sxm", options)
        lowered = lower(job.trace, Target(job.runtime, job.layout, cpu=cpu))
        schedule = lowered.schedules[step]
        numbers = [*schedule.kernel, *(number for overlap in schedule.overlaps for number in overlap.kernel)]
        return Counter(kernel for number in numbers if isinstance(kernel := lowered.kernels[number], kind))

    return count


class GpuJob:
    """Writes the trace that Kineto would take of a host and its GPU. All times are in microseconds."""

    def __init__(self, gpu=("NVIDIA A100-SXM4-80GB", 85_000_000_000, 108), rank=None, world_size=None):
        name, memory, multiprocessors = gpu
        self.head = {
            "schemaVersion": 1,
            "deviceProperties": [{"id": 0, "name": name, "totalGlobalMem": memory, "numSms": multiprocessors}],
        }
        if rank is not None:
            self.head["distributedInfo"] = {"rank": rank, "world_size": world_size}
        self.events, self.now, self.free = [], 1000, {}

    def _add(self, category, name, start, length, args, pid=1):
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": pid, "ts": start, "dur": length}
        self.events.append(event | {"args": args})

    @contextmanager
    def range(self, name, category="user_annotation", args=None):
        start = self.now
        yield
        self._add(category, name, start, self.now - start, args or {})

    def steps(self, count):
        for number in range(count):
            with self.range(f"ProfilerStep#{number}"):
                yield number

    def work(self, length):
        self.now += length

    def launch(self, kernel, length, stream=7, category="kernel", call="cudaLaunchKernel", **args):
        """Takes the host 10 us, after which the kernel can start."""
        link = {"correlation": len(self.events) + 1}
        self._add("cuda_runtime", call, self.now, 10, link)
        self.now += 10
        start = max(self.now, self.free.get(stream, 0))
        self.free[stream] = start + length
        self._add(category, kernel, start, length, link | {"stream": stream, "device": 0} | args, pid=0)

    def operator(self, name, kernel, length, *shapes, dtype="c10::BFloat16", **args):
        """A shape of None is a scalar."""
        inputs = {
            "Input Dims": [shape or [] for shape in shapes],
            "Input type": [dtype if shape else "Scalar" for shape in shapes],
        }
        with self.range(name, "cpu_op", (inputs if shapes else {}) | args):
            self.launch(kernel, length)

    def sync(self, call="cudaStreamSynchronize"):
        with self.range(call, "cuda_runtime"):
            self.now = max(self.now + 1, *self.free.values())

    def save(self, path):
        path.write_text(json.dumps(self.head | {"traceEvents": self.events}))
        return path


@pytest.fixture(scope="session")
def gpu_job():
    return GpuJob
