"""The program in a worker process: reads a payload per line, and answers with a line."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import IO, Any

from runcast.base.errors import RuncastError, describe
from runcast.base.timing.cores import pin
from runcast.hardware.host import describe_host

# torch reports a failed allocation on the CPU as a plain RuntimeError.
_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory")


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a task prints stays out of the answers
    with suppress(OSError):  # when memory runs out, Linux should end this process rather than the user's others
        Path("/proc/self/oom_score_adj").write_text("1000")
    lines: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_forward, args=(requests, lines), daemon=True).start()

    settings = json.loads(lines.get())
    sys.path.extend(folder for folder in settings["path"] if folder not in sys.path)
    if settings["cores"]:
        pin(settings["cores"])
    function = resolve_name(settings["function"])
    print(json.dumps(describe_host().to_dict()), file=answers, flush=True)
    while True:
        print(_answer(function, json.loads(lines.get())), file=answers, flush=True)


def _forward(requests: IO[str], lines: SimpleQueue[str]) -> None:
    for line in requests:
        lines.put(line)
    os._exit(0)  # the parent is gone, so even a task that hangs must not linger


def _answer(function: Callable[[Any], Any], payload: Any) -> str:
    try:
        return json.dumps({"value": function(payload)})
    except Exception as error:
        detail = str(error) if isinstance(error, RuncastError) else describe(error)
        no_memory = isinstance(error, MemoryError) or any(text in detail.lower() for text in _MEMORY_MESSAGES)
        return json.dumps({"failure": "out of memory" if no_memory else "error", "detail": detail})


if __name__ == "__main__":
    serve()
