"""What the script's own process needs, so that it works in isolation as it would outside."""

from pathlib import Path

from runcast.emulation.writes.protection import protect_files


def adapt_to_isolation(scratch: Path, *, allow_network: bool) -> None:
    protect_files(scratch, [Path.cwd()])
