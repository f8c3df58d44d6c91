"""A replica does not start with a setting that it would ignore."""

import pytest

from fednode.errors import BadFile
from fednode.peer.directory import PeerDirectory
from fednode.replication.layout import lay_out
from fednode.replication.replica import OpenReplica
from tests.support.peers import BANK


@pytest.mark.parametrize(
    ("table", "setting"),
    [
        ("publish", 'to = ["public"]'),
        ("timestamps", 'authority = "https://127.0.0.1:1/tsa"'),
        ("otlp", 'listen = "127.0.0.1:4317"'),
    ],
)
def test_a_service_that_no_replica_runs_is_refused(tmp_path, table, setting):
    folder = lay_out(tmp_path / "bank", BANK)[0].path
    with (folder / "fednode.toml").open("a") as settings:
        settings.write(f"[{table}]\n{setting}\n")
    with pytest.raises(BadFile, match=rf"a replica takes no \[{table}\]"):
        OpenReplica(PeerDirectory.load(folder))
