"""A bank under test, embedded or served, beside a served vendor that hashes with SHA3-512.

Import the fixtures into a conftest. Tests share the peers, so each keeps to its own `lineage`.
"""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK, VENDOR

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


@contextmanager
def running_site(root, way):
    with LocalFederation(root, [BANK, VENDOR], {VENDOR: "sha3-512"}) as peers:
        peers.start(*([VENDOR] if way == "open" else [BANK, VENDOR]), anchor_every=NEVER)
        with getattr(fednode, way)(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            for peer in (bank, vendor):
                peer.set_policy(POLICY)
            bank.anchor()
            # An embedded bank answers nobody, so the vendor then has no witness.
            vendor.anchor(unwitnessed=way == "open")
            yield Site(peers, bank, vendor)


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


@pytest.fixture(params=["embedded", "served"], ids=["open", "connect"])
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
