"""A disk that keeps only what was synced, for a process that calls `install`.

A file has the content that it had at its last `fsync`, and a folder the names that it had at its
own. That is all that POSIX promises; real file systems keep more.
"""

import os
import stat
import threading
from pathlib import Path


def install(top, images):
    """After each sync, save what a power cut would leave of `top` in a new folder of `images`."""
    real_fsync, lock = os.fsync, threading.Lock()
    files, folders, links, pinned = {}, {}, {}, {}

    def inode_of(path):
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        status = os.fstat(descriptor)
        # An open descriptor keeps the number from going to another file.
        if pinned.setdefault(status.st_ino, descriptor) != descriptor:
            os.close(descriptor)
        if stat.S_ISDIR(status.st_mode):
            folders.setdefault(status.st_ino, {})
        elif stat.S_ISLNK(status.st_mode):
            links[status.st_ino] = os.readlink(path)
        return status.st_ino

    def keep(path):
        if not os.path.isdir(path):
            files[os.stat(path).st_ino] = Path(path).read_bytes()
            return
        names = {}
        for name in os.listdir(path):
            try:
                names[name] = inode_of(os.path.join(path, name))
            except FileNotFoundError:  # another thread has just moved it
                continue
        folders[os.stat(path).st_ino] = names

    def save(inode, place):
        if inode in folders:
            place.mkdir(parents=True)
            for name, each in folders[inode].items():
                save(each, place / name)
        elif inode in links:
            place.symlink_to(links[inode])
        else:
            place.write_bytes(files.get(inode, b""))

    def fsync(descriptor):
        with lock:
            path = f"/proc/self/fd/{descriptor}"
            pinned.setdefault(os.fstat(descriptor).st_ino, os.open(path, os.O_PATH))
            keep(path)
            real_fsync(descriptor)
            save(os.stat(top).st_ino, Path(images, f"{len(os.listdir(images)):04}"))

    keep(top)
    os.fsync = fsync
