"""Commands that write files for other tools."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, Out, Trust, group, reach
from fednode.cli.output import answer
from fednode.errors import NotAnchored

app = group()
exports = group("Files in the formats of other tools.")
app.add_typer(exports, name="export")


@exports.command("proof", epilog="Example: fednode export proof REF --out wire.tlog-proof -C bank")
def export_proof(
    ref: Annotated[str, typer.Argument(metavar="REF", help="A node of this peer.")],
    out: Out,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Write a node's C2SP tlog-proof. Anchors first, if no anchor with a quorum covers it."""
    from fednode.files import write_file
    from fednode.graph.refs import Ref
    from fednode.peer.directory import PeerDirectory
    from fednode.peer.stored_log import stored_log
    from fednode.tlog.checkpoint import Checkpoint

    node, local = Ref.parse(ref), PeerDirectory.load(directory)
    try:
        with stored_log(local) as stored:
            proof = stored.proof(node)
    except NotAnchored:
        with reach(directory, None) as peer:
            peer.anchor()
        with stored_log(local) as stored:
            proof = stored.proof(node)
    write_file(out, proof.to_bytes())
    head = Checkpoint.parse(proof.note.text)
    answer(
        as_json,
        {"file": str(out), "origin": head.origin, "size": head.size, "index": proof.index},
        f"Wrote {out}: entry {proof.index:,} of {head.origin} at size {head.size:,}.",
    )


@exports.command(
    "quorum", epilog="Example: fednode export quorum --trust federation.txt bank.example"
)
def export_quorum(
    partition: Annotated[str, typer.Argument(metavar="PARTITION", help="The log's owner.")],
    trust: Trust,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Write it here, not to stdout.")
    ] = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Print a partition's log key, witnesses and quorum as a C2SP tlog-policy."""
    from fednode.files import write_file
    from fednode.trust.federation import Federation
    from fednode.trust.quorum_policy import quorum_policy

    policy = quorum_policy(Federation.read(trust), partition).to_bytes()
    if out is None:
        answer(as_json, {"policy": policy.decode()}, *policy.decode().splitlines())
    else:
        write_file(out, policy)
        answer(as_json, {"policy": policy.decode(), "file": str(out)}, f"Wrote {out}.")
