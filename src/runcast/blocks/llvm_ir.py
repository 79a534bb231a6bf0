"""Basic blocks from LLVM IR, compiled at each level of optimisation by the LLVM that is installed."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from runcast.base.errors import RuncastError
from runcast.blocks.block import Block, Tally
from runcast.blocks.extraction import extract

_LEVELS = ("-O0", "-O1", "-O2", "-O3")
_LIMIT_SECONDS = 600


def _run(path: Path, tool: str, *words: object) -> None:
    if not shutil.which(tool):
        raise RuncastError(f"{path} is LLVM IR, and compiling it needs `{tool}` on the path. Install LLVM.")
    try:
        done = subprocess.run([tool, *map(str, words)], capture_output=True, timeout=_LIMIT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise RuncastError(f"{tool} took over the limit of {_LIMIT_SECONDS} seconds on {path}.") from None
    if done.returncode:
        raise RuncastError(f"{tool} cannot compile {path}: {done.stderr.decode(errors='replace').strip()[:500]}")


def extract_with_ir(
    paths: Sequence[Path], modules: Sequence[Path], tally: Tally, *, symbols: Sequence[str], distinct: bool
) -> Iterator[Block]:
    """Extracts blocks from ELF files and modules of IR together, so a block or a symbol may be in any of them."""
    with TemporaryDirectory() as folder:
        sources = {}
        for number, (module, level) in enumerate((module, level) for module in modules for level in _LEVELS):
            bitcode, compiled = Path(folder, "optimised.bc"), Path(folder, f"{number}.o")
            _run(module, "opt", level, "-o", bitcode, module.absolute())
            _run(module, "llc", level, "-mtriple=x86_64-linux-gnu", "-filetype=obj", "-o", compiled, bitcode)
            sources[compiled] = f"{module} at {level}"
        yield from extract([*paths, *sources], tally, symbols=symbols, distinct=distinct, names=sources)
