"""What a script does that makes the host wait for the device, other than reading a value."""

from typing import Any

from runcast.trace.formulas.registry import formula
from runcast.trace.work import Count


@formula("sync", "copy_from_host empty_cache")
def wait_for_device(**_: Any) -> Count:
    """`copy_from_host` is a blocking copy of data into its output. Its bytes cross a link, and are no traffic."""
    return Count(read_bytes=0, written_bytes=0)
