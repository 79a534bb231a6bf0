"""Planning the training of a 70B model on 512 GPUs against importing torch, and one prediction on few and many GPUs.

    python benchmarks/training_speed.py [--runs 5]

All are whole processes, run in turn from a saved profile. Exits with 1 if the plan takes over 3 times the import, or
the prediction on many GPUs over 1.2 times that on few.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from statistics import median

from runcast.base.timing.sampling import time_once

PLAN = "--framework megatron --tokens 1T --global-batch 1024 --max-devices 512"
PREDICT = "--framework megatron --tp 8 --pp 4 --accumulate 16 --shard zero1 --on h100-sxm --no-advice --dp"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:

        def python(*words: str) -> None:
            environment = os.environ | {"RUNCAST_HOME": folder}
            subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL, env=environment, cwd=folder)

        def runcast(line: str) -> partial[None]:
            return partial(python, "-m", "runcast", *line.split())

        runcast("profile llama-3.1-70b --mode train --seq 4096 -o run.json")()
        commands = {
            "import torch": partial(python, "-c", "import torch"),
            "plan, every priced device": runcast(f"plan run.json {PLAN}"),
            "predict, 64 GPUs": runcast(f"predict run.json {PREDICT} 2"),
            "predict, 16,384 GPUs": runcast(f"predict run.json {PREDICT} 512"),
        }
        # The first round fills the file cache.
        rounds = [[time_once(command) for command in commands.values()] for _ in range(1 + runs)][1:]
    peer, plan, few, many = seconds = [median(each) for each in zip(*rounds, strict=True)]
    for name, value in zip(commands, seconds, strict=True):
        print(f"{name:<26} {value:5.2f} s  {value / peer:.2f} of the import")
    return int(plan > 3 * peer or many > 1.2 * few)


if __name__ == "__main__":
    sys.exit(main())
