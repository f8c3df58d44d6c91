import json

import pytest

import fednode
from fednode.integrations.importing import import_file
from fednode.peer.directory import init_directory
from tests.integrations.otlp.test_import import RUN
from tests.support.peers import BANK


@pytest.fixture
def peer(tmp_path):
    init_directory(tmp_path / "bank", BANK)
    with fednode.open(tmp_path / "bank") as opened:
        yield opened


@pytest.fixture
def take(peer, tmp_path):
    def taking(document):
        text = document if isinstance(document, str) else json.dumps(document)
        (tmp_path / "spans.json").write_bytes(text.encode())
        return import_file(peer, tmp_path / "spans.json", RUN)

    return taking
