"""The docs' commands and snippets run as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import pytest

import fednode
from fednode import errors
from fednode.structure.contract import parse_contract
from tests.support.command_tree import PROGRAM, unknown_in, walk
from tests.support.replicas import need_engine

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"([^\n]*(?:\n[^\n`]+)*)\n\n```(\w+)\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
ENVIRONMENT = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def follow(text, folder):
    """Does what a reader would, and returns what the last command printed."""
    printed = ""
    with ExitStack() as served:
        for before, language, code in BLOCK.findall(text):
            if named := re.search(r"Save this as `(\S+)`", before):
                (folder / named[1]).write_text(code)
            elif language == "python":
                subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)
            elif language == "sh":
                for line in code.replace("\\\n", "").splitlines():
                    printed = run_line(line, folder, served)
    return printed


def run_line(line, folder, served):
    options = {"cwd": folder, "env": ENVIRONMENT, "text": True, "stdout": subprocess.PIPE}
    if not line.endswith("&"):
        return subprocess.run(["sh", "-c", line], check=True, **options).stdout
    process = served.enter_context(subprocess.Popen(shlex.split(line[:-1]), **options))
    served.callback(process.terminate)
    assert process.stdout.readline().startswith("ready")
    return ""


def page(name, *headings):
    """A page of docs/, or some sections of it. The heading "" stands for its opening."""
    text = (ROOT / f"docs/{name}.md").read_text()
    opening, *others = text.split("\n## ")
    sections = {"": opening} | {section.partition("\n")[0]: section for section in others}
    return "\n".join(sections[heading] for heading in headings) if headings else text


def commands(*lines):
    """What a page takes as done already."""
    return "\n\n```sh\n" + "\n".join(lines) + "\n```\n"


def test_the_guide_and_the_pages_that_carry_on_from_it(tmp_path):
    pages = [
        page("how-to/operate/first-federation"),
        page("how-to/audit/disclosing"),
        page("how-to/operate/publishing", "Export for other tools"),
        page("how-to/operate/erasure"),
    ]
    period = page("how-to/audit/own-rules", "The runs of a period")
    period = period.replace("2026-12-31", f"{datetime.now(UTC):%F}")
    pages.append(commands(*re.findall(r"^\$ (.*)", period, re.MULTILINE)))
    printed = follow("\n".join(pages).replace(" REF ", ' "$(cat wire.ref)" '), tmp_path)
    assert "active run: bank.example/payments/run-42" in printed
    for bundle in ("decision.fedproof", "run.fedproof", "both.fedproof"):
        report = fednode.verify(tmp_path / bundle, trust=tmp_path / "bank/federation.txt")
        assert report.verdict == "verified"
    with fednode.open(tmp_path / "bank") as bank:
        assert bank.get((tmp_path / "wire.ref").read_text().strip()).fields == {}


def test_replicas_are_set_up_and_one_is_replaced(tmp_path):
    need_engine()
    pages = [
        page("how-to/operate/replicas"),
        # Or the draft may find no anchor of the partition that the replicas witness.
        commands("fednode anchor create --out vendor.anchor -C vendor"),
        page("how-to/operate/replicas-runbook"),
    ]
    follow("\n".join(pages), tmp_path)
    listed = json.loads((tmp_path / "agent.token").read_text())["replicas"]
    assert [one["name"] for one in listed] == [f"replica-{number}" for number in (1, 3, 4, 5)]
    report = fednode.verify(tmp_path / "run.fedproof", trust=tmp_path / "next.txt")
    assert report.verdict == "verified"


def test_the_auditors_pages_need_only_a_bundle_and_a_manifest(tmp_path):
    run_line("fednode demo", tmp_path, None)
    folder = tmp_path / "auditor"
    folder.mkdir()
    for name in ("decision.fedproof", "federation.txt"):
        (tmp_path / "fednode-demo" / name).rename(folder / name)
    bundle, trust = folder / "decision.fedproof", folder / "federation.txt"
    (refusal,) = (n for n in fednode.verify(bundle, trust=trust).nodes if n.kind == "refusal")
    pages = [page(f"how-to/audit/{name}") for name in ("verify", "explain", "report", "own-rules")]
    follow("\n".join(pages).replace(" REF ", f" {refusal.ref} "), folder)
    assert fednode.verify(folder / "less.fedproof", trust=trust).verdict == "verified"
    assert fednode.audit(bundle, trust=trust, rules=folder / "mine.toml").exit_code == 1


def test_the_first_policy_refuses_a_wire_until_it_is_approved(tmp_path):
    waiting = ' "$(fednode approve -C bank | grep ^bank.example@)" '
    text = page("how-to/policy/write-a-policy").replace(" REF ", waiting)
    assert follow(text, tmp_path) == "sent\n"
    with fednode.open(tmp_path / "bank") as bank:
        kinds = [node.kind for node in bank.query("bank.example/payments/tuesday")]
    assert kinds == ["refusal", "approval", "tool", "outcome"]


def test_the_pages_on_other_formats(tmp_path, shared):
    topology = page("how-to/policy/topologies").partition("```json\n")[2].partition("```")[0]
    trace = shared / "samples/traces/openai-content-in-logs.json"
    (tmp_path / "trace.json").write_bytes(trace.read_bytes())
    follow(traces := page("how-to/agents/opentelemetry"), tmp_path)
    audit, _, shown = traces.partition("\n$ ")[2].partition("\n")
    said = follow(commands(f"{audit}; test $? = 1"), tmp_path)
    sample = "  home-cities" + shown.partition("  home-cities")[2].partition("```")[0]
    assert [part for part in sample.split("  ...\n") if part not in said] == []
    follow(page("how-to/policy/topologies"), tmp_path)
    with fednode.open(tmp_path / "bank") as bank:
        run = bank.run("bank.example/news", topology=tmp_path / "topology.json")
        for name in ("draft", "review", "publish"):
            run.commit("tool", name)
    made = commands("fednode export graph bank.example/news --format cage --out run.json -C bank")
    assert json.loads(follow(made + page("how-to/policy/import-cage"), tmp_path)) == json.loads(
        topology
    )
    assert (tmp_path / "again.json").read_text() == (tmp_path / "run.json").read_text()
    assert follow(page("how-to/policy/plans"), tmp_path).startswith("READY_TO_ORCHESTRATE")


def test_the_plan_of_one_page_runs_on_the_next(tmp_path, capfd):
    pages = page("how-to/policy/plans") + page("how-to/policy/run-a-plan")
    follow(commands("fednode init bank --prefix bank.example") + pages, tmp_path)
    assert capfd.readouterr().out.count("New: dark mode") == 1
    lineage = "bank.example/notes/run-1"
    with fednode.open(tmp_path / "bank") as bank:
        plan = json.loads((tmp_path / "plan.json").read_text())
        assert fednode.PlanRunner(bank, lineage, plan).status().verified
        for wrong in (tmp_path / "plan.json", "plan.json", parse_contract(plan)):
            with pytest.raises(errors.InvalidInput, match="the plan's JSON as a dict"):
                fednode.PlanRunner(bank, lineage, wrong)


def test_the_fragments_on_labels_and_governed_fields_run(tmp_path):
    text = page("how-to/policy/labels-zones-approvals")
    frame, *fragments = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    body = textwrap.indent("".join(fragments), "    ")
    code = "import fednode\nsend = dict\n" + frame.replace("    ...\n", body)
    run_line("fednode init bank --prefix bank.example", tmp_path, None)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    with fednode.open(tmp_path / "bank") as bank:
        assert bank.state("limit").value == 5000


def lines_shown(text):
    """Each command line in a text, less `fednode`. Inline code may leave that word out."""
    for block in re.findall(r"```(?:sh\n|text\n(?=\$ ))(.*?)```", text, re.DOTALL):
        block = block.replace("\\\n", "")
        yield from re.findall(r"(?:^|\$ |\$\(|exec .* )fednode ([^#|>\n]*)", block, re.MULTILINE)
    for code in re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
        first, _, rest = code.partition(" ")
        if first == "fednode":
            yield rest
        elif first in PROGRAM.commands and re.search("--| [A-Z]{3}", code):
            yield code


def test_a_wrong_command_or_option_would_be_noticed():
    text = "`fednode anchor --out F`, `grant lost --json`\n```sh\nfednode fsck \\\n --all\n```"
    assert [unknown_in(line) for line in lines_shown(text)] == ["--all", "--out", "lost"]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_commands_and_options_on_a_page_exist(path):
    text = path.read_text()
    assert [line for line in lines_shown(text) if unknown_in(line)] == []
    known = {name for _, command in walk() for option in command.params for name in option.opts}
    # These belong to the fuzzer, Docker and Compose.
    known |= {"--seconds", "--build-arg"}
    assert set(re.findall(r"`(--[a-z-]+)[ `]", text)) <= known


def test_the_commands_that_messages_advise_exist():
    source = "".join(path.read_text() for path in ROOT.glob("fednode/**/*.py"))
    advised = re.findall(r"`fednode ([^`\n]+)`", source)
    assert advised
    assert [line for line in advised if unknown_in(line)] == []


def test_every_command_and_extra_is_documented():
    names = [" ".join(path) for path, command in walk() if not hasattr(command, "commands")]
    assert [
        name for name in names if not re.search(f"`{name}[ `]", page("reference/commands"))
    ] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert [
        extra for extra in extras if f"`{extra}`" not in page("how-to/operate/installing")
    ] == []


def test_the_readme_example_ends_in_a_verified_bundle(tmp_path):
    example = (
        (ROOT / "README.md").read_text().partition("## In your agent")[2].partition("\n## ")[0]
    )
    assert follow(example, tmp_path).startswith("verified")


def test_every_error_code_is_documented():
    pending, codes = [fednode.Refused, *errors.FednodeError.__subclasses__()], set()
    while pending:
        kind = pending.pop()
        codes.add(kind.code)
        pending += kind.__subclasses__()
    assert {code for code in codes if f"`{code}`" not in page("reference/errors")} == set()


def fragments_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(path):
    for file, fragment in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not fragment or fragment in fragments_of(target)


def test_the_index_links_every_page():
    index = ROOT / "docs/README.md"
    linked = {index.parent / file for file in re.findall(r"\]\(([^)#]*)", index.read_text())}
    assert set(ROOT.glob("docs/**/*.md")) - linked == {index}


def test_the_files_that_contributors_are_sent_to_exist():
    paths = re.findall(r"`([\w.]+/[\w./-]*)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
