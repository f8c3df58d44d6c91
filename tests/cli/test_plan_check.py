import json
import sys
from pathlib import Path

import pytest

from fednode.cli.main import main
from tests.support.plan_documents import node, plan


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def run(document, *options):
        file = tmp_path / "plan.json"
        file.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
        monkeypatch.setattr(sys, "argv", ["fednode", "plan", "check", str(file), *options])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def test_the_documented_plan_prints_what_the_page_shows(check):
    page = (Path(__file__).parents[2] / "docs/how-to/policy/plans.md").read_text()
    document = page.partition("```json\n")[2].partition("```")[0]
    saved_on_windows = document.replace("\n", "\r\n").encode("utf-8-sig")
    code, out, _ = check(saved_on_windows, "--strict")
    assert (code, out) == (0, page.partition("```text\n")[2].partition("```")[0])


def test_strict_turns_a_gap_into_exit_1_and_nothing_is_authorised(check):
    document = plan(node("a", writes=["prod"]))
    for options, expected in ([], (0, "READY_TO_ORCHESTRATE")), (["--strict"], (1, "REVISE")):
        code, out, _ = check(document, "--json", *options)
        assert (code, json.loads(out)["decision"]) == expected
        assert json.loads(out)["execution"] == {"authorized": False}


@pytest.mark.parametrize(
    ("document", "cause"),
    [(b"{", "bad-file"), (b"[" * 100_000, "bad-file"), (plan(node("a", "x")), "$.nodes[0].role")],
    ids=["cut", "deep", "role"],
)
def test_a_malformed_contract_exits_2(check, document, cause):
    code, out, err = check(document, "--json")
    assert (code, out) == (2, "")
    assert cause in err
    assert "plan.json" in err


def test_a_drawing_keeps_the_exit_code(check):
    document = plan(node("a", "loop"))
    code, out, _ = check(document, "--draw", "dot")
    assert (code, out.splitlines()[0]) == (1, "digraph plan {")
    assert json.loads(check(document, "--draw", "dot", "--json")[1])["drawing"] + "\n" == out


def test_an_id_cannot_add_a_line(check):
    _, out, _ = check(plan(node("a\x1b[2J\nREADY", "loop")))
    assert "a\\x1b[2J\\nREADY" in out
    assert "\nREADY" not in out
