"""What the seeds are cut from: one federation and two logs, the same on every run."""

from functools import cache

from fednode.graph import kinds
from fednode.v1 import node_pb2 as pb
from tests.support.logs import Owner
from tests.support.trust import make_federation, make_party

BANK, VENDOR, THIRD = "bank.example", "vendor.example", "third.example"

POLICY = """
[[rule]]
name = "small"
when = 'node.name == "wire"'
require = 'fields.amount < 1000 || approved'
reason = "Too much."

[[gate]]
from = "default"
to = "*"
require = 'true'

[[clear]]
label = "secret"
require = 'true'

[[zone]]
name = "default"
fan_out = 8
"""


@cache
def worlds():
    """Three versions of the manifest."""
    first = make_federation(BANK, make_party(VENDOR, algorithm="sha3-512"), THIRD)
    second = first.change(first[THIRD].rotated("admin"))
    heads = [Owner(second, prefix).head() for prefix in second.parties]
    return first, second, second.change(make_party("fourth.example"), heads=heads)


@cache
def owners():
    """A bank and a vendor, whose logs hold most kinds of node and end in a census."""
    bank, vendor = (Owner(worlds()[0], prefix) for prefix in (BANK, VENDOR))
    policy = bank.set_policy(POLICY)
    fields = {"text": "Pay Acme \N{EURO SIGN}9", "scan": b"\x00\xff", "lines": [{"n": 1.5}, None]}
    asked = bank.step("ask", kind=kinds.PROMPT, fields=fields, labels=["secret"])
    order = bank.delegate(VENDOR, [asked])
    reply = vendor.reply(order, [vendor.step("lookup", [order], under=order)])
    refusal = bank.step("wire", [asked, reply], fields={"amount": 9000})
    bank.outcome(bank.retry(refusal, bank.approve(refusal)), fields={"receipt": "TX-1"})
    bank.step("clean", [asked], clears=["secret"])
    move = pb.ZoneTransition(source="default", destination="other")
    bank.step("move", [asked], kind=kinds.ZONE_TRANSITION, zone="other", zone_transition=move)
    bank.mutate("limit", 5)
    bank.erase(asked, "scan")
    bank.revoke(policy)
    bank.close()
    bank.anchor()
    vendor.anchor()
    return bank, vendor
