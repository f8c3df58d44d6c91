"""What a command says where it cannot do its work. No replica runs."""

import pytest

from fednode.errors import FednodeError, NotAPeer, Unreachable
from fednode.peer.directory import PeerDirectory
from fednode.replication.client.own_words.status import status_from
from fednode.replication.handling import REBUILDING
from fednode.v1 import api_pb2 as api
from tests.support.members import command
from tests.support.peers import BANK


@pytest.mark.parametrize(
    ("name", "advice"),
    [("status", "`fednode serve` in each"), ("serve", "replica-1"), ("fsck", "replica-1")],
)
def test_a_home_points_to_its_replicas(tmp_path, name, advice):
    command("replicas", "init", tmp_path / "home", "--prefix", BANK)
    with pytest.raises(FednodeError) as raised:
        command(name, "-C", tmp_path / "home")
    assert advice in raised.value.remedy


def test_a_gateway_points_to_its_own_command(tmp_path):
    (tmp_path / "gateway.toml").touch()
    with pytest.raises(NotAPeer) as raised:
        PeerDirectory.load(tmp_path)
    assert f"fednode gateway serve -C {tmp_path}" in raised.value.remedy


def test_a_replica_that_says_it_is_being_rebuilt_is_not_unreachable():
    failed = {"b": Unreachable("b is being rebuilt", cause=REBUILDING), "c": Unreachable("down")}
    status = status_from(BANK, "abc", {"a": api.StatusResponse()}, failed, 0)
    assert [row.state for row in status.replicas] == ["ok", "rebuilding", "unreachable"]
