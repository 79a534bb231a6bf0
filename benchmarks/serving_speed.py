"""Simulating and planning from a saved profile, against merely importing torch.

    python benchmarks/serving_speed.py [--runs 3] [--profile run.json]

Each is a whole process, timed by the CPU time that it uses. Exits with 1 if a median misses its target.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from process_usage import usage_of

WORKLOAD = ("llama-3.1-8b", "--mode", "generate", "--seq", "1024", "--new-tokens", "256")
DEVICES = "l4,a10,l40s,rtx-4090,a100-sxm-80gb,rtx-pro-6000-server,h100-sxm,h200-sxm,b200,mi300x"
PEER, SHORT, LONG, PLAN = "import torch", "10,000 requests", "100,000 requests", "plan over ten devices"
# What it is compared with, and the most that their ratio may be.
TARGETS = {SHORT: (PEER, 1), LONG: (SHORT, 12), PLAN: (PEER, 5)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--profile", type=Path, help="that profile, if it is already saved")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:

        def python(*words: object) -> float:
            return usage_of([sys.executable, *words], os.environ | {"RUNCAST_HOME": folder}).cpu_seconds

        saved = arguments.profile or Path(folder) / "run.json"
        if not arguments.profile:
            python("-m", "runcast", "profile", *WORKLOAD, "-o", saved)
        simulate = ("-m", "runcast", "simulate", saved, "--on", "h100-sxm", "--rate", 10, "--num-requests")
        limits = ("--max-first-token", "500ms", "--max-per-token", "30ms")
        commands = {
            PEER: ("-c", PEER),
            SHORT: (*simulate, 10_000),
            LONG: (*simulate, 100_000),
            PLAN: ("-m", "runcast", "plan", saved, "--on", DEVICES, "--rate", 50, *limits),
        }
        rounds = [[python(*words) for words in commands.values()] for _ in range(arguments.runs)]
    seconds = dict(zip(commands, map(median, zip(*rounds, strict=True)), strict=True))
    print(f"{PEER:<22} {seconds[PEER]:6.2f} s")
    for name, (peer, most) in TARGETS.items():
        print(f"{name:<22} {seconds[name]:6.2f} s  {seconds[name] / seconds[peer]:.2f} times {peer} (target {most})")
    return int(any(seconds[name] > most * seconds[peer] for name, (peer, most) in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
