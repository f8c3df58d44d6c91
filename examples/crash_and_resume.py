"""An agent dies just after it pays. Run again, it finishes the job and does not pay twice."""

import multiprocessing
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import fednode
from fednode.daemon.local import LocalFederation

BANK = "bank.example"
RUN = f"{BANK}/payments/1"


def agent(directory: Path, crash: bool) -> None:
    with fednode.open(directory) as peer, peer.run(RUN, actor="treasury-agent") as run:

        @run.recorded("prompt")
        def plan(invoice: str) -> int:
            print(f"planned {invoice}", flush=True)
            return 900

        @run.recorded("tool")
        def pay(amount: int) -> str:
            print(f"paid {amount}", flush=True)
            if crash:
                os._exit(1)  # The money has gone, and no outcome says so.
            return "TX-1"

        @run.recorded("tool")
        def notify(receipt: str) -> None:
            print(f"sent receipt {receipt}")

        notify(pay(plan("INV-7")))


def main(directory: Path) -> None:
    first = multiprocessing.Process(target=agent, args=(directory, True))
    first.start()
    first.join()
    print(f"the agent died with exit code {first.exitcode}")

    try:
        agent(directory, crash=False)
    except fednode.InDoubt:
        # An operator finds the payment on the bank statement, and says so.
        with fednode.open(directory) as peer:
            for step in list(peer.query(RUN, kind="tool")):
                if step.outcome is None:
                    print(f"in doubt: {step.name}")
                    peer.resolve(step, "ok", {"result": "TX-1"})

    agent(directory, crash=False)


if __name__ == "__main__":
    with TemporaryDirectory() as folder, LocalFederation(folder, [BANK]) as peers:
        main(peers[BANK])
