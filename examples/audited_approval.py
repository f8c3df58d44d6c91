"""A payment that rests on a vendor's answer waits for a person, and an auditor checks it offline.

Starts two peers on loopback, in a temporary folder.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import fednode
from fednode.daemon.local import LocalFederation

BANK, VENDOR = "bank.example", "vendor.example"
POLICY = """
[[rule]]
name = "vendor-output-needs-a-person"
when = 'node.name == "pay" && "from:vendor.example" in labels'
require = 'approved'
reason = "A payment that descends from the vendor's output needs an approval."
"""


def screen(vendor: fednode.Peer, order: str) -> str:
    with vendor.accept(order, actor="screener") as job:
        with job.step("tool", "lookup-payee", job.request.fields) as lookup:
            lookup.output(hits=0)
        return job.reply(verdict="clear").ref


def pay(run: fednode.Run) -> str:
    with run.step("tool", "pay", {"amount": 25_000, "account": "DE89 3704"}) as payment:
        print("paid 25,000")
        payment.output(receipt="TX-1")
    return payment.ref


def approve_what_waits(token: Path) -> None:
    with fednode.connect(token) as treasurer:
        for refusal in list(treasurer.waiting()):
            treasurer.approve(refusal)
            print(f"the treasurer approved {refusal.name}")


def main(folder: Path) -> None:
    agent_token, approver_token = folder / "agent.token", folder / "approver.token"
    grants, bundle = [folder / "bank.grant", folder / "vendor.grant"], folder / "pay.fedproof"

    with LocalFederation(folder, [BANK, VENDOR]) as peers:
        peers.start()
        manifest = peers[BANK] / "federation.txt"
        with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            bank.set_policy(POLICY)
            bank.create_token("agent", "treasury-agent", out=agent_token)
            bank.create_token("approver", "treasurer", out=approver_token)

            with fednode.connect(agent_token) as agent, agent.run(f"{BANK}/payments/1") as run:
                order = run.delegate(
                    "screen", to=VENDOR, scope=["lookup-*"], fields={"payee": "Acme"}
                )
                run.receive(screen(vendor, order.ref))
                try:
                    payment = pay(run)
                except fednode.Refused as refused:
                    print(f"refused: {refused.reason}")
                    approve_what_waits(approver_token)
                    payment = pay(run)

            bank.create_grant(f"{BANK}/payments", reveal=["amount"], out=grants[0])
            vendor.create_grant(f"{VENDOR}/delegated", reveal=["verdict"], out=grants[1])
        fednode.fetch(payment, grants=grants, trust=manifest, out=bundle)

    # Both peers have stopped.
    report = fednode.verify(bundle, trust=manifest, expect=payment)
    print(f"audit: {report.verdict}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
