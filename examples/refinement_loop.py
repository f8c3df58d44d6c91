"""A draft is refined in a loop that a topology bounds, then approved, published and audited.

Starts two peers on loopback, in a temporary folder. The second only witnesses the first's log.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import fednode
from fednode.daemon.local import LocalFederation

PRESS, WITNESS = "press.example", "witness.example"
LINEAGE = f"{PRESS}/articles/1"
TOPOLOGY = {
    "nodes": ["draft", "review", "publish"],
    "parentEdges": {"draft": ["review"], "review": ["draft"], "publish": ["review"]},
    "terminalNode": "publish",
}
POLICY = """
[[rule]]
name = "publishing-needs-an-editor"
when = 'node.name == "publish"'
require = 'approved'
reason = "An editor approves what is published."
"""


def shorten(text: str) -> str:
    return text.replace("very ", "", 1)


def is_plain(text: str) -> bool:
    return "very" not in text


def publish(text: str) -> None:
    print(f"published: {text}")


def write(run: fednode.Run, editor: fednode.Peer) -> None:
    text = "Rates are very very low."
    text = run.call("prompt", "draft", shorten, {"text": text})
    try:
        run.call("tool", "publish", publish, {"text": text})
    except fednode.Refused as refused:
        print(f"refused: {refused.reason}")

    while not run.call("tool", "review", is_plain, {"text": text}):
        print(f"sent back: {text}")
        text = run.call("prompt", "draft", shorten, {"text": text})

    try:
        run.call("tool", "publish", publish, {"text": text})
    except fednode.Refused as refused:
        print(f"refused: {refused.reason}")
        for refusal in list(editor.waiting()):
            editor.approve(refusal)
        run.call("tool", "publish", publish, {"text": text})
    run.close()


def main(folder: Path) -> None:
    token, grant, bundle = folder / "editor.token", folder / "press.grant", folder / "run.fedproof"
    with LocalFederation(folder, [PRESS, WITNESS]) as peers:
        peers.start()
        manifest = peers[PRESS] / "federation.txt"
        with fednode.connect(peers[PRESS]) as press:
            press.set_policy(POLICY)
            press.create_token("approver", "editor", out=token)
            run = press.run(
                LINEAGE,
                actor="writer",
                topology=TOPOLOGY,
                gates={"publish": ["review"]},
                max_passes={"draft": 3},
            )
            with fednode.connect(token) as editor:
                write(run, editor)
            press.create_grant(LINEAGE, out=grant)
        fednode.fetch(LINEAGE, grants=[grant], trust=manifest, out=bundle)

    # Both peers have stopped. The auditor sees none of the drafts.
    report = fednode.verify(bundle, trust=manifest, expect=LINEAGE)
    print(f"audit: {report.verdict}, with {report.rechecked} decisions made again")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
