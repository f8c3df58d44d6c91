"""Made the files beside it. From the checkout: python -m tests.released.1.make

Running it replaces them, so it is never the cure for a failing test: see README.md.
"""

import json
import shutil
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import fednode
from fednode.daemon.local import LocalFederation
from tests.released.story import RUN, pay
from tests.support.peers import BANK, VENDOR, cli, configure
from tests.support.sites import NEVER

HERE = Path(__file__).parent
OBJECT_THRESHOLD = 4096


def record(bank, vendor, out):
    with bank.run(f"{BANK}/archive/run-1", actor="clerk") as old:
        old.commit("tool", "file", fields={"memo": "kept in a pack"})
        old.close()
    bank.compact(datetime.now(UTC))
    refs = pay(bank, vendor)
    scans = bank.run(f"{BANK}/scans/run-1", actor="clerk")
    scans.commit("tool", "scan", fields={"page": bytes(range(256)) * 20})
    scans.mutate("limit", 1000)
    assert vendor.anchor().witnessed
    bank.disclose(RUN, out=out / "run.fedproof", reveal_all=True, withhold=["question"])
    (out / "anchor.txt").write_bytes(bank.anchor().note)
    return refs


def remove_vendor(peers):
    """Leaves the bank with nobody to call, so that opening it needs no port."""
    draft, at_bank = peers.root / "next.txt", ("-C", peers[BANK])
    cli("federation", "create", draft, "--remove", VENDOR, "--from", peers.manifest, *at_bank)
    for prefix in (BANK, VENDOR):
        cli("federation", "sign", draft, "-C", peers[prefix])
    peers.stop(VENDOR)
    cli("federation", "join", draft, *at_bank)


def main(root):
    out = root / "out"
    out.mkdir()
    with LocalFederation(root, [BANK, VENDOR], {VENDOR: "sha3-512"}) as peers:
        configure(peers[BANK], object_threshold=OBJECT_THRESHOLD)
        peers.start(anchor_every=NEVER)
        with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            refs = record(bank, vendor, out)
            remove_vendor(peers)
            rows = [node.to_json() for node in (*bank.query(), bank.get(refs.reply))]
    (out / "nodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shutil.copy(peers.manifest, out)
    passing = shutil.ignore_patterns("serve.log", "*.token", "*lock")
    shutil.copytree(peers[BANK], out / "peer", ignore=passing)
    shutil.rmtree(HERE / "peer", ignore_errors=True)
    shutil.copytree(out, HERE, dirs_exist_ok=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
