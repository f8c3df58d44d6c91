"""Commands for a log that has forked, lost entries or been restored from a backup."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, By, Directory, Json, Out, TokenFile, reach
from fednode.cli.output import answer, count
from fednode.errors import InvalidInput

app = HelpSection("Handle an incident")
forks = app.group("fork", "Export proof that a peer signed two histories (a split view).")

_MOST_SHOWN = 20
# By kind of row: its heading, which says what confirming does with it.
_REVIVED = {
    "token": "Tokens that may have been revoked since. Each is revoked unless you --keep it:",
    "grant": "Grants that may have been revoked since. Each is revoked unless you --keep it:",
    "policy": "The last policy that was set here. It may have been replaced or revoked since:",
    "approval": "Approvals that may have been spent since. Each waits with its run:",
    "queued": "Queued steps that may have run since. Each waits with its run:",
    "run": "Runs that may have gone on, or been closed. Each waits until you --release it:",
    "state": "Governed fields that may have changed since. Set again any that did:",
}


@app.command(epilog="Example: fednode recover --out recovery.txt -C bank")
def recover(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The draft manifest to write.")],
    unwitnessed: Annotated[
        bool, typer.Option("--unwitnessed", help="Continue even if a witness does not answer.")
    ] = False,
    declare_gap: Annotated[
        bool,
        typer.Option(
            "--declare-gap",
            help="Declare that entries were lost, even if this store seems to have them all.",
        ),
    ] = False,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Start a new log after a fork or a loss of data.

    It ends the current log for good, and drafts a manifest that starts the log's next generation
    with the entries that this store still has. The members must sign that draft.
    """
    from fednode.peer.admin.recovery import check_draft_path, draft_recovery
    from fednode.peer.directory import PeerDirectory, refuse_replicas

    refuse_replicas(
        directory,
        "is never recovered",
        "A replica that has lost or altered its log is rebuilt from the others.",
    )
    check_draft_path(out)
    with reach(directory, None) as peer:
        head, gap, manifest = peer.find_final_head(unwitnessed=unwitnessed, declare_gap=declare_gap)
    generation = draft_recovery(PeerDirectory.load(directory), head, out, manifest)
    answer(
        as_json,
        {"file": str(out), "generation": generation, "final_size": head.size, "gap": gap},
        f"Drafted {out}: {head.origin} ends at size {head.size:,}. Next: generation {generation}.",
        "This store lacks entries of the old log, so the new one will have a gap."
        if gap
        else "This store has all of the old log, so the new one will have no gap.",
        "Have the members, and this one, run `fednode federation sign` on it. Then join it.",
        "After that, run `fednode policy set FILE` and `fednode confirm`.",
    )


@app.command(epilog="Example: fednode confirm --keep 5f1c09ab33d2e671 --yes -C bank")
def confirm(
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="ID|REF", help="A token or a grant to keep. Repeatable."),
    ] = None,
    keep_all: Annotated[
        bool,
        typer.Option(
            "--keep-all", help="Keep every token and grant, except those named with --revoke."
        ),
    ] = False,
    revoke: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID|REF", help="With --keep-all: a token or a grant to revoke. Repeatable."
        ),
    ] = None,
    release: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LINEAGE", help="Let the runs under this lineage continue. Repeatable."
        ),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Confirm. Without it, nothing changes.")
    ] = False,
    by: By = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Review a restored or recovered peer, and let it serve again.

    A restore can bring back revoked tokens, spent approvals and erased values. With no option, this
    lists what to check. --yes confirms, and revokes every token and grant that you do not keep.
    """
    if (keep or keep_all or revoke or release) and not yes:
        raise InvalidInput("nothing was confirmed", remedy="Add --yes.")
    with reach(directory, None) as peer:
        found = peer.revived()
        if not (yes and found["because"]):
            if keep or revoke or release:
                raise InvalidInput(
                    f"{peer.partition} has nothing to confirm",
                    remedy="Use `fednode token revoke`, `fednode grant revoke` or "
                    "`fednode release`.",
                )
            answer(as_json, found, *_listing(found), *_policy_advice(found))
            return
        done = peer.confirm(
            keep=keep or (), keep_all=keep_all, revoke=revoke or (), release=release or (), by=by
        )
    answer(
        as_json,
        done,
        f"Confirmed, as {done['ref']}",
        f"Tokens and grants: {len(done['kept']):,} kept, {len(done['revoked']):,} revoked.",
        *_policy_advice(done),
    )


def _listing(found: dict[str, Any]) -> Iterator[str]:
    if not found["because"]:
        yield "There is nothing to confirm."
        return
    if found["frozen"]:
        yield "The peer is frozen, so run `fednode recover` before anything below."
    yield f"This peer serves no token, grant or other peer: {found['because']}."
    for kind, heading in _REVIVED.items():
        rows = [row for row in found["revived"] if row["kind"] == kind]
        # Each token and grant needs a decision of its own.
        shown = rows if kind in ("token", "grant") else rows[:_MOST_SHOWN]
        if rows:
            yield from ("", heading)
        yield from (f"  {row['id']}  {row['time']}  {row['about']}".rstrip() for row in shown)
        if rest := len(rows) - len(shown):
            yield f"  and {count(rest, 'other')}, which --json lists"
    yield ""
    yield "Values that were erased since are back, and this store cannot know which."
    yield "Erase them again, and then run `fednode confirm --yes`."


def _policy_advice(result: dict[str, Any]) -> Iterator[str]:
    if result["needs_policy"]:
        yield "Every step is refused until you run `fednode policy set FILE`."


@app.command(epilog="Example: fednode release bank.example/payments/run-42 -C bank")
def release(
    lineage: Annotated[
        str, typer.Argument(metavar="LINEAGE", help="A run, or a prefix of several.")
    ],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Let runs continue that began before a restore or a loss of data.

    The log may lack some of their steps, so first find out what they did.
    """
    with reach(directory, token) as peer:
        node = peer.release(lineage)
    answer(as_json, node.to_json(), f"Released {lineage}, as {node.ref}")


@forks.command("export", epilog="Example: fednode fork export vendor.example --out fork.fedproof")
def export_fork(
    partition: Annotated[
        str,
        typer.Argument(
            metavar="PARTITION", help="One that `fednode status` shows, or once showed, as forked."
        ),
    ],
    out: Out,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write the proof that a partition forked its log.

    Anyone with the manifest can check this proof of equivocation with `fednode verify`.
    """
    with reach(directory, token) as peer:
        peer.export_fork(partition, out=out)
    answer(as_json, {"file": str(out)}, f"Wrote {out}.")
