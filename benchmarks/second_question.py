"""A second question about a named model against `import torch`, each as a whole process, in turns.

Usage: python benchmarks/second_question.py
"""

import compileall
import os
import resource
import subprocess
import sys
import tempfile
import time
from statistics import median

import runcast

ROUNDS, TARGET = 5, 0.5
# Each workload is asked about on one device first, and timed on another.
QUESTIONS = {
    "predict gpt2 --mode train --batch 8 --seq 1024 --dtype amp-bf16": ("a100", "h100"),
    "predict llama-3.1-8b --mode generate --seq 512 --new-tokens 128": ("l40s", "h100"),
    "predict llama-3.1-70b --seq 512": ("b200", "h100"),
    "predict qwen3-30b-a3b --quantize q4_k_m": ("m4-pro", "rtx-3060"),
}


def seconds(arguments, home):
    """By the clock, and of CPU time, which other work on the machine disturbs less."""

    def now():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    before = now()
    subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"RUNCAST_HOME": home}, capture_output=True, check=True
    )
    return [after - start for after, start in zip(now(), before, strict=True)]


def main():
    compileall.compile_dir(runcast.__path__[0], quiet=1)  # as pip does when it installs
    jobs = {"import torch": ["-c", "import torch"]}
    with tempfile.TemporaryDirectory() as home:
        for question, (first, second) in QUESTIONS.items():
            command = ["-m", "runcast", *question.split(), "--on"]
            seconds([*command, first], home)
            jobs[question] = [*command, second]
            jobs[f"  the same with --json ({len(jobs) // 2})"] = [*command, second, "--json"]
        rounds = [[seconds(arguments, home) for arguments in jobs.values()] for _ in range(ROUNDS)]
    medians = [[median(column) for column in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)]
    (torch_wall, torch_cpu), ratios = medians[0], []
    print(f"{'':66}{'wall s':>8}{'ratio':>7}{'CPU s':>8}{'ratio':>7}")
    for name, (wall, cpu) in zip(jobs, medians, strict=True):
        ratios.append(wall / torch_wall)
        print(f"{name:66}{wall:8.2f}{ratios[-1]:7.2f}{cpu:8.2f}{cpu / torch_cpu:7.2f}")
    print(f"target {TARGET}: {'met' if max(ratios[1:]) <= TARGET else 'MISSED'}")
    return int(max(ratios[1:]) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
