import shutil
import sqlite3

import pytest

import fednode
from fednode.errors import StorageFailure
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.backup import back_up
from fednode.peer.admin.migrate import migrate
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.store.sql import sqlite_host
from tests.support.peers import BANK, configure


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Adds a line to a copy of the kernel's list of mounts."""
    listed = tmp_path / "mountinfo"
    listed.write_bytes(sqlite_host._MOUNTS.read_bytes())
    monkeypatch.setattr(sqlite_host, "_MOUNTS", listed)

    def add(name, kind):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        point = str(folder.resolve()).replace(" ", r"\040")
        with listed.open("a") as lines:
            lines.write(f"90 1 0:90 / {point} rw,relatime shared:9 - {kind} files:/export rw\n")
        return folder

    return add


def test_an_old_sqlite_is_refused_before_a_store_is_made(tmp_path, monkeypatch):
    path = init_directory(tmp_path / "bank", BANK).path
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 32, 3))
    with pytest.raises(StorageFailure, match=r"SQLite 3\.32\.3, and a store needs 3\.33\.0"):
        fednode.open(path)
    assert not list(path.glob("*.sqlite*"))


@pytest.mark.parametrize("kind", ["nfs4", "cifs", "fuse.sshfs"])
def test_a_store_on_a_network_is_refused_until_it_is_moved(tmp_path, mount, kind):
    path = init_directory(mount("far away", kind) / "bank", BANK).path
    (tmp_path / "link").symlink_to(path)
    for way in (path, tmp_path / "link"):
        with pytest.raises(StorageFailure, match=f"network file system, {kind}"):
            fednode.open(way)
    fednode.open(shutil.move(path, tmp_path / "far away and back")).close()


def test_the_nearest_and_latest_mount_decides(mount):
    mount("far", "nfs")
    mount("far/disk", "nfs")
    fednode.open(init_directory(mount("far/disk", "ext4") / "bank", BANK).path).close()


def test_a_backup_may_go_to_a_network_but_the_store_may_not(tmp_path, mount):
    path, far = init_directory(tmp_path / "bank", BANK).path, mount("far", "nfs")
    fednode.open(path).close()
    back_up(PeerDirectory.load(path), far / "copy", FsckReport())
    assert (far / "copy/store.sqlite").exists()
    with pytest.raises(StorageFailure, match="network"):
        migrate(PeerDirectory.load(path), f"sqlite://{far}/store.sqlite", FsckReport())
    fednode.open(path).close()


def test_a_directory_on_a_network_may_use_postgresql(mount, postgres):
    path = init_directory(mount("far", "nfs") / "bank", BANK).path
    configure(path, postgres)
    with fednode.open(path) as peer:
        assert peer.commit(fednode.Proposal("tool", f"{BANK}/run", "ask")).name == "ask"
