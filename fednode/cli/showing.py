"""Commands that draw, explain and export what was recorded."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.confining import Limit, confined
from fednode.cli.expectations import Allow, Strict
from fednode.cli.options import HERE, Directory, Json, TokenFile, group, reach
from fednode.cli.output import answer, conclude, count, emit, report_lines, say, warn
from fednode.cli.publishing import exports
from fednode.cli.viewing import check_no_demand, is_ref, verified, view_of
from fednode.errors import InvalidInput

app = group()

Target = Annotated[
    str,
    typer.Argument(metavar="TARGET", help="A run, a ref for its ancestry, or a bundle's file."),
]
BundleTrust = Annotated[
    Path | None,
    typer.Option("--trust", metavar="MANIFEST", help="Verify a bundle under this manifest."),
]


@app.command(epilog="Example: fednode show decision.fedproof --trust federation.txt")
@confined
def show(
    target: Target,
    trust: BundleTrust = None,
    allow: Allow = None,
    strict: Strict = False,
    ascii_only: Annotated[bool, typer.Option("--ascii", help="Print only ASCII.")] = False,
    _limit: Limit = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Draw a run, a node's ancestry or a bundle. For a bundle, exits as verify does."""
    from fednode.report.terminal import GLYPHS, draw

    view = view_of(target, trust, directory, token, allow, strict)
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
    ref: Annotated[str, typer.Argument(metavar="REF", help="A step, a refusal or an outcome.")],
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Answer from this bundle, not a peer.")
    ] = None,
    trust: BundleTrust = None,
    allow: Allow = None,
    strict: Strict = False,
    _limit: Limit = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Explain one decision in plain words. For a bundle, exits as verify does."""
    from fednode.proof.report import INVALID, UNTRUSTED
    from fednode.report.why.explanation import explain_from_bundle, explain_from_peer
    from fednode.report.why.prose import in_words

    if bundle is None and trust is None:
        check_no_demand(allow, strict)
        with reach(directory, token) as peer:
            facts = explain_from_peer(peer, ref)
        answer(as_json, facts, *in_words(facts))
        return
    if bundle is None or trust is None:
        raise InvalidInput(
            "--bundle and --trust go together", remedy="Give both, or neither to ask a peer."
        )
    report = verified(bundle, trust, allow, strict)
    if report.verdict in (INVALID, UNTRUSTED):
        conclude(report, as_json)
    facts = explain_from_bundle(report, ref)
    checks = {key: value for key, value in report.to_json().items() if key in _CHECKS}
    answer(as_json, checks | facts, *report_lines(report), "", *in_words(facts))
    raise typer.Exit(report.exit_code)


_CHECKS = ("verdict", "as_of", "findings", "not_checked", "allowed")


@exports.command("graph", epilog="Example: fednode export graph bank.example/pay --format dot")
@confined
def export_graph(
    target: Target,
    format: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="csv, mermaid, dot, jsonl, prov, cage or cage-topology.",
        ),
    ],
    out: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Write it here, not to stdout.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="LINEAGE", help="Which run of a bundle to write as CAGE.")
    ] = None,
    trust: BundleTrust = None,
    allow: Allow = None,
    strict: Strict = False,
    _limit: Limit = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write a run, a node's ancestry or a bundle for another tool, or as a table of steps."""
    from fednode.files import check_not_an_input, write_file
    from fednode.graph.names import typed_lineage
    from fednode.report.exports.formats import CAGE_FORMATS, FORMATS, cage

    format = format.strip().lower()
    known = (*FORMATS, *CAGE_FORMATS)
    if format not in known:
        raise InvalidInput(
            f"{format!r:.40} is not a format", remedy=f"Use one of: {', '.join(known)}."
        )
    if run is not None and (trust is None or format not in CAGE_FORMATS):
        raise InvalidInput(
            "--run chooses the run of a bundle's file for a CAGE format", remedy="Leave it out."
        )
    check_not_an_input(out, target, trust, token)
    view = view_of(target, trust, directory, token, allow, strict, outcomes=format == "csv")
    if view.report is not None:
        for line in report_lines(view.report):
            warn(line)
    if view.nodes:
        if format in CAGE_FORMATS:
            named = run if trust else target
            if named is not None and not is_ref(named):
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
