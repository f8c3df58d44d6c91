"""The demo's story. Every line that it prints reports something that has just happened."""

from __future__ import annotations

import secrets
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

from fednode.cli.console_link import console_link
from fednode.cli.output import count, report_lines
from fednode.cli.report_file import write_page
from fednode.daemon.local import LocalFederation
from fednode.errors import BadFile, FednodeError
from fednode.file_writing import write_file
from fednode.files import CONFIG, read_bytes
from fednode.graph.kinds import REFUSAL, TOOL
from fednode.graph.node import Node, Refused
from fednode.peer.config import ReplicaConfig
from fednode.proof.trusted_core.findings import INVALID, VERIFIED
from fednode.proof.verification_report import Report
from fednode.proof.verifier import verify
from fednode.sdk.client.fetch import fetch
from fednode.sdk.peer import Peer, connect
from fednode.sdk.run.run import Run

BANK, VENDOR, NOTARY = "bank.example", "vendor.example", "notary.example"
MEMBERS = BANK, VENDOR, NOTARY
RUN = f"{BANK}/payments/run-42"

POLICY = """\
[[rule]]
name = "vendor-advice-needs-a-person"
when = 'node.kind == "tool" && node.name == "wire"'
require = '!("from:vendor.example" in labels) || fields.amount <= 1000 || approved'
reason = "A wire above 1,000 that rests on the vendor's output needs an approval."
"""

Narrate = Callable[[str], None]
Mishap = Callable[[], None] | None

# Replicas take a moment to find each other.
_connect = partial(connect, retry_for=60)


def tell(out: Path, narrate: Narrate, replicas: int | None = None) -> dict[str, str]:
    """With `replicas`, the bank runs on so many, and loses one just before it pays."""
    if (out / CONFIG).exists():
        raise BadFile(f"{out} is a peer's directory", remedy="Give the demo another one.")
    out.mkdir(parents=True, exist_ok=True)
    manifest, bundle = out / "federation.txt", out / "decision.fedproof"
    account = _new_account()
    with tempfile.TemporaryDirectory(prefix="fednode-demo-") as scratch:
        with _started(Path(scratch), narrate, replicas) as peers:
            write_file(manifest, read_bytes(peers.manifest))
            with _connect(peers[BANK]) as bank, _connect(peers[VENDOR]) as vendor:
                midway = partial(_kill_a_replica, peers, narrate) if replicas else None
                wire = _pay(bank, vendor, account, Path(scratch), narrate, midway)
                grants = _anchor_and_grant(bank, vendor, Path(scratch), narrate)
            fetched = fetch(RUN, grants=grants, trust=manifest, out=bundle)
            owners = sorted({node.partition for node in fetched.report.nodes})
            narrate(f"6. An auditor fetches the whole run from {' and '.join(owners)}.")
        narrate("7. The peers stop. The auditor verifies the file offline.")
        report = _audit(bundle, manifest, wire, account, Path(scratch), narrate)
    page = out / "report.html"
    write_page(report, page, bundle, manifest, [("--expect", RUN)], ["--strict"])
    narrate(f"9. The auditor's page is written. Open {page}")
    narrate(f"Check it yourself: fednode verify {bundle} --trust {manifest} --strict")
    narrate("Approve such a wire yourself, in the web console: fednode demo --console")
    return {"manifest": str(manifest), "bundle": str(bundle), "page": str(page), "wire": wire}


def wait_in_console(narrate: Narrate, show_link: Callable[[str], None]) -> None:
    """The same story, in which the user is the treasurer. It lasts until Ctrl-C."""
    account = _new_account()
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="fednode-demo-") as scratch,
        _started(Path(scratch), narrate) as peers,
        connect(peers[BANK]) as bank,
        connect(peers[VENDOR]) as vendor,
    ):
        token = Path(scratch, "treasurer.token")
        bank.create_token("approver", "treasurer", out=token)
        with _until_refused(bank, vendor, account, narrate) as (run, refusal):
            narrate("5. The agent waits. You are the treasurer: open this link, and answer.")
            show_link(console_link(peers[BANK], token).url)
            sys.stdout.flush()
            narrate(f"     It works once. For another: fednode console --token {token}")
            narrate(
                f"     To see every page, as the bank's owner: fednode console -C {peers[BANK]}"
            )
            narrate("     Ctrl-C ends it all.")
            answer = bank.wait_for_answer(refusal, timeout=timedelta(days=7))
            if answer.approved:
                narrate("6. The wire is approved, and the agent sends it.")
                _wire(run, 25_000, account, narrate)
            else:
                narrate("6. The wire is denied, and the agent never sends it.")
        narrate("The peers go on serving, so that you can look around. Ctrl-C ends them.")
        while True:
            signal.pause()


def _new_account() -> str:
    return f"DE89 3704 0044 {secrets.randbelow(10**10):010}"


@contextmanager
def _started(
    scratch: Path, narrate: Narrate, replicas: int | None = None
) -> Iterator[LocalFederation]:
    with _federation(scratch, replicas) as peers:
        peers.start(anchor_every=1)
        who = f"Two peers and the bank's {replicas} replicas" if replicas else "Three peers"
        narrate(f"1. {who} start, with new keys and one signed manifest.")
        width = max(map(len, peers.processes))
        for name, process in peers.processes.items():
            narrate(f"     {name:<{width}}  process {process.pid}")
        yield peers


def _federation(scratch: Path, replicas: int | None) -> LocalFederation:
    if replicas is None:
        return LocalFederation(scratch, MEMBERS)
    from fednode.replication.local import ReplicatedFederation
    from fednode.replication.ordering.engine import find_program

    # Or each replica would say in its own log that there is none.
    find_program(ReplicaConfig().program, Path())
    return ReplicatedFederation(scratch, MEMBERS, {BANK: replicas})


def _kill_a_replica(peers: LocalFederation, narrate: Narrate) -> None:
    name, *others = (one for one in peers.processes if one.startswith(BANK))
    process = peers.processes[name]
    peers.stop(name, kill=True)
    narrate(f"     {name}, process {process.pid}, is killed. The other {len(others)} carry on.")


@contextmanager
def _until_refused(
    bank: Peer, vendor: Peer, account: str, narrate: Narrate, midway: Mishap = None
) -> Iterator[tuple[Run, Node]]:
    bank.set_policy(POLICY)
    with bank.run(RUN, actor="treasury-agent") as run:
        with run.step("prompt", "plan", {"question": "Pay Acme's invoice?"}) as plan:
            plan.output(answer="Screen the payee, then wire.")
        order = run.delegate("screen", to=VENDOR, scope=["lookup-*"], fields={"payee": "Acme"})
        narrate(f"2. The bank's agent plans, and delegates a check: {_short(order.ref)}")
        result = run.receive(_screen(vendor, order.ref))
        narrate(f"3. The vendor's agent works and answers. The bank proves it: {result.fields}")
        if midway:
            midway()
        narrate("4. The bank's policy judges the wires that rest on that answer.")
        _require(_wire(run, 900, account, narrate).kind == TOOL, "a small wire was refused")
        refusal = _wire(run, 25_000, account, narrate)
        _require(refusal.kind == REFUSAL, "a large wire ran with no approval")
        narrate(f"             it carries the label {refusal.envelope.labels[0]}")
        yield run, refusal


def _pay(
    bank: Peer, vendor: Peer, account: str, scratch: Path, narrate: Narrate, midway: Mishap
) -> str:
    with _until_refused(bank, vendor, account, narrate, midway) as (run, refusal):
        bank.create_token("approver", "treasurer", out=scratch / "treasurer.token")
        with _connect(scratch / "treasurer.token") as treasurer:
            approval = treasurer.approve(refusal)
        narrate(f"             the treasurer approves one retry: {_short(approval.ref)}")
        wire = _wire(run, 25_000, account, narrate)
        _require(wire.kind == TOOL, "the approved wire was refused")
    return wire.ref


def _wire(run: Run, amount: int, account: str, narrate: Narrate) -> Node:
    try:
        with run.step(TOOL, "wire", {"amount": amount, "account": account}) as wire:
            wire.output(receipt=f"TX-{secrets.token_hex(4)}")
    except Refused as refused:
        narrate(f"     {amount:>6,}  refused: {refused.reason}")
        return refused.refusal
    narrate(f"     {amount:>6,}  admitted: {_short(wire.ref)}")
    return wire.node


def _screen(vendor: Peer, ref: str) -> str:
    with vendor.accept(ref, actor="screener") as job:
        with job.step("tool", "lookup-payee", job.request.fields) as lookup:
            lookup.output(hits=0)
        return job.reply(verdict="clear").ref


def _anchor_and_grant(bank: Peer, vendor: Peer, folder: Path, narrate: Narrate) -> list[Path]:
    grants = [folder / "bank.grant", folder / "vendor.grant"]
    bank.create_grant(RUN, out=grants[0], reveal_all=True, withhold=["account"])
    vendor.create_grant(f"{VENDOR}/delegated", out=grants[1], reveal_all=True)
    narrate("5. The peers gossip, and cosign each other's anchors.")
    for peer in (bank, vendor):
        anchor = peer.anchor()
        _require(anchor.witnessed, f"the anchor of {peer.partition} has no quorum")
        signatures = count(anchor.cosignatures, "cosignature")
        narrate(f"     {peer.partition:<15} {anchor.size} entries, {signatures}")
    return grants


def _audit(
    bundle: Path, manifest: Path, wire: str, account: str, scratch: Path, narrate: Narrate
) -> Report:
    report = verify(bundle, trust=manifest, expect=[RUN, wire], strict=True)
    _require(report.verdict == VERIFIED, f"the bundle is {report.verdict}")
    data = read_bytes(bundle)
    _require(account.encode() not in data, "the bundle contains the account number")
    shown = next(node for node in report.nodes if node.ref == wire)
    _require(report.rechecked == report.decisions, "a decision could not be re-run")
    for line in report_lines(report):
        narrate(f"     {line}")
    narrate(f"     the wire shows {shown.fields}, and withholds {shown.withheld}")
    forged = scratch / "forged.fedproof"
    write_file(forged, data.replace(b'"clear"', b'"risky"', 1))
    tampered = verify(forged, trust=manifest)
    _require(tampered.verdict == INVALID, f"the tampered copy is {tampered.verdict}")
    narrate("8. A copy with the vendor's answer changed fails.")
    narrate(f"     {tampered.verdict}: {tampered.findings[0].message}")
    return report


def _short(ref: str) -> str:
    return f"{ref[: ref.index(':') + 13]}..."


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise FednodeError(f"the demo went wrong: {fault}", remedy="Run it again, and report it.")
