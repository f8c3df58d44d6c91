"""Commands that list, draw, explain and export what was recorded."""

from __future__ import annotations

import os
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fednode.cli.bundle_limits import Limit, confined
from fednode.cli.following import following
from fednode.cli.help import HelpSection
from fednode.cli.options import (
    HERE,
    Bundle,
    BundleTrust,
    Directory,
    IgnoredDirectory,
    Json,
    Out,
    TokenFile,
    Trust,
    reach,
)
from fednode.cli.output import (
    answer,
    conclude,
    count,
    emit,
    emit_node,
    node_line,
    report_lines,
    say,
    warn,
)
from fednode.cli.progress import progress
from fednode.cli.verify_options import Allow, Strict
from fednode.errors import InvalidInput, NotAnchored, NotFound

if TYPE_CHECKING:
    from fednode.graph.node import Node
    from fednode.proof.verification_report import Report
    from fednode.report.graph_view import GraphView

app = HelpSection("Read")
exports = app.group("export", "Write graphs, tables and proofs for other tools.")

Since = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="From this time on: 2026-03-01, 2026-03-01T14:30Z, or 2h for two hours ago.",
    ),
]
Until = Annotated[
    str | None, typer.Option(metavar="TIME", help="Up to this time. A date means its end, in UTC.")
]
Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="A lineage, a ref for that node and all that led to it, or a bundle file.",
    ),
]
_CHECKS = ("verdict", "as_of", "findings", "not_checked", "allowed")


@app.command(epilog="Example: fednode query --lineage bank.example/payments --kind refusal")
def query(
    lineage: Annotated[
        str | None, typer.Option(metavar="LINEAGE", help="Only the runs under this lineage.")
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="Only nodes of this kind, such as tool or refusal."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only nodes of this name, such as a tool's.")
    ] = None,
    actor: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only nodes by this actor.")
    ] = None,
    zone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Only nodes in this trust zone.")
    ] = None,
    since: Since = None,
    until: Until = None,
    at: Annotated[
        int | None,
        typer.Option(metavar="SIZE", help="Answer as of when the log had this many entries."),
    ] = None,
    ancestors: Annotated[
        str | None, typer.Option(metavar="REF", help="Only the nodes that led to this one.")
    ] = None,
    descendants: Annotated[
        str | None, typer.Option(metavar="REF", help="Only the nodes that this one led to.")
    ] = None,
    queued: Annotated[
        bool, typer.Option("--queued", help="Only queued steps that wait for a worker.")
    ] = False,
    overdue: Annotated[
        bool,
        typer.Option(
            "--overdue", help="Only queued steps that have waited longer than `claim_within`."
        ),
    ] = False,
    running: Annotated[
        bool,
        typer.Option(
            "--running", help="Only queued steps that a worker has claimed and not finished."
        ),
    ] = False,
    headers_only: Annotated[
        bool,
        typer.Option(
            "--headers-only", help="With --json: leave out the fields, so cold storage is not read."
        ),
    ] = False,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow",
            help="Then print each new node as it commits, until Ctrl-C. The peer must be running.",
        ),
    ] = False,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Search the log, and list the nodes that match every filter.

    The oldest come first.
    """
    from fednode.sdk.client.nearest_lineage import check_spelling, probably_meant

    if running and (queued or overdue):
        raise InvalidInput(
            "--running cannot be combined with --queued or --overdue",
            remedy="Run one query for each.",
        )
    pending = "running" if running else "overdue" if overdue else "queued" if queued else None
    if follow:
        _check_may_follow({"until": until, "at": at, "ancestors": ancestors}, pending)
    found = False
    with (following if follow else reach)(directory, token) as peer:
        filters: dict[str, Any] = {"kind": kind, "name": name, "actor": actor, "zone": zone}
        filters |= {
            "since": since,
            "descendants_of": descendants and peer.expand(descendants),
            "headers_only": headers_only or not as_json,
        }
        if follow:
            nodes = peer.follow(lineage, **filters)
            # Only a warning: the run may be about to begin.
            if meant := probably_meant(peer, lineage):
                warn(f"No run is under {lineage} yet. Did you mean {meant}?")
        else:
            start = ancestors and peer.expand(ancestors)
            nodes = peer.query(
                lineage, until=until, at=at, ancestors_of=start, pending=pending, **filters
            )
        for node in nodes:
            found = True
            _print_node(node, as_json, flush=follow)
        if not found:
            check_spelling(peer, lineage)
            exact = " Lineages and zones are case-sensitive." if lineage or zone else ""
            whole = " A name or an actor must match exactly." if name or actor else ""
            utc = " A time with no offset is UTC." if since or until else ""
            if not as_json:
                warn(f"No node of {peer.partition} matches.{exact}{whole}{utc}")


def _check_may_follow(ends: dict[str, object], pending: str | None) -> None:
    if option := pending or next((name for name, given in ends.items() if given is not None), None):
        why = "lists what is so only now" if pending else "selects only from the past"
        raise InvalidInput(
            f"--follow cannot be combined with --{option}, which {why}",
            remedy="Leave out one of them.",
        )


def _print_node(node: Node, as_json: bool, *, flush: bool) -> None:
    if as_json:
        emit_node(node)
    else:
        say(node_line(node))
    if flush:
        sys.stdout.flush()


@app.command(epilog="Example: fednode runs bank.example/payments --since 7d -C bank")
def runs(
    lineage: Annotated[
        str | None, typer.Argument(metavar="LINEAGE", help="Only the runs under this lineage.")
    ] = None,
    since: Since = None,
    until: Until = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """List the runs, with their size and times.

    This list is not a proof. For one that an auditor can verify, use `fednode disclose --runs`.
    """
    from fednode.graph.names import is_reserved
    from fednode.graph.times import format_time
    from fednode.sdk.client.nearest_lineage import check_spelling

    nodes: Counter[str] = Counter()
    observed: Counter[str] = Counter()
    firsts: dict[str, int] = {}
    lasts: dict[str, int] = {}
    with reach(directory, token) as peer, progress("Reading"):
        for node in peer.query(lineage, since=since, until=until, headers_only=True):
            if is_reserved(lineage or "") or not is_reserved(node.lineage):
                nodes[node.lineage] += 1
                observed[node.lineage] += node.observed
                firsts.setdefault(node.lineage, node.header.core.time)
                lasts[node.lineage] = node.header.core.time
        if not nodes:
            check_spelling(peer, lineage)
    for run, number in nodes.items():
        first, last = format_time(firsts[run]), format_time(lasts[run])
        row = {"lineage": run, "nodes": number, "first": first, "last": last}
        size = count(number, "node")
        if observed[run]:
            row["observed"] = observed[run]
            size += f" ({observed[run]:,} observed)"
        answer(as_json, row, f"{run}  {size}  {first}  {last}")
    if not nodes and not as_json:
        warn("No run matches. A time with no offset is UTC.")


@app.command(epilog="Example: fednode get bank.example@sha256:5f1c... -C bank")
def get(
    ref: Annotated[
        str, typer.Argument(metavar="REF", help="The node's ref, or the first digits of its hash.")
    ],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Print one node, with its fields."""
    import json

    with reach(directory, token) as peer:
        node = peer.get(peer.expand(ref))
    if as_json:
        emit_node(node)
        return
    for line in json.dumps(node.to_json(), indent=2, ensure_ascii=False).split("\n"):
        say(line)


@app.command(epilog="Example: fednode show decision.fedproof --trust federation.txt")
@confined
def show(
    target: Target,
    trust: BundleTrust = None,
    allow: Allow = None,
    strict: Strict = False,
    ascii_only: Annotated[
        bool, typer.Option("--ascii", help="Draw with ASCII characters only.")
    ] = False,
    _limit: Limit = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Draw a run or a bundle as a graph (DAG) in the terminal.

    A bundle needs --trust. It is verified first, and the exit code is that of `fednode verify`.
    """
    from fednode.report.terminal_graph import GLYPHS, draw

    view = _view_of(target, trust, directory, token, allow, strict)
    if view.report is not None and (as_json or not view.nodes):
        conclude(view.report, as_json)
    if as_json:
        emit({"nodes": list(view.rows.values())})
        return
    encoding = "ascii" if ascii_only else sys.stdout.encoding
    colour = sys.stdout.isatty() and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb"
    if view.report is not None:
        for line in (*report_lines(view.report), ""):
            say(line.encode(encoding, "backslashreplace").decode(encoding))
    has_glyphs = GLYPHS.encode(encoding, "replace").decode(encoding) == GLYPHS
    for line in draw(view, colour=colour, ascii_only=not has_glyphs):
        print(line.encode(encoding, "backslashreplace").decode(encoding))
    raise typer.Exit(0 if view.report is None else view.report.exit_code)


@app.command(epilog="Example: fednode why 5f1c09ab -C bank")
@confined
def why(
    ref: Annotated[
        str,
        typer.Argument(
            metavar="REF",
            help="A step, a refusal or an outcome: its ref, or the first digits of its hash.",
        ),
    ],
    bundle: Bundle = None,
    trust: BundleTrust = None,
    allow: Allow = None,
    strict: Strict = False,
    _limit: Limit = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Explain why a step was admitted or refused.

    With --bundle, the exit code is that of `fednode verify`.
    """
    from fednode.proof.trusted_core.findings import INVALID, UNTRUSTED
    from fednode.report.why.explanation import explain_from_bundle, explain_from_peer
    from fednode.report.why.prose import in_words

    if bundle is None and trust is None:
        _check_no_demand(allow, strict)
        with reach(directory, token) as peer:
            facts = explain_from_peer(peer, ref)
        answer(as_json, facts, *in_words(facts))
        return
    if bundle is None or trust is None:
        raise InvalidInput(
            "--bundle and --trust go together", remedy="Give both, or neither to ask a peer."
        )
    report = _verified(bundle, trust, allow, strict)
    if report.verdict in (INVALID, UNTRUSTED):
        conclude(report, as_json)
    facts = explain_from_bundle(report, ref)
    checks = {key: value for key, value in report.to_json().items() if key in _CHECKS}
    answer(as_json, checks | facts, *report_lines(report), "", *in_words(facts))
    raise typer.Exit(report.exit_code)


@exports.command("graph", epilog="Example: fednode export graph bank.example/pay --format dot")
@confined
def export_graph(
    target: Target,
    format: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="csv, mermaid, dot (Graphviz), jsonl, prov (W3C PROV-JSON), cage or "
            "cage-topology.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="FILE", help="Write to this file instead of standard output."
        ),
    ] = None,
    run: Annotated[
        str | None,
        typer.Option(
            metavar="LINEAGE", help="For a CAGE format: which of the bundle's runs to write."
        ),
    ] = None,
    trust: BundleTrust = None,
    allow: Allow = None,
    strict: Strict = False,
    _limit: Limit = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Export a run or a bundle as a diagram, a spreadsheet or JSON.

    A bundle needs --trust. It is verified first, and the exit code is that of `fednode verify`.
    """
    from fednode.file_writing import check_not_an_input, write_file
    from fednode.graph.user_input import typed_lineage
    from fednode.report.exports.formats import CAGE_FORMATS, FORMATS, cage

    format = format.strip().lower()
    known = (*FORMATS, *CAGE_FORMATS)
    if format not in known:
        raise InvalidInput(
            f"{format!r:.40} is not a format", remedy=f"Use one of: {', '.join(known)}."
        )
    if run is not None and (trust is None or format not in CAGE_FORMATS):
        raise InvalidInput(
            "--run applies only when a bundle is exported in a CAGE format", remedy="Leave it out."
        )
    check_not_an_input(out, target, trust, token)
    view = _view_of(target, trust, directory, token, allow, strict, outcomes=format == "csv")
    if view.report is not None:
        for line in report_lines(view.report):
            warn(line)
    if view.nodes:
        if format in CAGE_FORMATS:
            named = run if trust else target
            if named is not None and not _is_ref(named):
                named = typed_lineage(named)
            text, warnings = cage(view, format, named)
            for warning in warnings:
                warn(warning)
        else:
            text = "".join(f"{line}\n" for line in FORMATS[format](view))
        summary = {"format": format, "nodes": len(view.nodes)}
        if out is not None:
            write_file(out, text.encode(), private=True)
            wrote = f"Wrote {out}: {count(len(view.nodes), 'node')}."
            answer(as_json, summary | {"file": str(out)}, wrote)
        elif as_json:
            emit(summary | {"text": text})
        else:
            # These formats are UTF-8, whatever the terminal is.
            sys.stdout.buffer.write(text.encode())
    else:
        warn("Nothing was written: the bundle proves no node.")
    raise typer.Exit(0 if view.report is None else view.report.exit_code)


@exports.command("proof", epilog="Example: fednode export proof REF --out wire.tlog-proof -C bank")
def export_proof(
    ref: Annotated[str, typer.Argument(metavar="REF", help="A node of this peer.")],
    out: Out,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Write a node's Merkle inclusion proof, as a C2SP tlog-proof.

    If no witnessed anchor covers the node yet, it makes one first.
    """
    from fednode.file_writing import write_file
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
    partition: Annotated[
        str, typer.Argument(metavar="PARTITION", help="The partition, such as bank.example.")
    ],
    trust: Trust,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="FILE", help="Write to this file instead of standard output."
        ),
    ] = None,
    _directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Print a partition's log key, witnesses and quorum, as a C2SP tlog-policy.

    Transparency-log tools need it to check what `fednode export proof` writes.
    """
    from fednode.file_writing import write_file
    from fednode.trust.federation import Federation
    from fednode.trust.quorum_policy import quorum_policy

    policy = quorum_policy(Federation.read(trust), partition).to_bytes()
    if out is None:
        answer(as_json, {"policy": policy.decode()}, *policy.decode().splitlines())
    else:
        write_file(out, policy)
        answer(as_json, {"policy": policy.decode(), "file": str(out)}, f"Wrote {out}.")


def _verified(file: Path, trust: Path, allow: list[str] | None, strict: bool) -> Report:
    from fednode.proof.verifier import verify

    with progress("Verifying"):
        return verify(file, trust=trust, allow=allow, strict=strict)


def _check_no_demand(allow: list[str] | None, strict: bool) -> None:
    """What a peer answers is not verified, and these options must not suggest that it is."""
    if allow or strict:
        raise InvalidInput(
            "--allow and --strict apply only to a bundle",
            remedy="Give a bundle and --trust MANIFEST, or leave them out.",
        )


def _view_of(
    target: str,
    trust: Path | None,
    directory: Path,
    token: Path | None,
    allow: list[str] | None,
    strict: bool,
    *,
    outcomes: bool = False,
) -> GraphView:
    """With `trust` the target is a bundle, and one that fails gives a view with no node.

    `outcomes` adds to a ref's ancestry the outcome of each step in it.
    """
    from fednode.report.graph_view import GraphView

    if trust is not None:
        report = _verified(Path(target), trust, allow, strict)
        return GraphView(report.nodes, report)
    from fednode.sdk.client.nearest_lineage import check_spelling

    _check_no_demand(allow, strict)
    if not target.strip("/ "):
        raise InvalidInput("the target is empty", remedy="Give a run, a ref or a bundle.")
    if os.path.isfile(target):
        raise InvalidInput(
            f"{target} is a file, and a bundle must be verified before it is read",
            remedy="Add --trust MANIFEST.",
        )
    with reach(directory, token) as peer, progress("Reading"):
        if _is_ref(target):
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
            remedy="Lineages are case-sensitive. List them with `fednode runs`.",
        )
    return GraphView(nodes)


def _is_ref(target: str) -> bool:
    from fednode.graph.user_input import ShortRef, is_meant_as_ref

    try:
        ShortRef.parse(target)
    except InvalidInput:
        return is_meant_as_ref(target)
    return True
