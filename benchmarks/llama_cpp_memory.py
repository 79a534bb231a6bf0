"""Compare runcast's file sizes and buffers with those of real llama.cpp.

    python benchmarks/llama_cpp_memory.py [BIN_FOLDER] [--vulkan-driver lvp_icd.x86_64.json] [--published FOLDER]

With BIN_FOLDER, which holds llama.cpp's programs, it first measures the tables in tests/runtimes/local/llama_cpp again.
That needs Linux and a C compiler. Mesa's software Vulkan driver stands in for GPUs.
"""

import argparse
import csv
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from llama_cpp_check.comparing import (
    TABLES,
    Comparison,
    compare_buffers,
    compare_sizes,
    configs_in,
    rows_in,
    trace_of,
)
from llama_cpp_check.measuring import ModelFiles, Row
from llama_cpp_check.published import compare_published
from llama_cpp_check.running import LlamaCpp

TARGETS = {"size": 0.01, "model": 0.05, "cache": 0.05, "compute": 0.05}


def measure(programs: Path, vulkan_driver: Path | None, folder: Path) -> None:
    sizes: list[Row] = []
    buffers: list[Row] = []
    with TemporaryDirectory() as scratch:
        llama_cpp = LlamaCpp(programs, Path(scratch), vulkan_driver)
        for group, configs in configs_in(folder).items():
            for name, config in configs.items():
                print(f"measuring {name}", file=sys.stderr)
                files = ModelFiles(llama_cpp, Path(scratch), name, config, is_small=group == "random")
                sizes += files.size_rows()
                buffers += files.buffer_rows(has_gpus=vulkan_driver is not None)
    for name, rows in (("sizes.csv", sizes), ("buffers.csv", buffers)):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def report(folder: Path, published: Path | None = None) -> None:
    found: dict[tuple[str, str, str], list[Comparison]] = defaultdict(list)
    for group, configs in configs_in(folder).items():
        for name, config in configs.items():
            trace = trace_of(config)
            for each in compare_sizes(trace, rows_in(folder / "sizes.csv", name)):
                found[group, "size", each.row["of"]].append(each)
            for each in compare_buffers(trace, rows_in(folder / "buffers.csv", name)):
                if each.measured or each.predicted:
                    found[group, each.kind, "CPU" if each.row["gpus"] == "0" else "Vulkan"].append(each)
    for each in compare_published(published) if published else ():
        found["published", "size", each.row["of"]].append(each)
    print("| Models | Figure | Of | Count | Within the target | Median error | Worst |\n|" + "---|" * 7)
    for (group, kind, of), comparisons in sorted(found.items()):
        errors = [abs(each.error) for each in comparisons]
        within = sum(error <= TARGETS[kind] for error in errors)
        print(f"| {group} | {kind} | {of} | {len(errors)} | {within} | {median(errors):.2%} | {max(errors):.2%} |")
    for each in (each for comparisons in found.values() for each in comparisons):
        if abs(each.error) > TARGETS[each.kind]:
            case = " ".join(value for name, value in each.row.items() if not name.endswith(("_mib", "bytes")))
            print(f"missed: {case}: {each.kind} {each.predicted:.2f} against {each.measured:.2f}, {each.error:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", metavar="BIN_FOLDER", type=Path, nargs="?")
    parser.add_argument("--vulkan-driver", type=Path, help="its JSON file; without it, no GPU is measured")
    parser.add_argument("--tables", type=Path, default=TABLES, help="the folder of configs.json and of the tables")
    parser.add_argument("--published", type=Path, help="data/local, to compare with the sizes in its tables too")
    arguments = parser.parse_args()
    if arguments.programs:
        measure(arguments.programs, arguments.vulkan_driver, arguments.tables)
    report(arguments.tables, arguments.published)


if __name__ == "__main__":
    main()
