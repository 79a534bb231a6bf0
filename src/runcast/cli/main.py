"""The `runcast` command. It imports next to nothing until Ctrl-C is taken care of."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence

# These time nothing, and multiply no large matrices.
_ONLY_CALCULATING = ("predict", "plan", "simulate", "explain", "devices", "prices", "--help", "--version")
_ALLOCATIONS_BETWEEN_COLLECTIONS = 500_000


def main(argv: Sequence[str] | None = None) -> None:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    if ours := argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    if argv is None and sys.argv[1:2] and sys.argv[1] in _ONLY_CALCULATING:
        _spare_a_short_process()
    try:
        from runcast.cli.command_tree import run_command

        run_command(list(sys.argv[1:] if argv is None else argv))
    except (KeyboardInterrupt, Exception):
        if not interrupted:  # a library that is interrupted while it loads may raise any error
            raise
        sys.exit(130)
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # unloading torch takes long enough to be interrupted


def _spare_a_short_process() -> None:
    """This saves up to a third of its time."""
    from runcast.base import forking

    forking.allowed.set(True)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's pool spins on every core as it starts
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # it would open every installed package to find them
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python collects once more as it ends
