"""Makes copy-on-write views of the whole file system, from Linux's overlay mounts.

A view is a tree of mounts that mirrors the real one, and a thread enters it with `chroot`. It reads the real files and
its own writes, which all land in a scratch folder. Threads and processes stay in the view in which they were started.
"""

import ctypes
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_CLONE_FS, _CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWPID = 0x200, 0x20000, 0x10000000, 0x20000000
_MS_NOSUID_NODEV_NOEXEC, _MS_BIND, _MS_REC, _MS_PRIVATE = 0xE, 0x1000, 0x4000, 0x40000
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_ROOT = Path("/")
_KERNEL_FOLDERS = (Path("/dev"), Path("/proc"), Path("/sys"))
_SHARED_MEMORY = Path("/dev/shm")
_MAX_COPIED_BYTES = 1 << 20


def call_libc(name: str, *args: object) -> None:
    """Call a function of the C library, and raise OSError if it fails."""
    arguments = [os.fsencode(arg) if isinstance(arg, str | Path) else arg for arg in args]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def enter_namespaces() -> None:
    """Give this process mounts of its own, and its next child process ids of its own. It must have one thread."""
    user, group = os.geteuid(), os.getegid()
    try:
        call_libc("unshare", _CLONE_NEWNS | _CLONE_NEWPID)
    except PermissionError:  # In a user namespace, anyone may mount.
        call_libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNS | _CLONE_NEWPID)
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    _mount(None, _ROOT, flags=_MS_REC | _MS_PRIVATE)  # No mount made here is seen by another process.


class Overlays:
    """Makes views, in the first process of new namespaces. Raises OSError if the system does not allow them."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch.resolve()
        self._real_root = os.open(_ROOT, os.O_PATH)
        self._boundaries = {*_mount_points(), *filter(None, map(_top_of_own_folders, (".", os.path.expanduser("~"))))}
        self._current = _ROOT
        _mount("proc", Path("/proc"), "proc", _MS_NOSUID_NODEV_NOEXEC)
        with self._outside():
            self._options = self._working_options()

    def enter(self, writable: Sequence[Path] = ()) -> None:
        """Move this thread into a new view. Writes inside the folders `writable` reach the real files."""
        with self._outside():
            root = self._new_folder()
            self._mirror(_ROOT, root)
            for folder in map(Path.resolve, writable):
                _mount(folder, _within(root, folder), flags=_MS_BIND | _MS_REC)
            with suppress(FileNotFoundError):  # An overlay fails when it is asked for its own upper layer.
                _mount("tmpfs", _within(root, self._scratch), "tmpfs")
            self._current = root

    @contextmanager
    def fresh(self) -> Iterator[None]:
        """Run a block in a new view, and return to the present one, which shows none of the block's writes."""
        before = self._current
        self.enter()
        try:
            yield
        finally:
            with self._outside():
                self._current = before

    @contextmanager
    def _outside(self) -> Iterator[None]:
        """Run a block on the real file system, and then enter the current view, in the same working folder."""
        folder = os.getcwd()
        call_libc("unshare", _CLONE_FS)  # Other threads keep their root.
        os.fchdir(self._real_root)
        os.chroot(".")
        try:
            yield
        finally:
            os.chroot(self._current)
            os.chdir(folder)

    def _working_options(self) -> str:
        """Find the mount options with which an overlay works here. The scratch folder moves into memory if it must."""
        for in_memory in (False, True):
            if in_memory:  # The temporary folder is on NFS, or itself on an overlay.
                _mount("tmpfs", self._scratch, "tmpfs")
            for options in ("redirect_dir=on", "userxattr"):  # Only root may use the first.
                lower, view = self._new_folder(), self._new_folder()
                (lower / "folder").mkdir()
                with suppress(OSError):
                    self._overlay(lower, view, options)
                    (view / "folder").rmdir()
                    (view / "folder").mkdir()
                    _bind_read_only(lower, view)
                    return options
        raise OSError("This kernel has no overlay file system for us.")

    def _mirror(self, path: Path, root: Path) -> None:
        """Show `path`, and all that is mounted below it, at the same place under `root`."""
        target = _within(root, path)
        below = {point for point in self._boundaries if path in point.parents}
        if path in _KERNEL_FOLDERS:
            _mount(path, target, flags=_MS_BIND | _MS_REC)
            below &= {_SHARED_MEMORY}
        else:
            try:
                self._overlay(path, target, self._options)
            except OSError:  # A single file, a file system such as FAT, or, without root, a folder with mounts below.
                return self._mirror_entries(path, root) if below else _bind_read_only(path, target)
        for point in below:
            if below.isdisjoint(point.parents):
                with suppress(PermissionError, FileNotFoundError):  # Another user's, or hidden by a later mount.
                    self._mirror(point, root)

    def _mirror_entries(self, folder: Path, root: Path) -> None:
        """Mirror a folder that cannot be a lower layer, one entry at a time."""
        _mount("tmpfs", _within(root, folder), "tmpfs")
        for path in list(folder.iterdir()):
            target = _within(root, path)
            with suppress(OSError):  # What cannot be shown cannot be harmed.
                if path.is_symlink():
                    target.symlink_to(path.readlink())
                elif path.is_dir():
                    target.mkdir()
                    self._mirror(path, root)
                elif path.is_file() and os.access(path, os.W_OK) and path.stat().st_size <= _MAX_COPIED_BYTES:
                    shutil.copy2(path, target)
                else:
                    target.touch()
                    _bind_read_only(path, target)

    def _overlay(self, lower: Path, target: Path, options: str) -> None:
        os.chdir(lower)  # Its name may hold a comma or a colon, which the options cannot.
        upper, work = self._new_folder(), self._new_folder()
        _mount("overlay", target, "overlay", options=f"lowerdir=.,upperdir={upper},workdir={work},volatile,{options}")

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))


def _mount(source: Path | str | None, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    call_libc("mount", source, target, kind or None, ctypes.c_ulong(flags), options or None)


def _bind_read_only(source: Path, target: Path) -> None:
    _mount(source, target, flags=_MS_BIND | _MS_REC)
    attributes = (ctypes.c_uint64 * 4)(_MOUNT_ATTR_RDONLY)
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    try:
        call_libc("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, target, _AT_RECURSIVE, attributes, size)
    except OSError:
        call_libc("umount2", target, 2)  # MNT_DETACH: it must not stay writable.
        raise


def _within(root: Path, path: Path) -> Path:
    return root / path.relative_to(_ROOT)


def _mount_points() -> set[Path]:
    """Read the mount points: the fifth field of each line of mountinfo, with octal escapes for spaces."""
    fields = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    names = (re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field) for field in fields)
    return {Path(os.fsdecode(name)) for name in names}


def _top_of_own_folders(place: str) -> Path | None:
    """Return the highest folder above `place` that is reached through the user's own folders alone.

    A user namespace cannot copy up another user's folder, so a write below one fails unless an overlay starts here.
    """
    top = Path(place).resolve()
    for folder in top.parents if top.is_dir() else ():
        status = folder.stat()
        if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
            return top
        top = folder
    return None
