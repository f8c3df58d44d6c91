import pytest

import fednode
from fednode.daemon.local import LocalFederation
from tests.integrations.proxy.support import POLICY
from tests.support.peers import BANK


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("proxy"), [BANK]) as peers:
        peers.start()
        yield peers[BANK]


@pytest.fixture(scope="session")
def bank(served):
    with fednode.connect(served) as peer:
        peer.set_policy(POLICY, warn=len)
        yield peer


@pytest.fixture(scope="session")
def token(served, bank):
    bank.create_token("agent", "agent", out=served.parent / "agent.token", lineage=f"{BANK}/agent")
    return served.parent / "agent.token"
