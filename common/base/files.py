"""Writing files so that a crash leaves the old state or the new one, and keeping two jobs out of one folder."""

from __future__ import annotations

import errno
import fcntl
import json
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

from common.base.errors import RunError, UserError

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
NO_ROOM = (*_DISK_FULL, errno.EFBIG)
_BAD_PATH = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.EROFS)


def write_error(path: Path, error: OSError) -> UserError:
    """Names `path`, the output that the user knows, as the system's error names a draft or nothing."""
    cause = os.strerror(error.errno) if error.errno else f"{error}; the disk may be full"
    if error.errno in _DISK_FULL:
        advice = "free some space, then run the same command again"
        return RunError(f"cannot write {path}: the disk is full ({cause}); {advice}")
    kind = UserError if error.errno in _BAD_PATH else RunError
    return kind(f"cannot write {path}: {cause}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report an OSError within the block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


@contextmanager
def drafted(path: Path, replace: bool = False) -> Iterator[Path]:
    """A name to write a file under, which becomes `path` if the block ends well. No draft stays behind.

    Unless asked to `replace` it, an existing file is refused: before the block, and again after it.
    """
    draft = path.with_name(f".{path.name[:60]}.{os.getpid()}.partial")
    try:
        with writing(path):
            if not replace:
                check_new(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            sync(draft)
            if not replace:
                check_new(path)
            draft.replace(path)
            sync(path.parent)
    finally:
        with suppress(OSError):
            draft.unlink()


def check_new(path: Path) -> None:
    if os.path.lexists(path):
        raise UserError(f"{path} already exists; remove it or choose another name")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def append(path: Path, data: Any, *more: Any) -> None:
    """Append, and send the bytes on their way to the disk, so that a later `sync` has little to wait for."""
    with path.open("ab") as file:
        start = file.tell()
        file.writelines([data, *more])
        file.flush()
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)  # of dirty pages, it only starts the writing


def replace_text(path: Path, text: str) -> None:
    with drafted(path, replace=True) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def replace_json(path: Path, value: Any) -> None:
    replace_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


class DirectoryLock:
    """Held until `release` or the end of a `with` block, or until the process ends in any way."""

    def __init__(self, directory: Path) -> None:
        self._file = open(directory / ".lock", "a")  # noqa: SIM115 (NFS locks only files that are open for writing)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise UserError(f"another job is using {directory}; wait for it, or choose another folder") from None

    def __enter__(self) -> DirectoryLock:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.release()

    def release(self) -> None:
        self._file.close()
