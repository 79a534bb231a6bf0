"""Predicting a saved 70B generation profile on the whole catalogue, against merely importing torch.

    python benchmarks/catalogue_speed.py [--runs 5] [--profile run.json]

Both are whole processes, run in turn. Exits with 1 unless each engine's median is below that of the import.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from runcast.base.timing.sampling import time_once
from runcast.hardware.catalogue import shipped_devices

WORKLOAD = ("llama-3.1-70b", "--mode", "generate", "--seq", "512", "--new-tokens", "256")
PEER = "import torch"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--profile", type=Path, help="that profile, if it is already saved")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:

        def python(*words: object) -> None:
            environment = os.environ | {"RUNCAST_HOME": folder}
            subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL, env=environment)

        saved = arguments.profile or Path(folder) / "run.json"
        if not arguments.profile:
            python("-m", "runcast", "profile", *WORKLOAD, "-o", saved)
        predict = partial(python, "-m", "runcast", "predict", saved, "--on", "all")
        commands = {
            PEER: partial(python, "-c", PEER),
            "predict": predict,
            "predict, serving engine": partial(predict, "--engine", "serving"),
        }
        # The first round fills the file cache.
        rounds = [[time_once(command) for command in commands.values()] for _ in range(1 + arguments.runs)][1:]
    seconds = dict(zip(commands, map(median, zip(*rounds, strict=True)), strict=True))
    print(f"{len(shipped_devices())} devices, median of {arguments.runs} runs")
    for name, value in seconds.items():
        print(f"{name:<24} {value:5.2f} s  {value / seconds[PEER]:.2f} of the import")
    return int(any(value > seconds[PEER] for value in seconds.values()))


if __name__ == "__main__":
    sys.exit(main())
