"""A bank under test, embedded or served, beside a served vendor that hashes with SHA3-512.

Import the fixtures into a conftest. Tests share the peers, so each keeps to its own `lineage`.
"""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK, VENDOR, cli, configure
from tests.support.postgres import execute

POLICY = """\
[[rule]]
name = "small-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000'
reason = "A wire is at most 1,000."
"""

# Seconds between anchors: long enough that only a test makes the log grow.
NEVER = 3600

_numbers = itertools.count()


@dataclass
class Site:
    peers: LocalFederation
    bank: fednode.Peer
    vendor: fednode.Peer
    server: object = None

    def data_folder(self):
        """Where the bank's tables lie. PostgreSQL's write-ahead log is not in it."""
        if self.server is None:
            return self.peers[BANK]
        execute(self.server.url(), "ANALYZE; CHECKPOINT")
        return Path(self.server.folder, "base")


@contextmanager
def running_site(root, way, store=""):
    with LocalFederation(root, [BANK, VENDOR], {VENDOR: "sha3-512"}) as peers:
        configure(peers[BANK], store=store)
        peers.start(*([VENDOR] if way == "open" else [BANK, VENDOR]), anchor_every=NEVER)
        with getattr(fednode, way)(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            for peer in (bank, vendor):
                peer.set_policy(POLICY)
            bank.anchor()
            # An embedded bank answers nobody, so the vendor then has no witness.
            vendor.anchor(unwitnessed=way == "open")
            yield Site(peers, bank, vendor)
        # Whatever the tests did, the store must follow from its headers.
        cli("fsck", "-C", peers[BANK])


@contextmanager
def rejected(peer, code, match=None):
    """The block raises that coded error, and the peer's log does not grow."""
    size = peer.status()["size"]
    with pytest.raises(fednode.FednodeError, match=match) as raised:
        yield raised
    assert raised.value.code == code, raised.value
    assert raised.value.remedy
    assert peer.status()["size"] == size


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("embedded"), "open") as site:
        yield site


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("served"), "connect") as site:
        yield site


@pytest.fixture(scope="session")
def on_postgresql(tmp_path_factory, postgres_server):
    with running_site(
        tmp_path_factory.mktemp("pg"), "connect", postgres_server.new_store()
    ) as site:
        site.server = postgres_server
        yield site


@pytest.fixture(
    params=["embedded", "served", "on_postgresql"], ids=["open", "connect", "postgresql"]
)
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def bank(site):
    return site.bank


@pytest.fixture
def lineage():
    return f"{BANK}/tests/run-{next(_numbers)}"


@pytest.fixture
def run(bank, lineage):
    return bank.run(lineage, actor="agent")
