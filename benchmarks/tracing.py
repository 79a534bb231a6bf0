"""Time and memory of weight-free tracing on Llama 3.1 70B, as ratios within one run. Imports are left out.

Usage: python benchmarks/tracing.py
"""

import subprocess
import sys
import tracemalloc

import torch
from torch.utils.flop_counter import FlopCounterMode

import runcast
from runcast.base.timing import sampling
from runcast.sources.workloads.loading import load_workload
from runcast.trace.workload_options import Options

MODEL, SEQ, ROUNDS = "llama-3.1-70b", 512, 3

RESIDENT = f"""
import psutil, resource, runcast
runcast.profile("llama-3.1-8b", seq=2)  # finishes the imports that torch makes lazily
before = psutil.Process().memory_info().rss
runcast.profile("{MODEL}", mode="generate", seq={SEQ}, new_tokens=1024).macs
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before)
"""


def race(rounds=ROUNDS, **jobs):
    results = sampling.race(jobs, budget=sampling.Budget(min_samples=rounds, max_samples=rounds, warmup_calls=1))
    return [results[name].median_seconds for name in jobs]


def peak_bytes(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    torch.set_num_threads(1)
    model = load_workload(MODEL, options=Options(seq=SEQ)).module.to("meta")
    tokens = torch.ones(1, SEQ, dtype=torch.long, device="meta")

    def flop_counter():
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(tokens)
        return counter.get_total_flops()

    def generate(new_tokens):
        return lambda: runcast.profile(MODEL, mode="generate", seq=SEQ, new_tokens=new_tokens).macs

    assert 2 * runcast.profile(model, (tokens,)).macs == flop_counter()
    ours, theirs = race(3 * ROUNDS, ours=lambda: runcast.profile(model, (tokens,)).macs, theirs=flop_counter)
    short, long = race(short=generate(8), long=generate(1024))
    short_bytes, long_bytes = peak_bytes(generate(8)), peak_bytes(generate(1024))
    resident = int(subprocess.run([sys.executable, "-c", RESIDENT], capture_output=True, check=True).stdout)
    rows = [
        (f"forward, against FlopCounterMode ({ours:.2f} s, {theirs:.2f} s)", ours / theirs, 0.1),
        (f"time of 1,024 tokens against 8 ({long:.2f} s, {short:.2f} s)", long / short, 2),
        (
            f"memory of 1,024 tokens against 8 ({long_bytes / 1e6:.0f} MB, {short_bytes / 1e6:.0f} MB)",
            long_bytes / short_bytes,
            2,
        ),
        ("resident GB above the imports", resident / 1e9, 1),
    ]
    for label, value, target in rows:
        print(f"{label:<62}{value:6.2f}  target {target}  {'met' if value <= target else 'MISSED'}")
    return int(any(value > target for _, value, target in rows))


if __name__ == "__main__":
    sys.exit(main())
