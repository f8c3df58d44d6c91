"""A cap on payments, and ways to meet it."""

import pytest

import fednode
from fednode import Proposal
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.fsck import fsck
from fednode.peer.directory import PeerDirectory
from tests.support.peers import BANK

RUN = f"{BANK}/pay/1"

on_both_databases = pytest.mark.parametrize("url", ["", "postgresql"], ids=["sqlite", "postgresql"])


def cap(require="totals.paid <= 1000", *, add="fields.amount", **keys):
    keys = {"name": "paid", "when": 'node.name == "pay"', "add": add} | keys
    total = "".join(f"{key} = '{value}'\n" for key, value in keys.items() if value)
    rule = f"name = 'cap'\nwhen = 'node.name == \"pay\"'\nrequire = '{require}'\n"
    return f"[[total]]\n{total}\n[[rule]]\n{rule}"


def payment(amount, lineage=RUN, actor="ada", **options):
    return Proposal("tool", lineage, "pay", fields={"amount": amount}, actor=actor, **options)


def pay(peer, *args, **options):
    return peer.commit(payment(*args, **options))


def refused(peer, *args, **options):
    with pytest.raises(fednode.Refused) as raised:
        pay(peer, *args, **options)
    return raised.value


def sums(peer):
    """By holder."""
    return {row.holder: row.sum for row in peer.totals("paid") if row.sum is not None}


def store_of(peer):
    return peer.endpoint._peer.coordinator.partition.store


def faults(folder):
    return [one.message for one in fsck(PeerDirectory.load(folder), FsckReport()).problems]
