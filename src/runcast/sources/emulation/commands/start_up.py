"""Every Python process of a command comes here first, as `sitecustomize` or from a .pth file.

It then starts again with this file as its program, which runs the real one. Any Python 3 must be able to read this.
"""

import os
import sys

SCRATCH = PACKAGE = ""  # filled in where this file is copied
_OWN_FOLDER = os.path.join(SCRATCH, "start")
_OWN_FILE = os.path.join(_OWN_FOLDER, "sitecustomize.py")
_OLDEST_PYTHON = (3, 10)


class _RefuseTorch:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            sys.exit("runcast: " + sys.executable + " is older than Python 3.10, so it cannot be given a GPU.")


def _start_again() -> None:
    """Python has taken its words apart: `argv` holds the program's arguments, and what came before names it."""
    kind, args = sys.argv[0], sys.argv[1:]
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(args)]
    program = [flags.pop()] if kind else ["-"]
    if kind in ("-m", "-c"):
        if flags and flags[-1].startswith("-") and flags[-1].endswith(kind[1]):
            before, target = flags.pop()[:-1], program[0]
        else:
            before, _, target = program[0].partition(kind[1])
        flags += [before] if before != "-" else []
        program = [kind, target]
    os.execv(sys.executable, [sys.executable, *flags, _OWN_FILE, *program, *args])


def _run_program() -> None:
    """runcast's own package is loaded from its place, and nothing that lies beside it can be imported."""
    from importlib import import_module, util

    sys.path[:] = [each for each in sys.path if each != _OWN_FOLDER]
    if getattr(sys.modules.get("sitecustomize"), "__file__", None) == _OWN_FILE:
        del sys.modules["sitecustomize"]
        if util.find_spec("sitecustomize"):
            import_module("sitecustomize")
    spec = util.spec_from_file_location("runcast", os.path.join(PACKAGE, "__init__.py"))
    assert spec
    assert spec.loader
    sys.modules["runcast"] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["runcast"])
    import_module("runcast.sources.emulation.commands.python_process").main(SCRATCH, sys.argv[1:])


if __name__ == "__main__":
    _run_program()
elif sys.version_info < _OLDEST_PYTHON:
    sys.meta_path.insert(0, _RefuseTorch())
elif SCRATCH and sys.argv[0] != _OWN_FILE:
    _start_again()
