"""Holds `runcast explain` against Holistic Trace Analysis (HTA): the same breakdown, in at most half its time.

    python -m venv hta && hta/bin/pip install HolisticTraceAnalysis "pandas<3"
    python benchmarks/explain_peer.py ../shared/data --hta hta/bin/python

HTA divides the time from the first kernel to the last into computing, other work of the GPU, and idling. The same
stretch is divided here, and the gap is the largest difference of the three, as a share of that stretch. HTA has
all copies within the GPU as other work, and runcast has the model's own as computing, which is most of the gap.

Two habits of HTA 0.5 are taken out of the comparison. It rounds each kernel inwards to whole microseconds, unless
HTA_DISABLE_NS_ROUNDING is set. And it takes a host's operator for a kernel if that names a stream, as Triton's do,
so it gets the file without those arguments.

Times are the CPU seconds of whole processes on the file as it is: the least of several, with bytecode cached as after
an installation. Exits with 1 if a gap passes 2%, or a ratio of times 0.5.
"""

import argparse
import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from process_usage import usage_of

from runcast.sources.profiler.breakdown import Activity, Coverage
from runcast.sources.profiler.reading import read_trace

MAX_GAP = 0.02
MAX_TIME_RATIO = 0.5

HTA_SCRIPT = """
import json, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="/", include_last_profiler_step=True)
row = analysis.get_temporal_breakdown(visualize=False).iloc[0]
print(json.dumps([row[name + "_time(us)"] / 1e6 for name in ("compute", "non_compute", "idle")]))
"""


def own_breakdown(path: Path) -> list[float]:
    """Gives HTA's three parts. HTA keeps every kernel, unless the trace has several steps."""
    trace = read_trace(path)
    is_stepped = trace.steps_found_by == "ProfilerStep ranges" and len(trace.steps) > 1
    kernels = list(trace.step_kernels() if is_stepped else trace.kernels)
    start, end = min(kernel.start for kernel in kernels), max(kernel.end for kernel in kernels)
    compute = Activity(kernels, []).breakdown(start, end).compute
    busy = Coverage(kernels).seconds(start, end)
    return [compute, busy - compute, end - start - busy]


def hta_breakdown(python: str, path: Path, folder: Path) -> list[float] | None:
    document = json.loads(gzip.decompress(path.read_bytes()))
    for event in document["traceEvents"]:
        if event.get("cat") == "cpu_op":
            event["args"].pop("stream", None)
    copy = folder / "trace.json"
    copy.write_text(json.dumps(document))
    environment = os.environ | {"HTA_DISABLE_NS_ROUNDING": "1"}
    done = subprocess.run([python, "-c", HTA_SCRIPT, copy], env=environment, capture_output=True, text=True)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def cpu_seconds(command: list[str | Path], folder: Path) -> float:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    return usage_of(command, environment).cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds traces/")
    parser.add_argument("--hta", required=True, help="a Python that has Holistic Trace Analysis")
    parser.add_argument("--repeats", type=int, default=3, help="of each timing; 0 compares only the breakdown")
    options = parser.parse_args()
    traces = options.data.resolve() / "traces"
    with (traces / "index.csv").open(newline="") as index:
        files = [row["file"] for row in csv.DictReader(index)]
    missed = False
    print(f"{'':58}{'HTA compute':>12}{'other':>10}{'idle, ms':>12}{'gap':>8}", end="")
    print(f"{'runcast':>9}{'HTA':>8}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in files:
            theirs = hta_breakdown(options.hta, traces / file, folder)
            if theirs is None:
                print(f"{file:58}HTA does not read it")
                continue
            ours = own_breakdown(traces / file)
            gap = max(abs(own - other) for own, other in zip(ours, theirs, strict=True)) / sum(theirs)
            line = f"{file:58}{theirs[0] * 1e3:12.3f}{theirs[1] * 1e3:10.3f}{theirs[2] * 1e3:12.3f}{gap:8.2%}"
            missed |= gap > MAX_GAP
            commands = ([sys.executable, "-m", "runcast", "explain"], [options.hta, "-c", HTA_SCRIPT])
            rounds = [
                [cpu_seconds([*each, traces / file], folder) for each in commands] for _ in range(options.repeats)
            ]
            if rounds:
                own, other = map(min, zip(*rounds, strict=True))
                line += f"{own:8.2f}s{other:7.2f}s{own / other:7.2f}"
                missed |= own / other > MAX_TIME_RATIO
            print(line, flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
