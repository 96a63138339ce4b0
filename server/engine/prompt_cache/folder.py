"""A folder with one file for each page, within a size limit that all the engines which use it share."""

import errno
import fcntl
import os
import re
import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from xxhash import xxh3_128_digest

FORMAT_VERSION = 1
HEADER = struct.Struct("<8sQ32s16s")  # magic, format version, key, checksum of all that follows
BLOCK = 4096  # direct I/O wants addresses and sizes in multiples of this
PAGE_NAME = re.compile(r"[0-9a-f]{64}")
COUNT_DIGITS = 20
TRIMMED_SHARE = 0.9  # of the limit: a trim lists the whole folder, so it makes room for many pages
SPARE_SHARE, SPARE_BYTES = 0.05, 1 << 30  # the lesser of these is left free on the disk


def file_bytes(content_bytes: int) -> int:
    size = HEADER.size + content_bytes
    return size + -size % BLOCK


def header(key: bytes, image: memoryview) -> bytes:
    return HEADER.pack(b"tailrace", FORMAT_VERSION, key, xxh3_128_digest(image[HEADER.size :]))


def open_private(path: Path, mode: str, flags: int = 0) -> FileIO:
    """Follows no link, and never waits for a pipe that stands in a file's place."""
    extra = flags | os.O_NOFOLLOW | os.O_NONBLOCK
    return FileIO(path, mode, opener=lambda name, usual: os.open(name, usual | extra, 0o600))


def bypass_page_cache(file: FileIO) -> None:
    """Saves a copy, and the memory for it. Not every system can."""
    with suppress(AttributeError, OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)


class PageFolder:
    """An image is a file's bytes in memory that starts at a block: room for the header, then the content.

    A file's time of modification is that of its last use. Nothing is synced: the checksum finds what a
    power cut has torn.
    """

    def __init__(self, parent: Path, limit: int):
        # A folder of our own, since even the names would confirm a guess at a prompt.
        self.path, self.limit = parent / f"pages-{os.geteuid()}", limit

    def create(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        status = self.path.lstat()
        if status.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, f"{self.path.name} in it belongs to another user")
        if status.st_mode & 0o077:
            self.path.chmod(0o700)

    def has(self, key: bytes) -> bool:
        return os.access(f"{self.path}/{key.hex()}", os.F_OK)

    def read(self, key: bytes, image: memoryview) -> bool:
        """A file that is not this very page is removed, so that the page is written again."""
        path = self.path / key.hex()
        with suppress(OSError), open_private(path, "r") as file:
            bypass_page_cache(file)
            status = os.fstat(file.fileno())
            plausible = (status.st_uid, status.st_size) == (os.geteuid(), len(image))
            if (
                plausible
                and file.readinto(image) == len(image)
                and image[: HEADER.size] == header(key, image)
            ):
                return True
        with suppress(OSError):
            path.unlink()
        return False

    def touch(self, key: bytes, used: int) -> bool:
        """Returns whether the page is there."""
        try:
            os.utime(self.path / key.hex(), ns=(used, used), follow_symlinks=False)
        except FileNotFoundError:
            return False
        return True

    def write(self, key: bytes, image: memoryview, used: int) -> None:
        image[: HEADER.size] = header(key, image)
        with self._lock() as ledger:
            self._make_room(ledger, len(image))
            partial = self.path / "partial"  # one name will do under the lock, so crashes leave no litter
            try:
                with open_private(partial, "x") as file:
                    bypass_page_cache(file)
                    while image:
                        image = image[file.write(image) :]
                os.utime(partial, ns=(used, used))
                partial.replace(self.path / key.hex())
            finally:
                partial.unlink(missing_ok=True)

    def trim(self) -> None:
        with self._lock() as ledger:
            ledger.truncate(0)
            self._make_room(ledger, 0)

    @contextmanager
    def _lock(self) -> Iterator[FileIO]:
        """Keeps other writers out. Yields the file that counts the pages' bytes."""
        self.create()  # the user may have removed it
        with open_private(self.path / "usage", "r+", os.O_CREAT) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            (self.path / "partial").unlink(missing_ok=True)
            yield ledger

    def _make_room(self, ledger: FileIO, size: int) -> None:
        """Counts the bytes before they are written, so that a crash can only leave the count too high."""
        disk = shutil.disk_usage(self.path)
        free = disk.free - min(int(disk.total * SPARE_SHARE), SPARE_BYTES)
        count = ledger.read(COUNT_DIGITS)
        if count.isdigit() and size <= min(self.limit - int(count), free):
            usage = int(count)
        else:
            usage = self._evict(size, free)
        os.pwrite(ledger.fileno(), b"%0*d" % (COUNT_DIGITS, usage + size), 0)

    def _evict(self, size: int, free: int) -> int:
        """Counts anew, and removes the pages used longest ago if `size` does not fit. Returns the count."""
        pages = []
        for entry in os.scandir(self.path):
            with suppress(FileNotFoundError):
                if PAGE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    pages.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        usage = sum(length for _, length, _ in pages)
        limit = min(self.limit, usage + free)
        if size > limit:
            raise OSError(errno.ENOSPC, "the disk or the size limit leaves no room for a page")
        if usage + size > limit:
            pages.sort(reverse=True)
            while pages and usage + size > limit * TRIMMED_SHARE:
                _, length, path = pages.pop()
                Path(path).unlink(missing_ok=True)
                usage -= length
        return usage
