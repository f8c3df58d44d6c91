"""The auditor's page: one HTML file that needs nothing else, and can ask for nothing else.

Invariant: what others wrote passes through `printable`, and then reaches the page only escaped or
as JSON that the script sets as text. Under `invalid` or `untrusted` the page holds no node.
"""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Iterable, Iterator, Mapping, Sequence
from string import Template

from fednode.graph.node import enclosing_span
from fednode.graph.user_input import is_meant_as_ref
from fednode.proof.trusted_core.findings import INSUFFICIENT, INVALID, UNTRUSTED, VERIFIED
from fednode.proof.verification_report import Finding, Report
from fednode.report.page.asset_files import DRAWING_SCRIPTS, asset
from fednode.report.page.data import in_script_element, page_data
from fednode.report.verdict_remarks import Remark, by_code, established, is_damaged, notices, rerun
from fednode.report.wording import in_utc
from fednode.text import printable

_OPEN_NODES, _OPEN_OF_A_CODE = 8, 3
_OPEN_LIST = 12

# Pairs of one of `verify`'s options and its target.
Expectations = Sequence[tuple[str, str]]
_REQUIRED = {
    "--expect": "every run at or under {}, whole",
    "--expect-runs": "the list of runs under {}",
    "--after": "those active from {} on",
    "--before": "those active before {}",
    "--expect-absent": "the absence of {}",
    "--expect-governance": "the governance behind {}",
    "--since": "that it continues the history in {}",
    "--max-age": "that it is at most {} old",
    "--timestamp-root": "a timestamp from an authority in {}",
}

_VERDICTS = {
    VERIFIED: ("✓", "Every node shown is in its owner's signed log, unaltered."),
    INSUFFICIENT: ("!", "This file does not prove enough. Do not take it as a pass."),
    INVALID: ("✕", "This file fails a check. Nothing in it is proven, so nothing is drawn."),
    UNTRUSTED: ("?", "Nothing in this file is proven, so nothing is drawn."),
}


def render(
    report: Report,
    *,
    command: str,
    expect: Expectations = (),
    strict: bool = False,
    digests: Mapping[str, str],
) -> bytes:
    """`command` repeats the verification, and `expect` and `strict` say what that required.

    `digests` maps the names of its files to their SHA-256.
    """
    drawn = report.verdict in (VERIFIED, INSUFFICIENT)
    data = page_data(report) if drawn and report.nodes else None
    style = asset("theme.css") + asset("page.css") + asset("drawing.css")
    script = "".join(map(asset, (*DRAWING_SCRIPTS, "page.js")))
    checked = _section("Checked", map(_remark, established(report)), "checked")
    page = Template(asset("page.html")).substitute(
        style=style,
        script=script,
        style_hash=_csp_hash(style),
        script_hash=_csp_hash(script),
        verdict=report.verdict,
        title=report.verdict.capitalize(),
        mark=_VERDICTS[report.verdict][0],
        rerun=rerun(report) if data else "",
        meaning=_text(_meaning(report)),
        as_of=_as_of(report) if report else "",
        findings=_section("Findings", _findings(report.findings), "why"),
        terms=_section("This verification", _terms(report, expect, strict), "terms") * drawn,
        not_checked=_not_checked(report) if drawn else "",
        checked=checked,
        graph=asset("drawing.html") if data else "",
        command=_text(command),
        digests="".join(
            f"<li><code>{_text(digest)}</code> {_name(name)}</li>"
            for name, digest in digests.items()
        ),
        data=in_script_element(data),
    )
    return page.encode()


def _csp_hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _text(text: str) -> str:
    return html.escape(printable(text))


def _name(text: str) -> str:
    return f"<bdi class=name>{_text(text)}</bdi>"


def _meaning(report: Report) -> str:
    if report.convicted:
        return f"The fork proof holds: {report.convicted} signed two histories that conflict."
    if is_damaged(report):
        return "This file was damaged or altered. Nothing in it is proven, so nothing is drawn."
    meaning = _VERDICTS[report.verdict][1]
    if report and report.allowed:
        return f"{meaning} It passes only because some missing evidence was allowed."
    return meaning


def _as_of(report: Report) -> str:
    if report.as_of is None:
        return "No witness dates this file, so it is not known when it was true."
    return f"True as of <b>{in_utc(report.as_of)}</b>. It says nothing of what came later."


def _section(title: str, items: Iterable[str], name: str) -> str:
    found = list(items)
    return f"<section id={name}><h2>{title}</h2>{_list(found)}</section>" if found else ""


def _list(items: Sequence[str], most: int = _OPEN_LIST, sort: str = "") -> str:
    def whole(part: Sequence[str]) -> str:
        return f'<ul class="{sort}">{"".join(f"<li>{item}</li>" for item in part)}</ul>'

    rest = items[most:]
    more = f"<details><summary>{len(rest):,} more</summary>{whole(rest)}</details>" if rest else ""
    return whole(items[:most]) + more if items else ""


def _link(name: str) -> str:
    """The script makes a link of it, if it names a node that is drawn."""
    return f'<bdi class=name data-ref="{_text(name)}">{_text(name)}</bdi>'


def _nodes(refs: Sequence[str]) -> str:
    return _list(list(map(_link, refs)), _OPEN_NODES, "nodes")


def _findings(findings: list[Finding]) -> Iterator[str]:
    for code, group in by_code(findings).items():
        cases = [f"<p><bdi>{_text(words)}</bdi></p>{_nodes(refs)}" for words, refs in group]
        said = _list(cases, _OPEN_OF_A_CODE, "cases")
        yield f"<div class=finding><div>{said}</div><code>{_text(code)}</code></div>"


def _remark(said: Remark) -> str:
    return f"<b>{said.label.capitalize()}:</b> {said.text(_link)}.{_nodes(said.refs)}"


def _terms(report: Report, expect: Expectations, strict: bool) -> Iterator[str]:
    if expect:
        result = "proven"
        if not report:
            result = "not proven" if len(expect) == 1 else "not all proven"
        elif report.allowed:
            result = "accepted with some evidence missing"
        asked = "; ".join(_required(option, target) for option, target in expect)
        yield f"<b>Required, and {result}:</b> {asked}."
    else:
        yield "<b>Nothing was required:</b> whoever made this file chose which runs it shows."
    if strict:
        yield "<b>Strict:</b> with --strict, whatever is not checked counts against the verdict."
    yield from map(_remark, notices(report))


def _required(option: str, target: str) -> str:
    is_ancestry = option == "--expect" and is_meant_as_ref(target)
    return ("everything that led to {}" if is_ancestry else _REQUIRED[option]).format(_link(target))


def _not_checked(report: Report) -> str:
    items = list(_findings(report.not_checked))
    if any(map(enclosing_span, report.nodes)):
        items.append(
            "Any data flow that a trace left out. Dotted lines show nesting, not data flow."
        )
    return _section("Not checked", items, "not-checked")
