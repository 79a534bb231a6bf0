"""Error and Kendall's tau of the block models on blocks left out of their training, beside llvm-mca.

python benchmarks/blocks_accuracy.py shipped|sequence|application ../shared/data
python benchmarks/blocks_accuracy.py host FOLDER
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from blocks_tools import mca_cycles, runcast

from runcast.base.files.tables import read_table
from runcast.base.timing.sampling import time_once
from runcast.blocks.block import Block, Tally
from runcast.blocks.formats.reading import read_files
from runcast.blocks.learning import is_held_out, system_libraries
from runcast.blocks.model.examples import Examples, collect
from runcast.blocks.model.inference import predict
from runcast.blocks.model.model_file import Model, load_model
from runcast.blocks.model.training import by_hash, score, train

MAX_ERROR_PERCENT, MIN_TAU = 6.5, 0.92
MAX_HOST_ERROR_PERCENT, MAX_LEARNING_SECONDS = {"libc": 6.0, "libm": 10.0}, 30 * 60
APPLICATION = "tensorflow"
SHORT_EPOCHS = 3
HELD_OUT = by_hash(0.1)


def load(paths: Iterable[Path]) -> Examples:
    return collect(read_files(list(paths), Tally()), Tally())


def compare(
    models: dict[str, Model],
    examples: Examples,
    chosen: Callable[[bytes], bool],
    mca: str | None = "same",
    max_error_percent: float = MAX_ERROR_PERCENT,
    min_tau: float = MIN_TAU,
) -> bool:
    """Prints a line for each CPU and predictor. Gives whether the first model meets the targets.

    `mca` is the CPU that llvm-mca is to simulate, if it is to run.
    """
    met = True
    first = next(iter(models))
    for cpu in models[first].network.cpus:
        codes = [code for code, samples in examples.items() if cpu in samples and chosen(code)]
        measured = np.array([statistics.median(examples[code][cpu]) for code in codes])
        guesses = {
            name: np.array([one.cycles for one in predict((Block(code, "") for code in codes), model, cpu, Tally())])
            for name, model in models.items()
        }
        if mca:
            simulated = mca_cycles(codes, cpu if mca == "same" else mca)
            guesses["llvm-mca, total cycles"], guesses["llvm-mca, RThroughput"] = simulated.T
        for name, cycles in guesses.items():
            known = ~np.isnan(cycles)
            error, tau = score(cycles[known], measured[known]).values()
            print(f"{cpu:10} {name:24} {known.sum():6} blocks  error {error:5.1f}%  tau {tau:.3f}", flush=True)
            met &= name != first or (error <= max_error_percent and tau >= min_tau)
    return met


def on_bhive(which: str, data: Path) -> bool:
    files = sorted((data / "blocks").glob("bhive-???-*.csv.gz"))
    examples = load(files)
    if which == "shipped":
        return compare({"shipped": load_model()}, examples, HELD_OUT)
    if which == "sequence":
        return compare(
            {"sequence": train(examples, held_out=HELD_OUT, architecture="sequence", epochs=SHORT_EPOCHS)},
            examples,
            HELD_OUT,
            None,
        )
    rows = (row for file in files for row in read_table(file, ["hex", "applications"]))
    its = {bytes.fromhex(row.text("hex")) for row in rows if APPLICATION in row.text("applications").split("|")}
    return compare({f"without {APPLICATION}": train(examples, held_out=its.__contains__)}, examples, its.__contains__)


def on_host(folder: Path) -> bool:
    """Runs `blocks learn`, unless the folder holds its result, and scores each library's functions that it left out."""
    model, met = folder / "host.safetensors", True
    if not model.exists():
        folder.mkdir(parents=True, exist_ok=True)
        seconds = time_once(lambda: runcast("learn", "-o", model))
        print(f"learned in {seconds / 60:.1f} minutes")
        met = seconds <= MAX_LEARNING_SECONDS
    examples, libraries = load([model.with_suffix(".tfrecord")]), system_libraries()
    blocks = list(read_files(libraries, Tally()))
    for library in libraries:
        own = {block.code for block in blocks if is_held_out(block) and block.origin.startswith(f"{library},")}
        print(library.name)
        limit = MAX_HOST_ERROR_PERCENT[library.name[:4]]
        met &= compare({"learned": load_model(model)}, examples, own.__contains__, "native", limit, 0)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["shipped", "sequence", "application", "host"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    sys.exit(
        not (on_host(arguments.folder) if arguments.which == "host" else on_bhive(arguments.which, arguments.folder))
    )
