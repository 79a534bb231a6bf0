"""What the script's own process needs, so that it works in isolation as it would outside."""

import errno
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from runcast.sources.emulation.isolation.weak import WEAK_VARIABLE, guard_process
from runcast.sources.emulation.patching import around, on_import

_LARGE_BYTES = 2**24


def adapt_to_isolation(scratch: Path, *, allow_network: bool) -> None:
    warnings.filterwarnings("ignore", "CUDA initialization")  # a real driver finds that its GPU is hidden
    around(os, "rename", "replace")(_rename_across_overlays)
    on_import("numpy")(_map_large_files_privately)
    on_import("multiprocessing.context", "multiprocess.context")(_always_fork)
    if WEAK_VARIABLE in os.environ:
        on_import("torch.serialization")(_announce_saving)
        guard_process(scratch, allow_network=allow_network)


def _rename_across_overlays(rename: Any, src: Any, dst: Any, **descriptors: Any) -> None:
    """An overlay cannot rename a real folder, and one disk becomes several overlays. So a copy takes the new name."""
    try:
        return rename(src, dst, **descriptors)
    except OSError as error:
        if error.errno != errno.EXDEV or descriptors:
            raise
    source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
    is_folder = source.is_dir() and not source.is_symlink()
    with tempfile.TemporaryDirectory(dir=target.parent) as beside:
        copy = Path(beside, "copy")
        if is_folder:
            shutil.copytree(source, copy, symlinks=True)
        else:
            shutil.copy2(source, copy, follow_symlinks=False)
        rename(copy, target)
    if is_folder:
        shutil.rmtree(source)
    else:
        source.unlink()
    return None


def _map_large_files_privately(numpy: Any) -> None:
    @around(numpy.memmap, "__new__")
    def memmap(original: Any, cls: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """The default mode allows writing, which would copy a whole data set into the overlay."""
        by_default = len(args) < 2 and "mode" not in kwargs and isinstance(filename, str | os.PathLike)
        if by_default and os.path.getsize(filename) > _LARGE_BYTES:
            kwargs["mode"] = "c"
        return original(cls, filename, *args, **kwargs)


def _always_fork(module: Any) -> None:
    """A worker that started afresh would have no stand-ins, and under weak isolation no guard."""
    fork = module._concrete_contexts["fork"]
    module._concrete_contexts.update(spawn=fork, forkserver=fork)
    module._default_context._default_context = fork


def _announce_saving(serialization: Any) -> None:
    """`torch.save` opens its file from native code, where the guard would not hear of it."""

    @around(serialization._open_zipfile_writer_file, "__init__")
    def open_file(original: Any, self: Any, name: Any) -> None:
        sys.audit("open", name, "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        original(self, name)
