"""Commands that check, copy and move a store."""

from __future__ import annotations

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, Directory, Json, TokenFile, reach
from fednode.cli.output import EXIT_INVALID, answer, count, warn
from fednode.cli.progress import progress
from fednode.cli.signals import unwind_on_signals

if TYPE_CHECKING:
    from fednode.partition.fsck.report import FsckReport

app = HelpSection("Look after the store")


@app.command(epilog="Example: fednode fsck -C bank")
def fsck(
    skip_objects: Annotated[
        bool,
        typer.Option(
            "--skip-objects", help="Do not read the fields kept in object storage or cold storage."
        ),
    ] = False,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Check the store for corruption.

    It recomputes the hashes and indexes, and names the first bad node. The peer may be running.
    Exits 1 if it finds damage.
    """
    from fednode.partition.fsck.report import FsckReport
    from fednode.peer.admin.fsck import fsck as check
    from fednode.peer.directory import PeerDirectory

    with progress("Checking"):
        found = check(PeerDirectory.load(directory), FsckReport(), objects=not skip_objects)
    result = {
        **_log_json(found),
        "clean": not found.problems,
        "problems": list(map(asdict, found.problems)),
    }
    result["unfinished"] = found.unfinished
    if found.unfinished:
        warn("An erasure or a compaction has not yet destroyed its old bytes. Run it again.")
    if not found.problems:
        unread = ", without reading objects" if skip_objects else ""
        answer(as_json, result, f"clean: {_log_in_words(found)}{unread}")
        return
    lines = [f"damaged: {count(len(found.problems), 'problem')}, the first on top"]
    for problem in found.problems:
        where = [f"entry {problem.index}"] * (problem.index is not None) + [problem.ref or ""]
        lines.append("  " + ": ".join(filter(None, [" ".join(where).strip(), problem.message])))
    answer(as_json, result, *lines)
    raise typer.Exit(EXIT_INVALID)


@app.command(epilog="Example: fednode backup --out backups/bank-2027-01-31 -C bank")
def backup(
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The directory to create.")],
    no_keys: Annotated[
        bool,
        typer.Option(
            "--no-keys", help="Leave out the private keys, and any passwords in the settings."
        ),
    ] = False,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Back up the whole peer to a new directory.

    The copy has the store, the keys and all that is in object or cold storage. The peer may be
    running.
    """
    from fednode.partition.fsck.report import FsckReport
    from fednode.peer.admin.backup import back_up
    from fednode.peer.directory import PeerDirectory, refuse_replicas

    refuse_replicas(
        directory, "has no backup", "A replica whose disk is lost is rebuilt from the others."
    )
    # A part of a backup contains keys, and values that no erasure would reach.
    unwind_on_signals()
    with progress("Copying"):
        back_up(PeerDirectory.load(directory), out, found := FsckReport(), keys=not no_keys)
    contents = "field values" if no_keys else "private keys and field values"
    answer(
        as_json,
        {**_log_json(found), "backup": str(out)},
        f"Wrote {out}: {_log_in_words(found)}. It contains {contents}.",
    )


@app.command(
    epilog="Example: fednode migrate --to postgresql://fednode@db.bank.example/bank -C bank"
)
def migrate(
    to: Annotated[
        str,
        typer.Option(
            "--to",
            "--store",
            metavar="URL",
            help="The new store: postgresql://... or sqlite://PATH.",
        ),
    ],
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Move the store between SQLite and PostgreSQL.

    Stop the peer first. The log and its proofs do not change.
    """
    from fednode.partition.fsck.report import FsckReport
    from fednode.peer.admin.migrate import migrate as move
    from fednode.peer.directory import PeerDirectory, refuse_replicas

    refuse_replicas(
        directory,
        "keeps its store in SQLite",
        "To move a replica to another machine, use `fednode replicas replace`.",
    )
    with progress("Moving"):
        move(PeerDirectory.load(directory), to, found := FsckReport())
    answer(
        as_json,
        _log_json(found),
        f"Moved {_log_in_words(found)}. fednode.toml names the new store.",
        "The old one no longer opens. Delete it: `fednode erase` cannot reach the values in it.",
    )
    if os.environ.get("FEDNODE_STORE"):
        warn("FEDNODE_STORE still names the old store. Change it too.")


@app.command(epilog="Example: fednode compact --older-than 90d -C bank")
def compact(
    older_than: Annotated[
        str, typer.Option(metavar="AGE|TIME", help="An age or a time, as in 90d or 2026-03-01.")
    ],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Archive the fields of old nodes in cold storage.

    Their headers and proofs stay in the database, and the fields can still be read.
    """
    with reach(directory, token) as peer, progress("Compacting"):
        moved = peer.compact(older_than)
    what = f"{count(moved['nodes'], 'node')} ({moved['bytes']:,} bytes)"
    answer(as_json, moved, f"Moved the fields of {what} to cold storage.")


def _log_json(found: FsckReport) -> dict[str, object]:
    return {"size": found.nodes, "root": found.root.hex()}


def _log_in_words(found: FsckReport) -> str:
    return f"{count(found.nodes, 'node')}, with the root {found.root.hex()}"
