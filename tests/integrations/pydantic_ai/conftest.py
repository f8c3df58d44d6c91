import os

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK

# Otherwise the framework may ask the network for its newest version.
os.environ |= {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "PYDANTIC_AI_NO_BANNER": "1"}

POLICY = """
[[rule]]
name = "payees"
when = 'node.name.endsWith("wire")'
require = 'fields.payee != "Mallory"'
reason = "Unknown payee."

[[rule]]
name = "large-wires"
when = 'node.name.endsWith("wire")'
require = 'fields.amount <= 1000 || approved'
reason = "A large wire needs an approval."

[[rule]]
name = "no-mail-after-the-web"
when = 'node.name == "send_mail"'
require = '!("web" in labels)'
reason = "This run has read a web page."

[[rule]]
name = "models"
when = 'node.kind == "prompt"'
require = 'fields.model != "banned"'

[[rule]]
name = "costly-models"
when = 'node.kind == "prompt"'
require = 'fields.model != "costly" || approved'
"""


@pytest.fixture(scope="session")
def peers(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("pydantic-ai"), [BANK]) as peers:
        peers.start(BANK)
        yield peers


@pytest.fixture(scope="session")
def bank(peers):
    with fednode.connect(peers[BANK]) as bank:
        bank.set_policy(POLICY)
        yield bank
