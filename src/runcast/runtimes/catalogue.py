"""Every runtime in `known/`, by the name that users give it."""

from importlib import import_module
from pkgutil import iter_modules

from runcast.runtimes import known
from runcast.runtimes.runtime import Runtime

_ALL: list[Runtime] = [
    runtime
    for file in iter_modules(known.__path__)
    for runtime in import_module(f"{known.__name__}.{file.name}").RUNTIMES
]

FRAMEWORKS = {runtime.name: runtime for runtime in _ALL if runtime.trainer}
SERVERS = {runtime.name: runtime for runtime in _ALL if runtime.server}
LOCAL_ENGINES = {runtime.name: runtime for runtime in _ALL if runtime.local}
# "serving" stands for the engine that most people serve with.
ENGINES = {runtime.name: runtime for runtime in _ALL if not (runtime.trainer or runtime.server)}
ENGINES |= {"serving": SERVERS["vllm"], **SERVERS}
