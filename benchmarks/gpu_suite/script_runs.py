"""Time compiled_script.py in several settings. All are first compiled side by side, and then timed one by one."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPT = Path(__file__).with_name("compiled_script.py")
SETTINGS = (
    "gpt --batch 16",
    "gpt --batch 16 --compile",
    "gpt --batch 2 --compile",
    "gpt --batch 2 --compile reduce-overhead",
    "gpt --batch 8 --width 1280 --compile",
    "gpt --batch 16 --compile --muon",
    "gpt --batch 1 --seq 16384 --compile --window 1024",
    "llama --batch 2 --seq 2048 --width 2048 --layers 8",
    "llama --batch 2 --seq 2048 --width 2048 --layers 8 --compile",
    "llama --batch 4 --seq 2048 --width 2048 --layers 8 --compile --checkpointing",
    "bert --batch 32 --seq 512 --compile",
    "resnet50 --batch 256 --compile",
    "vit_b_16 --batch 128 --compile",
)


def measure(setting: str) -> dict[str, object]:
    done = subprocess.run([sys.executable, SCRIPT, *setting.split(), "--measure"], capture_output=True, text=True)
    if done.returncode:
        return {"arguments": setting, "error": done.stderr.strip().rpartition("\n")[2]}
    return {"arguments": setting, **json.loads(done.stdout.splitlines()[-1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--workers", type=int, default=4, help="each takes up to 18 GiB of the GPU")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.workers) as pool:
        list(pool.map(measure, [each for each in SETTINGS if "--compile" in each]))
    with arguments.output.open("x") as output:
        for row in map(measure, SETTINGS):
            print(json.dumps(row), file=output, flush=True)


if __name__ == "__main__":
    main()
