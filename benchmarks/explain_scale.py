"""Whether `runcast explain` reads 1 GB in under 2 GiB, and whether its time grows in line with the file.

    python benchmarks/explain_scale.py ../shared/data [--megabytes 1000] [--on DEVICES]

Each large trace is a real one repeated, with later times and new ids, and written without spaces, so that it holds
more events than one of that size from Kineto. The ratio is of CPU seconds per byte, at the full size over a tenth of
it, without the time to start: 1 is linear. Exits with 1 if it passes 1.5, or if the memory passes 2 GiB.
"""

import argparse
import gzip
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from process_usage import Usage, usage_of

MAX_RATIO = 1.5
MAX_RESIDENT_BYTES = 2 * 2**30
TRACES = {
    "eager training": "holistic-trace-analysis/unnamed-128-rank0.json.gz",
    "compiled training": "modded-nanogpt/h100-2025-12-rank0.json.gz",
    "Python stacks": "tracelens/mi300x-resnet-ddp-checkpointing.json.gz",
    "graph replays": "tracelens/vllm-gpt-oss-decode.json.gz",
    "kernels only": "tracelens/mi210-kernels-only.json.gz",
}
IDS = ("correlation", "External id", "Sequence number")


def shifted(event: dict[str, Any], copy: int, span: float) -> dict[str, Any]:
    args = event.get("args", {})
    ids = {name: args[name] + copy * 10**8 for name in IDS if name in args}
    return event | {"ts": round(event["ts"] + copy * span, 3), "args": args | ids}


def write_repeated(source: Path, path: Path, size_bytes: int) -> None:
    document = json.loads(gzip.decompress(source.read_bytes()))
    events = [event for event in document.pop("traceEvents") if "ts" in event and event.get("cat") != "Trace"]
    timed = [event for event in events if event["ph"] == "X"]
    span = max(event["ts"] + event["dur"] for event in timed) - min(event["ts"] for event in timed) + 10
    with path.open("w") as file:
        file.write(json.dumps(document)[:-1] + ',"traceEvents":[')
        copy = 0
        while not copy or file.tell() < size_bytes:
            text = json.dumps([shifted(event, copy, span) for event in events], separators=(",", ":"))
            file.write(("," if copy else "") + text[1:-1])
            copy += 1
        file.write("]}")


def run(path: Path, flags: list[str]) -> Usage:
    return usage_of([sys.executable, "-m", "runcast", "explain", path, "--json", *flags])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds traces/")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--on", help="predict on these devices too")
    parser.add_argument("--only", choices=TRACES, action="append")
    options = parser.parse_args()
    flags = ["--traced-on", "h100-sxm", *(["--on", options.on] if options.on else [])]
    missed = False
    print(f"{'':20}{'MB':>6}{'seconds':>9}{'MB/s':>6}{'GiB':>6}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        for name in options.only or TRACES:
            runs = []
            for size_bytes in (0, options.megabytes * 10**5, options.megabytes * 10**6):
                write_repeated(options.data / "traces" / TRACES[name], path, size_bytes)
                runs.append((path.stat().st_size / 1e6, *run(path, flags)))
            (least, start, _), (small, small_seconds, _), (large, seconds, resident) = runs
            ratio = (seconds - start) / (large - least) / ((small_seconds - start) / (small - least))
            print(f"{name:20}{large:6.0f}{seconds:9.1f}{large / seconds:6.0f}{resident / 2**30:6.2f}{ratio:7.2f}")
            missed |= ratio > MAX_RATIO or resident > MAX_RESIDENT_BYTES
    sys.exit(missed)


if __name__ == "__main__":
    main()
