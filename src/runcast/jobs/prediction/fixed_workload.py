"""Messages about a workload that no option can change: a script's, a saved profile's or a profiler trace's."""

import re

_OTHER_DTYPE = re.compile(r"Try --dtype (.+)\.$")


def without_workload_flags(message: str) -> str:
    return _OTHER_DTYPE.sub(r"Change the model's own code to \1.", message)
