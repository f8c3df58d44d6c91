"""Turns a command's target into the nodes to look at."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fednode.cli.options import reach
from fednode.cli.progress import progress
from fednode.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from fednode.proof.report import Report
    from fednode.report.view import View


def verified(file: Path, trust: Path, allow: list[str] | None, strict: bool) -> Report:
    from fednode.proof.verifier import verify

    with progress("Verifying"):
        return verify(file, trust=trust, allow=allow, strict=strict)


def check_no_demand(allow: list[str] | None, strict: bool) -> None:
    """What a peer answers is not verified, and these options must not suggest that it is."""
    if allow or strict:
        raise InvalidInput(
            "--allow and --strict say how a bundle is verified",
            remedy="Give a bundle and --trust MANIFEST, or leave them out.",
        )


def view_of(
    target: str,
    trust: Path | None,
    directory: Path,
    token: Path | None,
    allow: list[str] | None,
    strict: bool,
    *,
    outcomes: bool = False,
) -> View:
    """With `trust` the target is a bundle, and one that fails gives a view with no node.

    `outcomes` adds to a ref's ancestry the outcome of each step in it.
    """
    from fednode.report.view import View

    if trust is not None:
        report = verified(Path(target), trust, allow, strict)
        return View(report.nodes, report)
    from fednode.sdk.client.nearest_lineage import check_spelling

    check_no_demand(allow, strict)
    if not target.strip("/ "):
        raise InvalidInput("the target is empty", remedy="Give a run, a ref or a bundle.")
    if os.path.isfile(target):
        raise InvalidInput(
            f"{target} is a file, and a bundle is verified before it is read",
            remedy="Add --trust MANIFEST.",
        )
    with reach(directory, token) as peer, progress("Reading"):
        if is_ref(target):
            node = peer.get(peer.expand(target))
            nodes = [*peer.query(ancestors_of=node), node]
            if outcomes:
                held = {one.ref for one in nodes}
                ends = [one.outcome["ref"] for one in nodes if one.outcome]
                nodes += [peer.get(ref) for ref in ends if ref not in held]
        else:
            nodes = list(peer.query(target))
            if not nodes:
                check_spelling(peer, target)
    if not nodes:
        raise NotFound(
            f"this peer has no run under {target}",
            remedy="Capitals count. List its nodes with `fednode query`.",
        )
    return View(nodes)


def is_ref(target: str) -> bool:
    from fednode.graph.refs import ShortRef, is_meant_as_ref

    try:
        ShortRef.parse(target)
    except InvalidInput:
        return is_meant_as_ref(target)
    return True
