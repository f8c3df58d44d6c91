"""Users' programs, written against the first release's docs. Every version runs this one file.

`python programs.py FUNCTION ARGUMENT...` prints the function's result as JSON.
"""

import asyncio
import json
import sys
from contextlib import suppress

import fednode

POLICY = """\
[[rule]]
name = "large-wires-need-a-person"
when = 'node.kind == "tool" && node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
reason = "A wire above 1,000 needs an approval."
"""
PAYMENT = {"amount": 5000, "account": "XX00 TEST 0000"}


def loaded():
    """The file of each module that the command line and the SDK load."""
    import fednode.cli.main
    import fednode.sdk.peer  # noqa: F401

    return [one.__file__ for name, one in sys.modules.items() if name.split(".")[0] == "fednode"]


def set_policy(peer):
    with fednode.connect(peer) as connected:
        return connected.set_policy(POLICY).ref


def pay(peer, lineage):
    """Refused until it is approved. Running it again repeats no step."""
    with fednode.connect(peer) as bank, bank.run(lineage, actor="agent") as run:
        plan = run.commit("prompt", "plan", fields={"question": "Payer 5 000 €?", "scan": b"\0"})
        try:
            with run.step("tool", "wire", fields=PAYMENT) as wire:
                wire.output(receipt="r-1")
        except fednode.Refused as refused:
            return {"plan": plan.ref, "refusal": refused.refusal.ref, "rules": refused.rules}
        return {"plan": plan.ref, "wire": wire.ref}


def chat(peer, lineage):
    """Whether each turn's history reads back as it was given."""
    said = [f"Message {number}. " * 100 for number in range(6)]
    given = [{"messages": said[:turn], "raw": "".join(said[:turn]).encode()} for turn in range(6)]
    with fednode.connect(peer) as bank, bank.run(lineage, actor="agent") as run:
        nodes = [run.commit("prompt", "ask", fields=fields) for fields in given]
        return [bank.get(node.ref).fields for node in nodes] == given


def research(directory, lineage):
    """Its label reaches one step by the first release's own tracking, and misses the wire."""
    ran = []

    def step(name, **fields):
        labels = ["web"] * (name == "browse")
        return run.call("tool", name, lambda **_: ran.append(name), fields, labels=labels)

    async def in_task(name, **fields):
        async def work():
            return step(name, **fields)

        return await asyncio.create_task(work())

    async def main():
        await in_task("browse")
        with suppress(fednode.Refused):
            await in_task("wire", amount=5000)

    with fednode.open(directory) as bank, bank.run(lineage, actor="agent") as run:
        bank.set_policy(POLICY)
        step("plan")
        asyncio.run(main())
        step("note")
        for refusal in bank.waiting(lineage):
            bank.approve(refusal, actor="treasurer")
        later = fednode.Proposal("tool", lineage, "later", key=f"later {len(ran)}")
        return {"ran": ran, "labels": bank.commit(later).envelope.labels}


def approve(peer, lineage):
    with fednode.connect(peer) as bank:
        return [bank.approve(refusal).ref for refusal in bank.waiting(lineage)]


def rows(peer, lineage=None):
    with fednode.connect(peer) as connected:
        return [node.to_json() for node in connected.query(lineage)]


def disclose(peer, target, out):
    with fednode.connect(peer) as bank:
        return bank.disclose(target, out=out, reveal_all=True, withhold=["account"]).withheld


def fetch(target, grant, trust, out):
    report = fednode.fetch(target, grants=[grant], trust=trust, out=out).report
    return report.to_json()


def erase(peer, ref, field):
    with fednode.connect(peer) as bank:
        return len(bank.erase(ref, [field]).records)


def ask(peer, lineage, to):
    with fednode.connect(peer) as asking, asking.run(lineage, actor="agent") as run:
        return run.delegate("screen", to=to, scope=["lookup-*"], fields={"payee": "Acme"}).ref


def answer(peer, order):
    with fednode.connect(peer) as delegate, delegate.accept(order, actor="screener") as job:
        with job.step("tool", "lookup-payee", fields=job.request.fields) as lookup:
            lookup.output(hits=0)
        reply = job.reply(verdict="clear")
        return {"reply": reply.ref, "lineage": reply.lineage}


def receive(peer, lineage, to, reply):
    with fednode.connect(peer) as asking, asking.run(lineage, actor="agent") as run:
        run.delegate("screen", to=to, scope=["lookup-*"], fields={"payee": "Acme"})
        fields = run.receive(reply).fields
        with run.step("tool", "wire", fields={"amount": 900}) as wire:
            wire.output(receipt="r-2")
        return fields


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
