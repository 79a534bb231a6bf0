"""`file.py:factory`: the user's own function makes the module and its inputs."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from torch import nn

from runcast.base.errors import RuncastError, describe, did_you_mean
from runcast.base.host_memory import available_bytes
from runcast.sources.workloads.weightless import LargeOnMeta, drop_weights
from runcast.trace.workload_options import Options

# A model up to this size keeps its weights, so that code which reads them behaves as it does for its author.
REAL_BYTES = 128 * 2**20
_PASSED_ON = ("batch", "seq", "new_tokens", "image_size")


def find_function(reference: str, returns: str = "(module, args, kwargs)") -> tuple[Path, Callable[..., Any]]:
    """Import the file of a `file.py:name`. Call the function inside `users_code`."""
    file, _, name = (reference, "", "") if reference.lower().endswith(".py") else reference.rpartition(":")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise RuncastError(f"cannot read {file}: there is no such file.")
    with users_code(path, f"importing {file}"):
        defined = _import(path)
    if not callable(defined.get(name)):
        own = [key for key, value in defined.items() if getattr(value, "__module__", None) == defined["__name__"]]
        problem = f'{file} has no function "{name}".{did_you_mean(name, own)}' if name else f"{file} needs a function."
        raise RuncastError(f"{problem} Write {file}:NAME, where NAME returns {returns}.")
    return path, defined[name]


def call_factory(model: str, options: Options, *, weights: bool) -> tuple[tuple[nn.Module, Any, Any], dict[str, int]]:
    """Returns the factory's module and inputs, and the sizes that it was given or has as its defaults."""
    path, factory = find_function(model)
    wanted = inspect.signature(factory).parameters
    sizes = {key: getattr(options, key) for key in _PASSED_ON if key in wanted and getattr(options, key) is not None}
    with users_code(path, f"the factory {model}"):
        made = _unpack(factory(**sizes), model) if weights else _call_weightless(lambda: factory(**sizes), model)
    defaults = {key: wanted[key].default for key in _PASSED_ON if key in wanted}
    return made, {key: size for key, size in (defaults | sizes).items() if type(size) is int and size > 0}


def _call_weightless(factory: Callable[[], Any], model: str) -> tuple[nn.Module, Any, Any]:
    try:
        with LargeOnMeta(REAL_BYTES) as mode:
            made = factory()
    except Exception as error:
        if not mode.used_meta or "meta" not in str(error).lower():
            raise
        # It reads its weights, so it gets as many as this machine can spare.
        with LargeOnMeta(available_bytes() // 2) as mode:
            made = factory()
    module, args, kwargs = _unpack(made, model)
    if mode.used_meta and any(weight.is_meta for weight in module.parameters()):
        drop_weights(module)
    return module, args, kwargs


def _unpack(made: Any, model: str) -> tuple[nn.Module, Any, Any]:
    parts = tuple(made) if isinstance(made, tuple | list) else (made,)
    if len(parts) == 2 and isinstance(parts[1], Mapping):
        parts = (parts[0], None, parts[1])
    if not 1 <= len(parts) <= 3 or not isinstance(parts[0], nn.Module):
        found = ", ".join(type(part).__name__ for part in parts[:5])
        raise RuncastError(f"the factory {model} must return (module, args, kwargs), but returned ({found}).")
    module, args, kwargs = (*parts, None, None)[:3]
    return module, args, kwargs  # type: ignore[return-value]


def _import(path: Path) -> dict[str, Any]:
    spec = spec_from_file_location(f"runcast_factory_{path.stem}", path)
    if spec is None:
        raise RuncastError(f"{path} is not a Python file.")
    module = sys.modules[spec.name] = module_from_spec(spec)
    # Compiled here, since cached bytecode misses an edit that keeps the file's size within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return vars(module)


@contextmanager
def users_code(path: Path, what: str) -> Iterator[None]:
    """The code finds its neighbours as a script would, and what it prints stays out of the result on stdout."""
    # The folders stay, for imports inside forward().
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        with redirect_stdout(sys.stderr):
            yield
    except RuncastError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise RuncastError(
            f"{what} failed{where}: {describe(error)}. Set RUNCAST_TRACEBACK=1 for the traceback."
        ) from error
