"""Blocks in bulk: the speed of `predict` against llvm-mca, and the memory of `convert`.

python benchmarks/blocks_scale.py speed|memory ../shared/data
"""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from blocks_tools import RUNCAST, mca_command, mca_input

from runcast.base.timing.cores import pinned, thread_environment, usable_cores
from runcast.base.timing.sampling import time_once
from runcast.base.units import format_bytes
from runcast.blocks.block import Tally
from runcast.blocks.formats.reading import read_files

MIN_SPEEDUP, MAX_MEMORY_RATIO = 30, 1.1
RUNS_EACH_SIDE = 3  # of the peer's one long run
SPEED_BLOCKS = 50_000


def speed(codes: list[bytes], folder: Path, peer_blocks: int) -> bool:
    """Whole processes, on one core. Ours starts from hex; llvm-mca is handed assembly, in one batch."""
    (folder / "in.csv").write_text("\n".join(code.hex() for code in codes[:SPEED_BLOCKS]))
    (folder / "in.s").write_text(mca_input(codes[:peer_blocks]))

    def seconds(*command: str) -> float:
        environment = os.environ | thread_environment(1)
        return time_once(lambda: subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True))

    with pinned(usable_cores()[-1:]):
        predict = [*RUNCAST, "predict", "in.csv", "--cpu", "hsw", "-o", "out.csv", "--overwrite"]
        runs = [seconds(*predict) for _ in range(RUNS_EACH_SIDE)]
        theirs = seconds(*mca_command("hsw"), "in.s", "-o", "out.txt")
        runs += [seconds(*predict) for _ in range(RUNS_EACH_SIDE)]
    print(f"runcast: {(ours := fmean(runs)):.1f} s on average, from {min(runs):.1f} to {max(runs):.1f}")
    assert (folder / "out.csv").read_text().count("\n") == SPEED_BLOCKS
    assert (folder / "out.txt").read_text().count("Total Cycles") == peer_blocks
    speedup = theirs * SPEED_BLOCKS / peer_blocks / ours
    print(f"llvm-mca: {theirs:.1f} s for {peer_blocks:,} blocks. Per block, runcast is {speedup:.1f} times as fast")
    return speedup >= MIN_SPEEDUP


def peak_bytes(source: Path, output: Path) -> int:
    """A child's peak would include this process's own, so GNU time starts it."""
    command = ["time", "-f", "%M", *RUNCAST, "convert", source, "-o", output, "--overwrite"]
    return 1024 * int(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()[-1])


def memory(codes: list[bytes], folder: Path) -> bool:
    peaks = []
    for count in (100_000, 1_000_000):
        # An instruction of its own in each block keeps any cache from levelling off for want of new ones.
        numbered = enumerate(islice(cycle(code for code in codes if len(code) <= 12), count))
        with (folder / "in.csv").open("w") as file:
            file.writelines(f"{code.hex()}b8{number:08x},100\n" for number, code in numbered)
        steps = ("in.csv", "out.tfrecord"), ("out.tfrecord", "out.csv")
        peaks.append([peak_bytes(folder / source, folder / output) for source, output in steps])
        print(f"{count:9,} blocks: CSV to TFRecord {format_bytes(peaks[-1][0])}, back {format_bytes(peaks[-1][1])}")
    return all(large <= MAX_MEMORY_RATIO * small for small, large in zip(*peaks, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["speed", "memory"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer-blocks", type=int, default=SPEED_BLOCKS, help="time llvm-mca on fewer, and scale up")
    arguments = parser.parse_args()
    blocks = read_files([arguments.data / "blocks" / "bhive-hsw-tail.csv.gz"], Tally())
    with tempfile.TemporaryDirectory() as scratch:
        codes, folder = [block.code for block in blocks], Path(scratch)
        sys.exit(
            not (speed(codes, folder, arguments.peer_blocks) if arguments.which == "speed" else memory(codes, folder))
        )
