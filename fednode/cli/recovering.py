"""Commands for when a log has forked or lost entries."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, Out, TokenFile, group, reach
from fednode.cli.output import answer

app = group()
forks = group("Proofs that a partition has signed two histories.")
app.add_typer(forks, name="fork")


@forks.command("export", epilog="Example: fednode fork export vendor.example --out fork.fedproof")
def export_fork(
    partition: Annotated[
        str,
        typer.Argument(
            metavar="PARTITION", help="One that status shows, or once showed, as forked."
        ),
    ],
    out: Out,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write the fork proof as a file, which `fednode verify` checks alone."""
    with reach(directory, token) as peer:
        peer.export_fork(partition, out=out)
    answer(as_json, {"file": str(out)}, f"Wrote {out}.")


@app.command(epilog="Example: fednode recover --out recovery.txt -C bank")
def recover(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The draft manifest to write.")],
    unwitnessed: Annotated[
        bool, typer.Option("--unwitnessed", help="Go ahead even if a witness does not answer.")
    ] = False,
    declare_gap: Annotated[
        bool, typer.Option("--declare-gap", help="Admit that entries were lost, whatever is held.")
    ] = False,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """End this log, and draft the manifest version that starts its next generation."""
    from fednode.daemon.directory import PeerDirectory
    from fednode.daemon.recovery import check_draft_path, draft_recovery

    check_draft_path(out)
    with reach(directory, None) as peer:
        head, gap, manifest = peer.find_final_head(unwitnessed=unwitnessed, declare_gap=declare_gap)
    generation = draft_recovery(PeerDirectory.load(directory), head, out, manifest)
    answer(
        as_json,
        {"file": str(out), "generation": generation, "final_size": head.size, "gap": gap},
        f"Drafted {out}: {head.origin} ends at size {head.size:,}. Next: generation {generation}.",
        "This store lacks entries of the old log, so the new one will have a gap. Policies and "
        "revocations may be among them: check `status`, `grant list` and `token list`."
        if gap
        else "This store holds all of the old log, so the new one will have no gap.",
        "Have the members, and this one, run `fednode federation sign` on it. Then join it.",
    )


@app.command(epilog="Example: fednode release bank.example/payments/run-42 -C bank")
def release(
    lineage: Annotated[str, typer.Argument(metavar="LINEAGE", help="A run, or a prefix of runs.")],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Let runs that began before a gap carry on, once you know what they did in it."""
    with reach(directory, token) as peer:
        node = peer.release(lineage)
    answer(as_json, node.to_json(), f"Released {lineage}, as {node.ref}")
