"""The files as a script sees them: every real folder, under a kernel overlay that takes all the changes."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from runcast.sources.emulation.isolation import syscalls
from runcast.sources.emulation.isolation.folder_copy import LARGEST_COPY_BYTES, copy_folder

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_MOST_ENTRIES = 512  # of a folder that is put together entry by entry, at a mount each


def enter_overlay(scratch: Path, work_folders: Sequence[Path]) -> None:
    """Switch this process, which has a mount namespace of its own, to a view in which only `scratch` is real.

    `work_folders` are those that the script is likely to write in. They stay writable where others might not.
    """
    working_folder = os.getcwd()
    syscalls.mount("none", "/", flags=syscalls.PRIVATE | syscalls.RECURSIVE)
    view = _View(scratch / "overlay", work_folders)
    view.show(Path("/"))
    syscalls.mount(str(scratch), str(view.place_of(scratch)), flags=syscalls.BIND)
    # A script that cleans up its temporary files must not come across the layers.
    syscalls.mount("tmpfs", str(view.place_of(scratch / "overlay")), "tmpfs", flags=syscalls.READ_ONLY)
    syscalls.replace_root(str(view.root))
    os.chdir(working_folder)


def _mount_points() -> list[Path]:
    points = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        unescaped = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), line.split(b" ")[4])
        points.append(Path(os.fsdecode(unescaped)))
    return points


class _View:
    def __init__(self, home: Path, work_folders: Sequence[Path]) -> None:
        self.root, self._layers = home / "root", home / "layers"
        self._work_folders = work_folders
        self._above_mounts = {folder for point in _mount_points() for folder in point.parents}
        self._num_layers = 0
        self.root.mkdir(parents=True)
        self._layers.mkdir()
        syscalls.mount(str(self.root), str(self.root), flags=syscalls.BIND)
        self._check_layers()

    def place_of(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def _check_layers(self) -> None:
        """NFS, and a container's own overlay, cannot hold an overlay's changes. Memory can."""
        trial = self.root.with_name("trial")
        trial.mkdir()
        try:
            self._mount_overlay(trial, trial)
            (trial / "file").touch()
        except OSError:
            syscalls.mount("tmpfs", str(self._layers), "tmpfs")
            self._mount_overlay(trial, trial)

    def show(self, folder: Path) -> None:
        if folder == Path("/dev"):
            self._show_devices()
        elif folder == Path("/proc"):
            self._show_processes()
        elif folder == Path("/sys"):
            syscalls.bind_read_only("/sys", str(self.place_of(folder)))
        elif folder in self._above_mounts:  # the kernel refuses to overlay a folder with a mount below it
            self._show_by_entry(folder)
        else:
            try:
                self._mount_overlay(folder, self.place_of(folder))
            except OSError:
                self._show_read_only(folder)

    def _mount_overlay(self, folder: Path, target: Path) -> None:
        self._num_layers += 1
        changes, work = f"changes-{self._num_layers}", f"work-{self._num_layers}"
        os.chdir(self._layers)
        os.mkdir(changes)
        os.mkdir(work)
        self._prepare_changes(folder, self._layers / changes)
        # A descriptor stands for the folder, since a comma or a colon in its name would split the options.
        descriptor = os.open(folder, os.O_PATH)
        try:
            options = f"lowerdir=/proc/self/fd/{descriptor},upperdir={changes},workdir={work},userxattr,volatile"
            syscalls.mount("overlay", str(target), "overlay", options=options)
        finally:
            os.close(descriptor)

    def _prepare_changes(self, folder: Path, changes: Path) -> None:
        """Copy what the kernel cannot: that which belongs to a user or a group that the namespace does not know."""
        for work_folder in self._work_folders:
            if work_folder.is_relative_to(folder):
                (changes / work_folder.relative_to(folder)).mkdir(parents=True, exist_ok=True)
        project = self._work_folders[0]
        if os.geteuid() == 0:
            return
        if folder.is_relative_to(project) and project != Path("/") and _has_other_owner(folder):
            copy_folder(folder, changes)
        elif project.is_relative_to(folder) and _has_other_owner(project):
            copy_folder(project, changes / project.relative_to(folder))

    def _show_by_entry(self, folder: Path) -> None:
        names = os.listdir(folder) if os.access(folder, os.R_OK) else None
        if names is None or (len(names) > _MOST_ENTRIES and folder != Path("/")):
            self._show_read_only(folder)
            return
        for name in names:
            with suppress(FileNotFoundError, PermissionError):  # the script could not have opened it either
                self._show_entry(folder / name)

    def _show_entry(self, path: Path) -> None:
        """Sockets, pipes and devices are left out, since they lead to other processes."""
        status, place = path.lstat(), self.place_of(path)
        if stat.S_ISDIR(status.st_mode):
            place.mkdir()
            self.show(path)
        elif stat.S_ISLNK(status.st_mode):
            place.symlink_to(path.readlink())
        elif stat.S_ISREG(status.st_mode):
            if path.parent in self._work_folders and status.st_size <= LARGEST_COPY_BYTES:
                shutil.copy2(path, place)
            else:
                place.touch()
                syscalls.bind_read_only(str(path), str(place))

    def _show_read_only(self, folder: Path) -> None:
        syscalls.bind_read_only(str(folder), str(self.place_of(folder)))
        below = [each for each in self._work_folders if folder in each.parents]
        for work_folder in below:
            if not any(other in work_folder.parents for other in below):
                blank = tempfile.mkdtemp(dir=self._layers)
                syscalls.mount(blank, str(self.place_of(work_folder)), flags=syscalls.BIND)
                self.show(work_folder)

    def _show_devices(self) -> None:
        """No disk and no real GPU is among them."""
        devices = self.place_of(Path("/dev"))
        for name in _DEVICES:
            if os.path.exists(f"/dev/{name}"):
                (devices / name).touch()
                syscalls.bind_read_only(f"/dev/{name}", str(devices / name))
        for name, target in _DEVICE_LINKS.items():
            (devices / name).symlink_to(target)
        (devices / "pts").mkdir()
        syscalls.mount("devpts", str(devices / "pts"), "devpts", options="newinstance,ptmxmode=0666")
        (devices / "shm").mkdir()
        if os.path.isdir("/dev/shm"):
            self.show(Path("/dev/shm"))

    def _show_processes(self) -> None:
        """Mounts /proc read-only, since root could otherwise change the kernel's settings there."""
        place = str(self.place_of(Path("/proc")))
        try:
            syscalls.mount("proc", place, "proc", flags=syscalls.READ_ONLY)
        except PermissionError:  # a container hides parts of /proc, and then allows no fresh one
            syscalls.bind_read_only("/proc", place)


def _has_other_owner(folder: Path) -> bool:
    status = folder.stat()
    return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
