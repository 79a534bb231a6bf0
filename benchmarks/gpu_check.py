"""All that needs a GPU, in a quarter of an hour. Nothing that it measures is in any fit.

    python benchmarks/gpu_check.py FOLDER             # measure, then compare with runcast's predictions
    python benchmarks/gpu_check.py FOLDER --compare   # only compare, on any machine

Each part runs alone, is stopped at its share of the time, and saves as it goes. Exits with 1 if one fails or is
stopped, except that the models are taken in order for as long as there is time.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpu_suite.comparison import compare

HERE = Path(__file__).parent
SUITE = HERE / "gpu_suite"


def parts(arguments: argparse.Namespace) -> dict[str, tuple[float, list[object]]]:
    """Each one's share of the time, and its arguments to Python."""
    folder, device, runcast = arguments.folder, arguments.device, ["-m", "runcast"]
    script = [SUITE / "train_script.py", 1024 if device == "cuda" else 64]
    bench = ["resnet-18", "--device", device, "--processes", 2, "--store", folder / "store.sqlite", "--json"]
    tests = [HERE.parent / "tests" / each for each in ("placement/backends", "measure/test_measured_profile.py")]
    return {
        "script": (0.04, script),
        "bench": (0.08, [*runcast, "bench", *bench]),
        "run": (0.05, [*runcast, "run", "-o", folder / "script-profile.json", *script]),
        "tests": (0.1, ["-m", "pytest", "-q", "-k", "gpu or opencl", *tests]),
        "compiled": (0.65, [SUITE / "script_runs.py", folder / "scripts.jsonl"]),
        "models": (1, [SUITE / "model_runs.py", arguments.workloads, folder / "models.jsonl", "--device", device]),
    }


def run_part(name: str, words: list[object], folder: Path, seconds: float) -> dict[str, object]:
    start = time.monotonic()
    with (folder / f"{name}.out").open("w") as out, (folder / f"{name}.err").open("w") as err:
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=out, stderr=err, start_new_session=True)
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "stopped"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return {"part": name, "outcome": outcome, "seconds": round(time.monotonic() - start, 1)}


def measure(arguments: argparse.Namespace) -> bool:
    arguments.folder.mkdir(parents=True)
    whole, good = 60 * arguments.minutes, True
    end = time.monotonic() + whole
    with (arguments.folder / "parts.jsonl").open("x") as log:
        for name, (share, words) in parts(arguments).items():
            if name in (arguments.only or [name]) and (name != "compiled" or arguments.device == "cuda"):
                result = run_part(name, words, arguments.folder, min(share * whole, end - time.monotonic()))
                print(json.dumps(result), file=log, flush=True)
                print(*result.values(), flush=True)
                good &= result["outcome"] == "passed" or (name, result["outcome"]) == ("models", "stopped")
    return good


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder, for what is measured")
    parser.add_argument("--compare", action="store_true", help="measure nothing")
    parser.add_argument("--on", help="the device to predict. Default: the GPU that ran the models")
    parser.add_argument("--minutes", type=float, default=13, help="for measuring; comparing takes two more")
    parser.add_argument("--only", action="append", choices=("script", "bench", "run", "tests", "compiled", "models"))
    parser.add_argument("--workloads", type=Path, default=SUITE / "workloads.jsonl")
    parser.add_argument("--device", default="cuda", help="cpu rehearses the check, and takes no peak memory")
    arguments = parser.parse_args()
    if arguments.folder.exists() != arguments.compare:
        parser.error(f"{arguments.folder} {'does not exist' if arguments.compare else 'exists; name a new folder'}")
    good = arguments.compare or measure(arguments)
    return int(not (compare(arguments.folder, arguments.on) and good))


if __name__ == "__main__":
    sys.exit(main())
