import pytest

from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK
from tests.support.webhook_receivers import WebhookReceiver


@pytest.fixture
def receiver():
    with WebhookReceiver() as receiver:
        yield receiver


@pytest.fixture
def directory(tmp_path):
    return LocalFederation(tmp_path, [BANK])[BANK]
