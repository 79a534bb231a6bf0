"""The process that keeps a script. It outlives runcast, however that ends, to end the script and remove its scratch."""

import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import asdict, replace

from runcast.sources.emulation.isolation.namespaces import NotIsolated, run_in_namespaces
from runcast.sources.emulation.isolation.request import Ending, IsolationRequest, wait_for_lifeline
from runcast.sources.emulation.isolation.scratch import remove_scratch
from runcast.sources.emulation.isolation.weak import run_in_copy


def main() -> None:
    request = IsolationRequest(**json.loads(sys.argv[1]))
    # A batch system sends these to every process of a job. A handler, unlike SIG_IGN, does not pass to the script.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, frame: None)
    try:
        ending = _run(request)
        with suppress(BrokenPipeError), open(request.answer, "w") as answer:
            json.dump(asdict(ending), answer)
        wait_for_lifeline(request)
    finally:
        remove_scratch(request.scratch)
    os._exit(0)


def _run(request: IsolationRequest) -> Ending:
    try:
        return run_in_namespaces(request)
    except NotIsolated as reason:
        ending = run_in_copy(request) if request.allow_weak_isolation else Ending()
        return replace(ending, not_isolated_because=str(reason))
