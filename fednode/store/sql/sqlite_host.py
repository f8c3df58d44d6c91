"""What a SQLite store needs of the machine that it is on."""

from __future__ import annotations

import os
import re
import sqlite3
from pathlib import Path

from fednode.errors import StorageFailure
from fednode.store.sql.database import Database

# For the name `sqlite_schema`. Upserts, and an erasure's update in place, need 3.24.
OLDEST = (3, 33, 0)

_MOUNTS = Path("/proc/self/mountinfo")
# Not 9p or virtiofs, by which a sandbox or a virtual machine reaches its own host's disk.
_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|smbfs|ncpfs|afs|coda|ceph|lustre|gfs2|ocfs2|gpfs|beegfs|panfs|wekafs|"
    r"fuse\.(sshfs|glusterfs|ceph-fuse|juicefs|seaweedfs|rclone|s3fs|gcsfuse|gvfsd-fuse)"
)
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")


def check_version() -> None:
    if sqlite3.sqlite_version_info < OLDEST:
        found, oldest = (".".join(map(str, one)) for one in (sqlite3.sqlite_version_info, OLDEST))
        raise StorageFailure(
            f"this Python has SQLite {found}, and a store needs {oldest} or later",
            remedy="Upgrade the system's SQLite library, or use a Python that brings a newer one.",
        )


def check_local(database: Database) -> None:
    """For a store that a peer will write to. A backup may lie anywhere."""
    if not database.is_shared and _NETWORK.fullmatch(kind := _file_system(Path(database.name))):
        raise StorageFailure(
            f"{database.name} is on a network file system, {kind}, where SQLite's log and locks "
            "cannot keep two machines from corrupting it",
            remedy="Stop whatever uses it, and move the peer's directory, with its store, to a "
            "local disk or a block volume. To share a store between machines, use PostgreSQL.",
        )


def _file_system(path: Path) -> str:
    """Its type, or nothing on a system that does not list its mounts there."""
    try:
        lines = _MOUNTS.read_bytes().splitlines()
    except OSError:
        return ""
    kinds = {}
    for line in lines:
        mount, _, source = line.partition(b" - ")
        point = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 8)]), mount.split(b" ")[4])
        # Of two at one point, the later hides the earlier.
        kinds[Path(os.fsdecode(point))] = os.fsdecode(source.partition(b" ")[0])
    return next((kinds[one] for one in (path, *path.parents) if one in kinds), "")
