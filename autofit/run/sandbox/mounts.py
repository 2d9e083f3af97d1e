"""The tier "overlay": a private copy of the mount tree, read-only but for overlays and the writable folders."""

import contextlib
import errno
import itertools
import os
import stat

from autofit.probe.config import Confinement
from autofit.run.sandbox import files, kernel
from autofit.run.sandbox.files import SYSTEM, lineage, within, within_any
from autofit.run.sandbox.kernel import MS_BIND, MS_MOVE, MS_PRIVATE, MS_RDONLY, MS_REC, MS_REMOUNT, MS_UNBINDABLE

_MANY_FOLDERS = 64
_MIRRORED_FOLDERS = 200


def enter(sandbox: Confinement, scratch: str, endpoints: list[str]) -> None:
    working = os.getcwd()
    for path in sandbox.protected:
        os.path.exists(path + "/.")  # an automounter cannot reach into a private namespace later
    kernel.unshare_mounts()
    root = os.path.join(scratch, "root")
    os.mkdir(root)
    _Tree(sandbox, root).build(endpoints)
    os.chdir(root)
    kernel.mount(".", "/", MS_MOVE)  # as switch_root does: pivot_root refuses the root of a diskless node
    os.chroot(".")
    kernel.mount("", "/", MS_PRIVATE)
    os.chdir(working)


class _Tree:
    """Builds the job's view under `root`. Until that becomes /, every other path is still the real one."""

    def __init__(self, sandbox: Confinement, root: str) -> None:
        self._sandbox = sandbox
        self._root = root
        self._mounts = kernel.mounts()
        self._numbers = itertools.count()
        self._overlaid: list[str] = []
        self._error: OSError | None = None
        self._privileged = _takes_attribute(sandbox.layers, "trusted.autofit")
        if not self._privileged and not _takes_attribute(sandbox.layers, "user.autofit"):
            raise OSError(0, "scratch has no extended attributes, which overlayfs needs")

    def build(self, endpoints: list[str]) -> None:
        sandbox = self._sandbox
        self._bind_read_only("/")
        kernel.mount("", self._root, MS_UNBINDABLE)  # or binding scratch would copy this tree into itself
        self._cover("/")
        if self._error and not self._overlaid:
            raise self._error
        writable = [path for path in sandbox.writable if os.path.isdir(path) and path not in SYSTEM]
        inside = [path for path in sandbox.protected if within_any(path, sandbox.writable) and os.path.exists(path)]
        for path in sorted({*writable, *inside}, key=len):
            if path in writable:
                self._bind(path)
            elif not self._overlay(path):
                self._bind_read_only(path)
        # Seen through overlayfs, a socket or FIFO is another inode, with nobody at the far end.
        for path in endpoints:
            if within_any(path, self._overlaid):
                with contextlib.suppress(OSError):  # its server has just ended
                    self._bind(path)
        # overlayfs answers ELOOP to a job that walks into its layers.
        kernel.mount("tmpfs", self._root + sandbox.home, MS_RDONLY, "tmpfs")

    def _bind(self, path: str) -> None:
        kernel.mount(path, self._root + path, MS_BIND | MS_REC)

    def _bind_read_only(self, path: str) -> None:
        self._bind(path)
        for point in {path, *(point for point in self._mounts if within(point, path))}:
            if within_any(point, SYSTEM) and point not in self._sandbox.protected:
                continue
            flags = MS_REMOUNT | MS_BIND | MS_RDONLY | self._mount_of(point).restrictions
            try:
                kernel.mount("", self._root + point, flags)
            except OSError as error:
                # A mount that is hidden by another, or closed to this user, is out of the job's reach too.
                if point == path or error.errno not in (errno.ENOENT, errno.EINVAL, errno.EACCES, errno.ESTALE):
                    raise

    def _mount_of(self, path: str) -> kernel.Mount:
        mounts = (self._mounts[point] for point in lineage(path) if point in self._mounts)
        return next(mounts, kernel.Mount(is_local=True, writable=True, restrictions=0))

    def _is_named(self, folder: str) -> bool:
        return any(within(path, folder) for path in self._sandbox.protected)

    def _cover(self, path: str) -> None:
        """Overlays as much of this read-only folder as can be."""
        if path in SYSTEM:
            return
        mount = self._mount_of(path)
        below = [point for point in self._mounts if point != path and within(point, path)]
        below = [point for point in below if not within_any(os.path.dirname(point), below)]
        # A mount whose server is down blocks whoever looks at it, so a remote one is touched only if the job names it.
        if mount.writable and (mount.is_local or self._is_named(path)):
            if self._overlay(path):
                for point in filter(os.path.lexists, below):  # an overlay shows one file system only
                    self._bind_read_only(point)
            elif below:  # a user namespace may not overlay a folder with mounts in it, so take its parts
                parts = self._parts(path)
                below = parts + [point for point in below if not within_any(point, parts)]
        for point in below:
            self._cover(point)

    def _parts(self, folder: str) -> list[str]:
        paths = [os.path.join(folder, name) for name in files.listing(folder)]
        if len(paths) > _MANY_FOLDERS:
            paths = list(filter(self._is_named, paths))
        return [path for path in paths if path not in self._mounts and files.is_folder(path)]

    def _overlay(self, path: str) -> bool:
        if not files.is_folder(path) or not os.access(path, os.X_OK):
            return False
        layer = os.path.join(self._sandbox.layers, str(next(self._numbers)))
        upper = os.path.join(layer, "upper")
        os.makedirs(upper)
        os.mkdir(os.path.join(layer, "work"))
        self._fill(upper, path)
        # By descriptor, since the options cannot hold every name.
        lower = os.open(path, os.O_PATH)
        own = os.open(layer, os.O_PATH)
        options = f"lowerdir=/proc/self/fd/{lower},upperdir=/proc/self/fd/{own}/upper,workdir=/proc/self/fd/{own}/work"
        options += ",index=off,metacopy=off"
        options += ",redirect_dir=on" if self._privileged else ",userxattr"
        restrictions = self._mount_of(path).restrictions
        try:
            for more in (",volatile", ""):  # without it, which is before Linux 5.10, unmounting syncs all of scratch
                try:
                    kernel.mount("overlay", self._root + path, restrictions, "overlay", options + more)
                except OSError as error:
                    self._error = error
                    continue
                os.symlink(path, os.path.join(layer, "root"))
                self._overlaid.append(path)
                return True
            return False
        finally:
            os.close(lower)
            os.close(own)

    def _fill(self, upper: str, path: str) -> None:
        """Puts in the files of earlier trials, and the folders that overlayfs could not copy up by itself."""
        prefix = path.rstrip("/")
        folders = {path}
        for tree in self._sandbox.kept:
            for name in files.files_under(tree + prefix):
                files.link_or_copy(tree + prefix + name, upper + name)
                folders.add(os.path.dirname(prefix + name) or "/")
        if not self._privileged:
            named = [files.nearest_folder(own) for own in self._sandbox.protected if within(own, path)]
            folders.update(_unmapped_folders([folder for folder in named if within(folder, path)]))
        folders = {outer for folder in folders for outer in lineage(folder) if within(outer, path)}
        for folder in sorted(filter(os.path.isdir, folders), reverse=True):
            _mirror(folder, upper + folder[len(prefix) :])


def _takes_attribute(folder: str, name: str) -> bool:
    try:
        os.setxattr(folder, name, b"")
    except OSError:
        return False
    return True


def _unmapped_folders(named: list[str]) -> list[str]:
    """The named folders and the nearest in them: copying up one of another owner or group fails with EOVERFLOW."""
    pending = [folder for folder in named if os.access(folder, os.W_OK)]
    for folder in itertools.islice(pending, _MIRRORED_FOLDERS):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, _MIRRORED_FOLDERS):
                if entry.is_dir(follow_symlinks=False) and files.is_foreign(entry.path):
                    pending.append(entry.path)
    return named + pending[:_MIRRORED_FOLDERS]


def _mirror(folder: str, copy: str) -> None:
    os.makedirs(copy, exist_ok=True)
    status = os.stat(folder)
    mode = stat.S_IMODE(status.st_mode)
    with contextlib.suppress(OSError):
        os.chown(copy, status.st_uid, status.st_gid)
    if os.stat(copy).st_uid != status.st_uid:  # the copy is this user's, who must be allowed no more than before
        allowed = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(folder, right))
        mode = mode & ~stat.S_IRWXU | allowed << 6
    os.chmod(copy, mode)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
