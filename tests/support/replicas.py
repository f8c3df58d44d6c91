"""Four replicas with real engines, on loopback."""

from pathlib import Path

import pytest

import fednode
from fednode.errors import BadFile
from fednode.replication.local import LocalReplicas
from fednode.replication.ordering.engine import find_program
from tests.support.peers import BANK

POLICY = """\
[[rule]]
name = "large-wires-need-a-person"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
"""


def need_engine():
    try:
        find_program("cometbft", Path())
    except BadFile:
        pytest.skip("needs CometBFT: make engine")


def replicas_in(folder, prefix=BANK):
    need_engine()
    return LocalReplicas(folder / prefix, prefix)


def wire(lineage, amount=1, **fields):
    return fednode.Proposal(
        kind="tool", lineage=f"{BANK}/{lineage}", name="wire", fields={"amount": amount, **fields}
    )
