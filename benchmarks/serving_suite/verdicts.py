"""What the checks of commands share. They run as scripts in an engine's environment, which has no runcast."""

import shlex
import sys
from collections.abc import Callable


def print_verdicts(judge: str, check: Callable[[list[str]], str | None]) -> int:
    """On each command in the arguments. `check` raises to refuse one, or may return a remark. Returns an exit code."""
    refused = False
    for command in sys.argv[1:]:
        try:
            remark = check(shlex.split(command))
            verdict = f"accepts, {remark}" if remark else "accepts"
        except (Exception, SystemExit) as error:
            verdict, refused = f"REFUSES ({error})", True
        print(f"{judge} {verdict}: {command}", flush=True)
    return int(refused)
