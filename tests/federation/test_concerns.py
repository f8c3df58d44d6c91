"""The notices that `status` and the console's Federation page share."""

from datetime import UTC, datetime, timedelta

import pytest

from fednode import errors
from fednode.v1 import api_pb2 as api
from tests.federation.test_exchange import offer, use
from tests.support.peers import BANK, NOTARY, VENDOR


def notices(peer, code):
    """Each as what is wrong, whether that is a problem, and its first command."""
    peer.status()
    found = peer.endpoint.call(api.ListMembersRequest(), api.ListMembersResponse).concerns
    return [(one.what, one.is_problem, one.commands[0]) for one in found if one.code == code]


def test_a_member_that_will_not_join_its_heads(net):
    def drop_proofs(reply):
        for name in {"consistency", "proofs"} & set(reply.DESCRIPTOR.fields_by_name):
            reply.ClearField(name)

    use(net.vendor, offer(net, VENDOR))
    assert notices(net.vendor, "unreconciled") == []
    later, net.alter = offer(net, VENDOR), drop_proofs
    with pytest.raises(errors.Disputed):
        use(net.vendor, later)
    ((what, is_problem, command),) = notices(net.vendor, "unreconciled")
    assert what.startswith(f"{BANK} has not proved") and not is_problem
    assert command.startswith("fednode recover --declare-gap")


def test_an_unconfirmed_peer_and_a_failing_service(net):
    bank = net.members[BANK]
    bank.sinks |= {"webhook well": "", "webhook ill": "no answer"}
    assert notices(net.bank, "sink") == [("webhook ill: no answer", False, "fednode status")]
    assert notices(net.bank, "unconfirmed") == []
    bank.partition.hold.because = "it is a backup"
    what = f"{BANK} is unconfirmed: it is a backup"
    assert notices(net.bank, "unconfirmed") == [(what, True, "fednode confirm")]
    assert net.bank.members()[0]["state"] == "unconfirmed"


def test_only_ones_own_expired_certificate_is_a_problem(net, monkeypatch):
    def ending_in(days):
        end = datetime.now(UTC) + timedelta(days=days)
        monkeypatch.setattr("fednode.trust.expiry._end_of", lambda certificate: end)
        return [(what.split()[4], bad) for what, bad, _ in notices(net.bank, "certificate")]

    assert ending_in(31) == []
    assert ending_in(29) == [(BANK, False), (NOTARY, False), (VENDOR, False)]
    assert ending_in(-1) == [(BANK, True), (NOTARY, False), (VENDOR, False)]
