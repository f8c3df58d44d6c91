"""Reads and replaces a file that belongs to a host."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

from fednode.errors import BadFile
from fednode.file_writing import make_folder, write_file
from fednode.files import MAX_SMALL_FILE_BYTES


def fault_in(path: Path, cause: str) -> BadFile:
    return BadFile(f"cannot use {path}: {cause}", remedy="Correct the file. It was not changed.")


def read_saved(path: Path) -> str | None:
    """With its line ends and byte order mark. None if there is no file."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise fault_in(path, "it is not a regular file")
        if status.st_size > MAX_SMALL_FILE_BYTES:
            raise fault_in(path, f"it is larger than {MAX_SMALL_FILE_BYTES >> 20} MiB")
        text = path.read_bytes().decode()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise fault_in(path, str(error.strerror)) from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise fault_in(path, "it is not saved as UTF-8")
    return text


def save(path: Path, text: str) -> None:
    """Settings may hold keys, so the file is never more open than it was."""
    make_folder(path.parent)
    before = path.stat() if path.exists() else None
    write_file(path, text.encode(), private=before is not None)
    if before is not None:
        with suppress(PermissionError):
            os.chown(path, before.st_uid, before.st_gid)
        path.chmod(stat.S_IMODE(before.st_mode))


def delete(path: Path) -> None:
    """With its folder, if that is then empty."""
    path.resolve().unlink()
    with suppress(OSError):
        path.parent.rmdir()
