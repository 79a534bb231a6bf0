"""A day of 1,000,000 requests, which should simulate in under a minute and 1 GiB.

    python benchmarks/serving_day.py [--requests 1000000]

Each is a whole process, from the file to the answer. Exits with 1 if one misses a target.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from process_usage import Usage, usage_of

MOST_SECONDS, MOST_BYTES = 60, 2**30
DAY_SECONDS = 86_400
TURNS = 4
WORKLOAD = ("llama-3.1-8b", "--mode", "generate", "--seq", "1024", "--new-tokens", "256")


def arrivals(count: int, random: np.random.Generator) -> np.ndarray:
    """Twenty times as many at noon as at midnight."""
    times = random.uniform(0, DAY_SECONDS, 3 * count)
    is_kept = random.random(len(times)) < (1.1 - np.cos(2 * np.pi * times / DAY_SECONDS)) / 2.1
    return np.sort(times[is_kept][:count])


def lengths(count: int, median: int, random: np.random.Generator) -> np.ndarray:
    return random.lognormal(np.log(median), 0.8, count).clip(1, 12 * median).astype(int)


def write_independent(path: Path, count: int, random: np.random.Generator) -> None:
    """In the columns of Azure's traces."""
    moments = np.datetime64("2026-05-10") + (1000 * arrivals(count, random)).astype("timedelta64[ms]")
    rows = zip(moments, lengths(count, 1024, random), lengths(count, 150, random), strict=True)
    with path.open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        file.writelines(f"{moment},{prompt},{output}\n" for moment, prompt, output in rows)


def write_conversations(path: Path, count: int, random: np.random.Generator) -> None:
    shape = (count // TURNS, TURNS)
    times = arrivals(shape[0], random)[:, None] + random.exponential(30, shape).cumsum(axis=1)
    added, outputs = (lengths(times.size, median, random).reshape(shape) for median in (400, 150))
    prompts = (added + outputs).cumsum(axis=1) - outputs
    with path.open("w") as file:
        for at in times.argsort(axis=None).tolist():
            row = {"arrival_s": round(float(times.flat[at]), 3), "session_id": f"chat-{at // TURNS}"}
            row |= {"input_tokens": int(prompts.flat[at]), "output_tokens": int(outputs.flat[at])}
            file.write(json.dumps(row) + "\n")


def runcast(folder: Path, *words: object) -> Usage:
    return usage_of([sys.executable, "-m", "runcast", *words], os.environ | {"RUNCAST_HOME": str(folder)})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=1_000_000)
    count = parser.parse_args().requests
    missed = False
    with tempfile.TemporaryDirectory() as name:
        folder, random = Path(name), np.random.default_rng(0)
        runcast(folder, "profile", *WORKLOAD, "-o", folder / "run.json")
        write_independent(folder / "day.csv", count, random)
        write_conversations(folder / "chats.jsonl", count, random)
        servers = ("--on", "h100-sxm", "--dp", 4)
        cases = {
            "independent requests": (folder / "run.json", "--requests", folder / "day.csv"),
            "conversations, by prefix": (folder / "run.json", "--requests", folder / "chats.jsonl", "--routing=prefix"),
            "independent, by name": (WORKLOAD[0], "--requests", folder / "day.csv"),
        }
        for case, words in cases.items():
            seconds, peak_bytes = runcast(folder, "simulate", *words, *servers)
            print(f"{case:<26} {seconds:5.1f} s  {peak_bytes / 2**20:6,.0f} MiB")
            missed |= seconds > MOST_SECONDS or peak_bytes > MOST_BYTES
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
