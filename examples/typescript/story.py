"""Starts two peers, the vendor and the bank's agent, and plays the treasurer and the auditor.

Run it with `make example`. The auditor's two files are left in the folder fednode-example.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

from vendor import server_for

import fednode
from fednode.daemon.local import LocalFederation

HERE, OUT = Path(__file__).resolve().parent, Path("fednode-example")
BANK, VENDOR = "bank.example", "vendor.example"
RUN = f"{BANK}/screening/run-1"


def run_agent(bank: fednode.Peer, token: Path, vendor_port: int) -> None:
    command = ["node", "build/agent.js", str(token), RUN, f"http://127.0.0.1:{vendor_port}"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(command, cwd=HERE, env={**os.environ, "PATH": path}) as agent:
        while agent.poll() is None:
            for refusal in bank.waiting(RUN):
                print(f"peer: refused {refusal.name}. {fednode.Refused(refusal).reason}")
                print("treasurer: approves", flush=True)
                bank.approve(refusal, actor="treasurer")
            time.sleep(0.1)
    if agent.returncode:
        sys.exit("The agent failed.")


def main(folder: Path) -> None:
    token, grants = folder / "agent.token", [folder / "bank.grant", folder / "vendor.grant"]
    bundle, trust = OUT / "run.fedproof", OUT / "federation.txt"
    OUT.mkdir(exist_ok=True)
    with LocalFederation(folder, [BANK, VENDOR]) as peers:
        peers.start()
        shutil.copy(peers.manifest, trust)
        with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            bank.set_policy((HERE / "policy.toml").read_text())
            bank.create_token("agent", "clerk", lineage=RUN, out=token)
            server = server_for(vendor)
            Thread(target=server.serve_forever, daemon=True).start()
            run_agent(bank, token, server.server_port)
            # The auditor sees what the rules read, and not what the file holds.
            bank.create_grant(RUN, reveal=["path", "verdict"], out=grants[0])
            vendor.create_grant(f"{VENDOR}/delegated", reveal=["verdict"], out=grants[1])
        fednode.fetch(RUN, grants=grants, trust=trust, out=bundle)

    report = fednode.verify(bundle, trust=trust, expect=RUN, strict=True)
    partitions = " and ".join(sorted({node.partition for node in report.nodes}))
    print(f"auditor: {report.verdict}, across {partitions}")
    print(f"Check it yourself: fednode verify {bundle} --trust {trust} --expect {RUN} --strict")
    sys.exit(report.verdict != "verified")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
