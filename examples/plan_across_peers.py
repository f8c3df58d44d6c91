"""A plan fans out to two peers, is verified, waits for a person, publishes, and is audited.

Starts two peers on loopback, in a temporary folder.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import fednode
from fednode.daemon.local import LocalFederation

BANK, VENDOR = "bank.example", "vendor.example"
RUN = f"{BANK}/reports/1"
PLAN = {
    "schema": "szl.governed-graph/v1",
    "graph_id": "payee-report",
    "goal": "Publish a checked report on a payee.",
    "external_inputs": ["payee"],
    "nodes": [
        {"id": "history", "role": "worker", "consumes": ["payee"], "produces": ["disputes"]},
        {"id": "screen", "role": "worker", "consumes": ["payee"], "produces": ["hits"]},
        {
            "id": "merge",
            "role": "reducer",
            "depends_on": ["history", "screen"],
            "consumes": ["disputes", "hits"],
            "produces": ["report"],
        },
        {
            "id": "check",
            "role": "verifier",
            "depends_on": ["merge"],
            "verifier_for": ["merge"],
            "fresh_context": True,
            "consumes": ["report"],
            "produces": ["verdict"],
        },
        {
            "id": "publish",
            "role": "publisher",
            "depends_on": ["check"],
            "consumes": ["verdict"],
            "side_effecting": True,
            "authority": "HUMAN",
        },
    ],
    "anchors": [
        {"id": "sign-off", "type": "human", "nodes": ["publish"]},
        {"id": "filed", "type": "receipt", "nodes": ["publish"]},
    ],
}


def screen(vendor: fednode.Peer, order: str) -> str:
    with vendor.accept(order, actor="screener") as job:
        with job.step("tool", "lookup-payee", job.request.fields) as lookup:
            lookup.output(hits=0)
        return job.reply(hits=0).ref


def check(inputs: dict) -> dict:
    return {"verdict": "flagged" if any(inputs["report"].values()) else "clear"}


def publish(inputs: dict) -> None:
    print(f"published: {inputs['verdict']}")


def main(folder: Path) -> None:
    grants, bundle = [folder / "bank.grant", folder / "vendor.grant"], folder / "run.fedproof"

    with LocalFederation(folder, [BANK, VENDOR]) as peers:
        peers.start()
        manifest = peers[BANK] / "federation.txt"
        with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            work = {
                "history": lambda _: {"disputes": 0},
                "screen": fednode.Work(partial(screen, vendor), to=VENDOR, scope=["lookup-*"]),
                "merge": lambda inputs: {"report": inputs},
                "check": fednode.Work(check, actor="checker"),
                "publish": publish,
            }
            runner = fednode.PlanRunner(
                bank, RUN, PLAN, work, inputs={"payee": "Acme"}, actor="analyst"
            )
            for node, refusal in runner.run().waiting.items():
                print(f"{node} waits for a person")
                bank.approve(refusal, actor="editor")
            print(f"evidence owed: {runner.run().owed}")
            receipt = runner.record_evidence("publish", "filed", actor="registrar")
            end = bank.run(RUN, parents=[receipt]).close()

            # The auditor sees the plan, and none of the artifacts.
            bank.create_grant(RUN, reveal=["plan", "options"], out=grants[0])
            vendor.create_grant(f"{VENDOR}/delegated", out=grants[1])
        fednode.fetch(RUN, end.ref, grants=grants, trust=manifest, out=bundle)

    # Both peers have stopped.
    report = fednode.verify(bundle, trust=manifest, expect=end.ref)
    print(f"audit: {report.verdict}, {report.rechecked} decisions made again")
    for node, state in fednode.PlanStatus.of(report.nodes, RUN).states.items():
        print(f"{node}: {state}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
