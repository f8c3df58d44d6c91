"""Bodies in object and cold storage, in folders and in a real S3 server."""

import secrets
import shutil
import socket
from types import SimpleNamespace

import pytest

import fednode
from fednode import Parent, Proposal
from fednode.errors import Damaged, InvalidInput, KeyConflict, ObjectsAway, StorageFailure
from fednode.partition import compaction
from fednode.peer.directory import init_directory
from fednode.store.blobs.folder import FolderObjects
from fednode.store.blobs.shelves import Shelves
from tests.support.peers import BANK, cli, configure
from tests.support.s3 import s3, s3_server, set_aws  # noqa: F401

RUN = f"{BANK}/run"
NEEDS_APPROVAL = (
    '[[rule]]\nname = "ask"\nwhen = \'node.name == "ask"\'\nrequire = "approved"\nreason = "Ask."\n'
)


@pytest.fixture(params=["folders", "postgresql and s3"])
def place(request, tmp_path):
    """A peer's directory, and a function that gives every stored object's bytes."""
    folder = init_directory(tmp_path / "bank", BANK).path
    if request.param == "folders":
        configure(folder, object_threshold=4096)

        def objects():
            files = [*folder.glob("objects/**/*"), *folder.glob("cold/**/*")]
            return {
                str(path.relative_to(folder)): path.read_bytes() for path in files if path.is_file()
            }
    else:
        from obstore.store import S3Store

        where = request.getfixturevalue("s3")
        locations = {"objects": f"{where}/objects", "cold": f"{where}/cold"}
        configure(folder, request.getfixturevalue("postgres"), object_threshold=4096, **locations)
        bucket = S3Store.from_url(where, client_options={"allow_http": True})

        def objects():
            return {
                one["path"]: bytes(bucket.get(one["path"]).bytes())
                for one in bucket.list().collect()
            }

    def unmarked():
        return {name: data for name, data in objects().items() if data}

    yield SimpleNamespace(folder=folder, objects=unmarked)
    cli("fsck", "-C", folder)


@pytest.fixture
def folder(tmp_path):
    configure(init_directory(tmp_path / "bank", BANK).path, object_threshold=4096)
    return tmp_path / "bank"


def step(name="work", size=10, parents=(), lineage=RUN, **more):
    fields = {"secret": secrets.token_hex(size), "amount": 900}
    return Proposal("tool", lineage, name, parents, fields, **more)


def holds(place, node):
    return any(node.fields["secret"].encode() in data for data in place.objects().values())


def verified(peer, folder, target, **fields):
    peer.disclose(target, out=folder / "out.fedproof", **fields)
    report = fednode.verify(folder / "out.fedproof", trust=folder / "federation.txt", expect=target)
    assert report.verdict == "verified"
    return report


def test_a_large_body_is_an_object_named_by_its_commitment(place):
    large = step(size=5 * 2**20, key="large")
    with fednode.open(place.folder) as peer:
        node, _ = peer.commit_many([large, step()])
        name = node.header.core.body.hex()
        assert list(place.objects()) == [f"objects/bodies/{name[:2]}/{name}"]
        assert peer.commit(large) == node
        with pytest.raises(KeyConflict):
            peer.commit(step(size=5000, key="large"))
        assert len(place.objects()) == 1
        assert peer.get(node).fields == next(peer.query(RUN)).fields == large.fields
        assert (
            verified(peer, place.folder, node.ref, reveal_all=True).nodes[0].fields == large.fields
        )


def test_erasure_reaches_objects_and_cold_storage(place):
    with fednode.open(place.folder) as peer:
        peer.set_policy(NEEDS_APPROVAL)
        asking = step("ask", 5000)
        (refusal,) = peer.commit_many([asking])
        approval = peer.approve(refusal, actor="treasurer")
        retry = peer.commit(Proposal("tool", RUN, "ask", [approval], asking.fields))
        assert len(place.objects()) == 1
        peer.erase(retry.ref, fields=["secret"])
        assert (place.objects(), peer.get(refusal).fields) == ({}, {"amount": 900})

        small, large, other = peer.commit_many([step(), step(size=5000), step()])
        assert peer.compact("0s")["nodes"] == 5
        assert [name.partition("/")[0] for name in place.objects()] == ["cold"]
        for node in (small, large):
            assert holds(place, node)
            peer.erase(node.ref, fields=["secret"])
            assert (holds(place, node), peer.get(node).fields) == (False, {"amount": 900})
        assert peer.get(other).fields == other.fields
        peer.erase(RUN, all_fields=True)
        assert place.objects() == {}
        verified(peer, place.folder, RUN, reveal_all=True)


def test_compaction_keeps_what_is_in_use_and_all_its_ancestors(place):
    with fednode.open(place.folder) as peer:
        policy = peer.set_policy(NEEDS_APPROVAL)
        old, parent, before_state, before_wait = peer.commit_many([step() for _ in range(4)])
        middle = peer.commit(step(parents=[parent]))
        peer.run(RUN, parents=[before_state]).mutate("limit", 5)
        peer.commit_many([step("ask", parents=[before_wait])])
        recent = peer.commit(step(parents=[middle], lineage=f"{BANK}/other"))
        moved = peer.compact(recent.time)
        assert (moved["nodes"], holds(place, old)) == (1, True)
        record = peer.get(*moved["records"])
        assert (record.kind, record.fields["first"], record.fields["nodes"]) == (
            "compaction",
            old.index,
            1,
        )
        assert peer.compact(recent.time)["records"] == []
        assert peer.compact("0s")["nodes"] == 3
        assert not any(b"[[rule]]" in data for data in place.objects().values())
        assert peer.get(policy).fields == policy.fields
        assert [node.fields for node in peer.query(RUN)][:2] == [old.fields, parent.fields]
        assert verified(peer, place.folder, recent.ref, reveal=["amount"]).nodes[-1].fields == {
            "amount": 900
        }
        verified(peer, place.folder, record.ref, reveal_all=True)


def test_a_node_that_gains_a_child_meanwhile_is_not_taken(folder, monkeypatch):
    put = FolderObjects.put
    with fednode.open(folder) as peer:
        parent, other = peer.commit_many([step(), step()])

        def with_a_commit(shelf, name, data):
            if data:
                monkeypatch.setattr(FolderObjects, "put", put)
                peer.commit(step(parents=[parent]))
            put(shelf, name, data)

        monkeypatch.setattr(FolderObjects, "put", with_a_commit)
        assert peer.compact("0s")["nodes"] == 1
    (pack,) = folder.glob("cold/packs/[!s]*")
    assert [one.fields["secret"].encode() in pack.read_bytes() for one in (parent, other)] == [
        False,
        True,
    ]


def test_compaction_gives_the_space_back(folder, monkeypatch):
    monkeypatch.setattr(compaction, "PACK_BYTES", 2**20)
    with fednode.open(folder) as peer:
        nodes = peer.commit_many(step(size=1500) for _ in range(1000))
    before = (folder / "store.sqlite").stat().st_size
    with fednode.open(folder) as peer:
        assert len(peer.compact("0s")["records"]) == 3
        assert sum(path.stat().st_size for path in folder.glob("store.sqlite*")) < before / 3
        assert [node.fields for node in peer.query(RUN)] == [node.fields for node in nodes]


def test_with_cold_storage_away_only_values_are_out_of_reach(folder):
    with fednode.open(folder) as peer:
        node = peer.commit(step())
    assert cli("compact", "--older-than", "0s", "-C", folder, "--json").json["nodes"] == 1
    shutil.move(folder / "cold", folder / "unmounted")
    assert "cold is out of reach" in cli("query", "--json", "-C", folder, expect=2).err
    assert cli("query", "--json", "--headers-only", "-C", folder).rows[0]["ref"] == node.ref
    assert "out of reach" in cli("fsck", "-C", folder, expect=2).err
    cli("fsck", "--skip-objects", "-C", folder)
    with fednode.open(folder) as peer:
        peer.commit(step(parents=[Parent(node, ["amount"])]))
        assert verified(peer, folder, node.ref).nodes[0].withheld == ["amount", "secret"]
        with pytest.raises(ObjectsAway):
            verified(peer, folder, node.ref, reveal=["amount"])
        with pytest.raises(ObjectsAway):
            peer.erase(node.ref, fields=["secret"])


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
@pytest.mark.parametrize("where", ["objects", "cold"])
def test_a_damaged_object_is_never_served(folder, where, damage):
    with fednode.open(folder) as peer:
        node = peer.commit(step(size=5000))
        if where == "cold":
            peer.compact("0s")
        (path,) = (path for path in folder.glob(f"{where}/**/[!s]*") if path.is_file())
        data = bytearray(path.read_bytes())
        data[500] ^= 1
        path.unlink() if damage == "remove" else path.write_bytes(
            data if damage == "flip" else data[:99]
        )
        for read in (lambda: peer.get(node), lambda: list(peer.query(RUN))):
            with pytest.raises(Damaged):
                read()
    assert cli("fsck", "--json", "-C", folder, expect=1).json["problems"][0]["ref"] == node.ref


def test_a_body_that_cannot_be_stored_is_not_acknowledged(folder):
    (folder / "objects").write_text("in the way")
    with fednode.open(folder) as peer:
        with pytest.raises(StorageFailure):
            peer.commit(step(size=5000))
        assert peer.status()["size"] == 0


def test_a_shared_store_uses_no_folder_that_was_not_named(tmp_path, postgres):
    configure(init_directory(tmp_path, BANK).path, postgres)
    with fednode.open(tmp_path) as peer:
        node = peer.commit(step(size=2**20))
        assert (peer.get(node).fields, (tmp_path / "objects").exists()) == (node.fields, False)
        with pytest.raises(InvalidInput, match="no cold storage"):
            peer.compact("0s")


def test_an_empty_mount_point_gets_no_bodies(folder):
    with fednode.open(folder) as peer:
        peer.commit(step())
        peer.compact("0s")
        shutil.move(folder / "cold", folder / "unmounted")
        (folder / "cold").mkdir()
        node = peer.commit(step())
        with pytest.raises(ObjectsAway):
            peer.compact("0s")
        assert (peer.get(node).fields, list((folder / "cold").iterdir())) == (node.fields, [])


def test_a_wrong_location_is_not_reported_as_damage(place, tmp_path, monkeypatch):
    with fednode.open(place.folder) as peer:
        node = peer.commit(step(size=5000))
    wrong = tmp_path / "wrong"
    (wrong / "bodies").mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setenv("FEDNODE_STORAGE_OBJECTS", str(wrong))
        assert "objects-away" in cli("fsck", "-C", place.folder, expect=2).err
        backup = cli("backup", "--out", tmp_path / "copy", "-C", place.folder, expect=2)
        assert "objects-away" in backup.err
        with fednode.open(place.folder) as peer, pytest.raises(ObjectsAway):
            peer.get(node)


def test_a_restored_peer_knows_an_empty_mount_point(folder, tmp_path):
    with fednode.open(folder) as peer:
        peer.commit(step(size=2**18))
    copy = tmp_path / "copy"
    cli("backup", "--out", copy, "-C", folder)
    shutil.move(copy / "objects", copy / "unmounted")
    with fednode.open(copy) as peer:
        peer.set_policy("rule = []")
        peer.confirm(release=[BANK])
        with pytest.raises(ObjectsAway):
            peer.commit(step(size=2**18))
        shutil.move(copy / "unmounted", copy / "objects")
        peer.commit(step(size=2**18))
        assert peer.compact("0s")["nodes"] == 2
    cli("fsck", "-C", copy)


def test_an_outage_of_s3_reads_the_same_at_each_try(tmp_path, monkeypatch):
    pytest.importorskip("obstore")
    messages = set()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        set_aws(monkeypatch, endpoint, AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret")
        for _ in range(2):
            with pytest.raises(ObjectsAway, match="error sending request") as caught:
                Shelves(tmp_path, cold="s3://bucket/cold").of("packs/00").get("packs/00")
            messages.add(str(caught.value))
    assert len(messages) == 1
