"""Agents that commit and anchor through whatever happens to their peer, and what they were told."""

import itertools
import threading
from contextlib import closing, contextmanager

import fednode
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.fsck import fsck
from fednode.peer.directory import PeerDirectory
from fednode.peer.storage import snapshot
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.frontier import Frontier
from fednode.tlog.note import Note
from tests.support.peers import BANK, eventually

# Above the threshold that the fault tests set, so it goes to the object store.
LARGE = 5000
THRESHOLD = 4096


class Told:
    def __init__(self):
        # By key, the ref and the fields.
        self.nodes = {}
        self.heads = set()

    def grows(self, by=5):
        wanted = len(self.nodes) + by
        eventually(lambda: len(self.nodes) >= wanted)

    def check(self, folder):
        """Nothing acknowledged is lost or doubled, all heads lie on the log, and fsck is clean."""
        nodes, heads = dict(self.nodes), set(self.heads)
        directory = PeerDirectory.load(folder)
        assert fsck(directory, FsckReport()).problems == []
        with snapshot(directory) as tables:
            for key, (ref, fields) in nodes.items():
                entry = tables.nodes.by_key(tables.nodes.lineage_number(f"{BANK}/load"), key)
                assert str(entry.header.ref) == ref
                assert fednode.Node(entry.header, tables.body(entry).fields).fields == fields
            keys = [row[0] for row in tables.session.all("SELECT key FROM nodes") if row[0]]
            assert len(keys) == len(set(keys))
            signed = [Checkpoint.parse(Note.parse(note).text) for note in heads]
            for head in signed:
                assert Frontier.read(head.size, tables.tree.reader()).root() == head.root


def proposal(key, size):
    return fednode.Proposal("tool", f"{BANK}/load", "work", fields={"text": "x" * size}, key=key)


@contextmanager
def under_load(tokens, agents=3, retry_for=None):
    """With `retry_for`, resending is left to the client, and a commit that fails is a fault."""
    options = {} if retry_for is None else {"retry_for": retry_for}
    told, stop, numbers, crashes = Told(), threading.Event(), itertools.count(), []

    def commit(peer):
        number = next(numbers)
        step = proposal(f"step-{number}", LARGE if number % 5 == 0 else 10)
        while not stop.is_set():
            try:
                told.nodes[step.key] = (peer.commit(step).ref, step.fields)
                return
            except fednode.FednodeError as error:
                if retry_for is not None:
                    raise
                tolerate(error)

    def anchor(peer):
        try:
            told.heads.add(peer.anchor().note)
        except fednode.FednodeError as error:
            tolerate(error)
        stop.wait(0.05)

    def tolerate(error):
        if not error.retryable and error.code != "storage-failure":
            raise error
        stop.wait(0.02)

    def work(action, scope):
        try:
            with closing(fednode.connect(tokens[scope], **options)) as peer:
                while not stop.is_set():
                    action(peer)
        except Exception as error:
            crashes.append(error)

    threads = [
        threading.Thread(target=work, args=role)
        for role in [(commit, "agent")] * agents + [(anchor, "operator")]
    ]
    for thread in threads:
        thread.start()
    try:
        yield told
    finally:
        stop.set()
        for thread in threads:
            thread.join()
        assert crashes == []


def make_tokens(folder):
    """They outlive a restart, as the directory's own token does not."""
    tokens = {scope: folder.parent / f"{scope}.token" for scope in ("agent", "operator")}
    with fednode.open(folder) as peer:
        for scope, path in tokens.items():
            peer.create_token(scope, "load", out=path)
    return tokens


def witness_saw_one_history(vendor_folder, tokens):
    with fednode.connect(tokens["operator"]) as bank, fednode.connect(vendor_folder) as vendor:
        anchor = eventually(lambda: (made := bank.anchor()).witnessed and made)
        assert not bank.status()["frozen"]
        eventually(lambda: vendor.status()["peers"][0]["state"] == "ok")
        assert vendor.status()["peers"][0]["size"] >= anchor.size
