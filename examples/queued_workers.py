"""Steps are admitted now and run later. Three workers race for them, and each step runs once."""

from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

import fednode
from fednode.daemon.local import LocalFederation

BANK = "bank.example"
RUN = f"{BANK}/reports/1"
POLICY = """
[[rule]]
name = "reports-stay-inside"
when = 'node.name == "send-report"'
require = 'fields.to.endsWith("@bank.example")'
"""


def work(peer: fednode.Peer, worker: str) -> list[str]:
    sent = []
    while (claim := peer.claim_next(RUN, actor=worker)) is not None:
        with claim as task:
            sent.append(task.fields["to"])
            task.output(sent=True)
    return sent


def main(peer: fednode.Peer) -> None:
    peer.set_policy(POLICY)
    with peer.run(RUN, actor="planner") as run:
        for to in ["audit@bank.example", "press@news.example", "risk@bank.example"]:
            try:
                run.enqueue("tool", "send-report", {"to": to})
            except fednode.Refused:
                print(f"refused {to}")

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, peer, f"worker-{number}") for number in range(3)]
    for to in sorted(to for worker in workers for to in worker.result()):
        print(f"sent to {to}")
    print(f"still queued: {len(list(peer.query(RUN, pending='queued')))}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder, LocalFederation(folder, [BANK]) as peers:
        peers.start()
        with fednode.connect(peers[BANK]) as bank:
            main(bank)
