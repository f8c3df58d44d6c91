"""The core is what its page says, gives a verdict alone, and cannot be overruled."""

import ast
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fednode
from fednode.graph import commitments
from fednode.graph.fields import values
from fednode.proof import verifier
from fednode.proof.bundle import encode
from fednode.proof.rerun.decisions import Decisions
from fednode.proof.trusted_core.expectations import Expected
from fednode.proof.trusted_core.sections import Reader
from fednode.proof.trusted_core.verdict import judge
from fednode.v1 import bundle_pb2 as pb
from tests.support.logs import RUN, check, outcome, to_bytes
from tests.support.trust import make_federation

PACKAGE = Path(fednode.__file__).parent
PAGE = (PACKAGE.parent / "docs/design/architecture.md").read_text()
LISTED = [
    PACKAGE / folder / f"{name}.py"
    for folder, names in re.findall(r"^\| `(\S+/)` \| (.+?) \|", PAGE, re.MULTILINE)
    for name in re.findall("`(.+?)`", names)
]
ROOT = PACKAGE / "__init__.py"

ALONE = """
import json, sys
from fednode.proof.trusted_core.expectations import Expected
from fednode.proof.trusted_core.sections import Reader
from fednode.proof.trusted_core.verdict import judge
from fednode.trust.federation import Federation
with open(sys.argv[1], "rb") as stream:
    reader = Reader(stream, Federation.read(sys.argv[2]))
verdict = judge(reader, Expected(whole=[sys.argv[3]])).verdict
ours = [one.__file__ for name, one in sys.modules.items() if name.split(".")[0] == "fednode"]
print(json.dumps([verdict, ours]))
"""


def is_ours_to_read(path):
    """Not generated, and more than a package's docstring."""
    return path.parent.name != "v1" and len(ast.parse(path.read_text()).body) > 1


def imported_names(path):
    """Those inside functions and for type checkers too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_files(path):
    found = set()
    for name in imported_names(path):
        top, *parts = name.split(".")
        for depth in range(len(parts) + 1) if top == "fednode" else ():
            place = PACKAGE.joinpath(*parts[:depth])
            found |= {one for one in (place / "__init__.py", Path(f"{place}.py")) if one.exists()}
    return set(filter(is_ours_to_read, found))


def test_the_page_lists_exactly_what_the_core_imports():
    reached, pending = set(), list(filter(is_ours_to_read, PACKAGE.glob("proof/trusted_core/*.py")))
    while pending:
        if (path := pending.pop()) not in reached:
            reached.add(path)
            # Its names load on first use, and the test of the core alone shows that none does.
            pending += () if path == ROOT else imported_files(path)
    assert sorted(LISTED) == sorted(reached)


def test_each_file_comes_after_those_that_it_imports():
    read = {path for path in LISTED if path.parent == PACKAGE}
    for path in LISTED:
        assert path == ROOT or imported_files(path) <= read, path
        read.add(path)


def test_the_page_gives_the_size_and_the_libraries():
    stated = int(re.search(r"about ([\d,]+) lines", PAGE)[1].replace(",", ""))
    assert sum(path.read_text().count("\n") for path in LISTED) == pytest.approx(stated, abs=150)
    tops = {name.split(".")[0] for path in LISTED for name in imported_names(path)}
    assert tops - sys.stdlib_module_names == {"fednode", "cryptography", "google", "msgspec"}


def test_the_core_reads_every_encoding_that_is_made():
    assert values.REPR == commitments.LAST_ENCODING


@pytest.fixture
def bundles(bank):
    """By the verdict that each deserves when its whole run is required."""
    steps = [bank.step("wire", fields={"account": "DE02-1203"}), bank.step("mail")]
    bank.anchor()
    whole = to_bytes(bank.section(steps, lineages=[RUN]))
    pinned, stranger = bank.world.federation, make_federation("other.example").federation
    return {
        "verified": (whole, pinned),
        "insufficient": (to_bytes(bank.section(steps[:1], lineages=[RUN])), pinned),
        "untrusted": (whole, stranger),
        "invalid": (whole.replace(b"DE02-1203", b"DE02-9999"), pinned),
    }


@pytest.mark.parametrize("verdict", ["verified", "insufficient", "untrusted", "invalid"])
def test_the_core_gives_each_verdict_with_nothing_else_loaded(bundles, tmp_path, verdict):
    data, federation = bundles[verdict]
    (bundle := tmp_path / "run.fedproof").write_bytes(data)
    (pin := tmp_path / "federation.txt").write_bytes(federation.to_bytes())
    printed = subprocess.check_output([sys.executable, "-c", ALONE, bundle, pin, RUN], text=True)
    given, loaded = json.loads(printed)
    assert given == verdict
    assert set(filter(is_ours_to_read, map(Path, loaded))) == set(LISTED)


@pytest.mark.parametrize("verdict", ["insufficient", "untrusted", "invalid"])
def test_a_later_check_cannot_take_back_the_cores_failure(bundles, monkeypatch, verdict):
    data, federation = bundles[verdict]
    reading = verifier.read_bundle(io.BytesIO(data), federation)

    def forgiving(evidence, runs, standing, findings, spread):
        findings.noted.clear()
        reading.reader.findings.noted.clear()
        return Decisions()

    monkeypatch.setattr(verifier, "check_decisions", forgiving)
    assert reading.judge(Expected(whole=[RUN])).verdict == verdict


def test_a_false_decision_passes_the_core_and_fails_the_verifier(bank):
    bank.set_policy("[[rule]]\nname = 'never'\nrequire = 'false'")
    bank.step("wire", admit=True)
    bank.anchor()
    section = bank.section(bank.log[:-1], lineages=["bank.example"])
    reader = Reader(io.BytesIO(to_bytes(section)), bank.world.federation)
    assert judge(reader, Expected(whole=[RUN])).verdict == "verified"
    assert outcome(check(bank.world, section, expect=RUN)) == ("invalid", {"decision"})


def test_a_fork_proof_fails_even_if_its_check_lets_it_by(world):
    data = b"".join(encode([pb.Record(fork=pb.Fork(smaller=b"one", larger=b"other"))]))
    reader = Reader(io.BytesIO(data), world.federation, check_fork=lambda *_: None)
    assert judge(reader, Expected()).verdict == "invalid"
    assert {one.code for one in reader.findings.noted} == {"proves-nothing"}
