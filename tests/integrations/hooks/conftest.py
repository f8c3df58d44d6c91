import pytest

import fednode
from tests.integrations.hooks.conversations import (
    POLICY,
    Conversation,
    QuickConversation,
    Served,
    init,
    run_command,
)
from tests.support.operations import served
from tests.support.peers import BANK


@pytest.fixture(scope="session")
def bank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooks")
    directory, token = folder / "bank", folder / "agent.token"
    init(directory)
    with served(directory), fednode.connect(directory) as peer:
        peer.set_policy(POLICY)
        scope = ("--scope", "agent", "--actor", "coder", "--lineage", f"{BANK}/dev")
        run_command("token", "create", *scope, "--out", token, "-C", directory)
        yield Served(peer, directory, token)


@pytest.fixture
def talk(bank):
    return lambda host="claude-code": QuickConversation(bank, host)


@pytest.fixture
def talk_by_process(bank):
    return lambda host="claude-code": Conversation(bank, host)
