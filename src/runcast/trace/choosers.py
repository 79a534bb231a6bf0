"""The modules that choose or compress the keys of sparse attention."""

from runcast.trace.trace import Trace


def choosers_of(trace: Trace) -> tuple[str, ...]:
    """The paths of the modules that choose or compress keys, each with a dot after it."""
    sparse = ((path, window.sparsity) for path, window in trace.windows.items() if window.sparsity)
    return tuple(f"{path}.{sparsity.chooser}." for path, sparsity in sparse if sparsity.chooser)


def unknown_indexers(trace: Trace) -> list[str]:
    """The modules that choose keys in a way that is not known, so that their layers are priced as dense attention."""
    known = choosers_of(trace)
    return [path for path in trace.modules if path.endswith(".indexer") and not f"{path}.".startswith(known)]
