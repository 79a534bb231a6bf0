"""Plans for a rate, against the same plans by the search of an earlier commit.

    python benchmarks/serving_search_speed.py [--against COMMIT] [--runs 3]

The default is the last commit whose search had one pool, and no shared experts or drafts. Each plan is a whole process
from a saved profile, timed by the CPU time that it uses. Exits with 1 if the plans together take longer than they did.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from process_usage import usage_of

ROOT = Path(__file__).resolve().parents[1]
ONE_POOL_COMMIT = "3725d82"
DEVICES = "l4,a10,l40s,rtx-4090,a100-sxm-80gb,rtx-pro-6000-server,h100-sxm,h200-sxm,b200,mi300x"
LARGE_DEVICES = "h100-sxm,h200-sxm,b200,gb200,mi300x"
LIMITS = ("--max-first-token", "2s", "--max-per-token", "30ms")
PLANS = {
    "llama-3.1-8b": ("--on", DEVICES, "--rate", 50),
    "llama-3.1-70b": ("--on", LARGE_DEVICES, "--rate", 20, "--seq", 4096),
    "qwen3-30b-a3b": ("--on", DEVICES, "--rate", 50),
    "deepseek-v3": ("--on", LARGE_DEVICES, "--rate", 50),
}


def cpu_seconds(source: Path, home: Path, *words: object) -> float:
    """Of a command of the runcast in that folder."""
    environment = os.environ | {"RUNCAST_HOME": str(home), "PYTHONPATH": str(source)}
    return usage_of([sys.executable, "-m", "runcast", *words], environment).cpu_seconds


def plan_seconds(source: Path, home: Path, model: str, runs: int) -> float:
    saved = home / f"{model}.json"
    cpu_seconds(source, home, "profile", model, "--mode", "generate", "--seq", 1024, "--new-tokens", 256, "-o", saved)
    return min(cpu_seconds(source, home, "plan", saved, *PLANS[model], *LIMITS) for _ in range(runs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", default=ONE_POOL_COMMIT)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    total_then = total_now = 0.0
    with tempfile.TemporaryDirectory() as earlier, tempfile.TemporaryDirectory() as home:
        archive = subprocess.run(
            ["git", "archive", arguments.against, "src"], cwd=ROOT, check=True, capture_output=True
        )
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        for model in PLANS:
            then = plan_seconds(Path(earlier) / "src", Path(earlier), model, arguments.runs)
            now = plan_seconds(ROOT / "src", Path(home), model, arguments.runs)
            print(f"{model:<16} {then:6.2f} s then  {now:6.2f} s now  {now / then:.2f}", flush=True)
            total_then, total_now = total_then + then, total_now + now
    print(f"{'together':<16} {total_then:6.2f} s then  {total_now:6.2f} s now  {total_now / total_then:.2f}")
    return int(total_now > total_then)


if __name__ == "__main__":
    sys.exit(main())
