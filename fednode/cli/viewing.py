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


def verified(file: Path, trust: Path) -> Report:
    from fednode.proof.verifier import verify

    with progress("Verifying"):
        return verify(file, trust=trust)


def view_of(target: str, trust: Path | None, directory: Path, token: Path | None) -> View:
    """With `trust` the target is a bundle, and one that fails gives a view with no node."""
    from fednode.report.view import View

    if trust is not None:
        report = verified(Path(target), trust)
        return View(report.nodes, report)
    if not target.strip("/ "):
        raise InvalidInput("the target is empty", remedy="Give a run, a ref or a bundle.")
    if os.path.isfile(target):
        raise InvalidInput(
            f"{target} is a file, and a bundle is verified before it is read",
            remedy="Add --trust MANIFEST.",
        )
    with reach(directory, token) as peer, progress("Reading"):
        if _is_ref(target):
            node = peer.get(peer.expand(target))
            nodes = [*peer.query(ancestors_of=node), node]
        else:
            nodes = list(peer.query(target))
    if not nodes:
        raise NotFound(
            f"this peer has no run under {target}", remedy="List its nodes with `fednode query`."
        )
    return View(nodes)


def _is_ref(target: str) -> bool:
    from fednode.graph.refs import ShortRef, is_meant_as_ref

    try:
        ShortRef.parse(target)
    except InvalidInput:
        return is_meant_as_ref(target)
    return True
