"""One payment that uses much of what a store and a bundle can hold."""

from types import SimpleNamespace

import fednode
from tests.support.peers import BANK, VENDOR

RUN = f"{BANK}/payments/run-42"
POLICY = """\
[[rule]]
name = "large-wires-need-a-person"
when = 'node.kind == "tool" && node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
reason = "A wire above 1,000 needs an approval."
"""


def pay(bank, vendor):
    """A delegation and its reply, a refusal, an approval, the retry, and an erasure. Gives refs."""
    bank.set_policy(POLICY)
    with bank.run(RUN, actor="treasury-agent") as run:
        with run.step("prompt", "plan", fields={"question": "Pay Acme?"}) as plan:
            plan.output(answer="Oui, 5 000 €", scan=b"\x00\xff", doubt=float("inf"))
        order = run.delegate("screen", to=VENDOR, scope=["lookup-*"], fields={"payee": "Acme"})
        with vendor.accept(order.ref, actor="screener") as job:
            with job.step("tool", "lookup-payee", fields=job.request.fields) as lookup:
                lookup.output(hits=0)
            reply = job.reply(verdict="clear")
        run.receive(reply.ref)
        payment = {"amount": 5000, "account": "XX00 TEST 0000"}
        try:
            run.commit("tool", "wire", fields=payment)
        except fednode.Refused as refused:
            bank.approve(refused.refusal, actor="approver")
        with run.step("tool", "wire", fields=payment) as wire:
            wire.output(receipt="r-1")
    bank.erase(wire.ref, ["account"])
    return SimpleNamespace(plan=plan.ref, wire=wire.ref, reply=reply.ref, work=reply.lineage)
