"""Reading and damaging the stores of replicas."""

import shutil
import time

from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.fsck import fsck
from fednode.peer.directory import PeerDirectory
from fednode.peer.storage import snapshot
from fednode.replication.execution.store import HEIGHT
from fednode.replication.rebuilding.state import shared_rows

PATIENCE = 120


def height_of(folder):
    with snapshot(PeerDirectory.load(folder)) as tables:
        return tables and tables.meta.get(HEIGHT)


def state_of(folder):
    with snapshot(PeerDirectory.load(folder)) as tables:
        return list(shared_rows(tables))


def agreed_state(folders):
    """Waits until all have the same. Failing that, it names the rows that differ."""
    deadline, differing = time.monotonic() + PATIENCE, None
    while time.monotonic() < deadline:
        heights = set(map(height_of, folders))
        if len(heights) == 1 and None not in heights:
            first, *others = map(state_of, folders)
            if all(one == first for one in others):
                return first
            differing = sorted(repr(row)[:300] for one in others for row in {*one} ^ {*first})
        time.sleep(0.2)
    raise AssertionError(f"the replicas stand at {heights}, and differ in {differing}")


def problems_in(folder):
    return [one.message for one in fsck(PeerDirectory.load(folder), FsckReport()).problems]


def lose(folder, *patterns):
    for path in (one for pattern in patterns for one in folder.glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
