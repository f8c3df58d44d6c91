"""The client installs as its page says, and the page's code passes the type checker and runs."""

import json
import re
import shutil
import tomllib
from contextlib import ExitStack

import fednode
from tests.test_docs import BLOCK, page, run_line
from tests.typescript.packages import CLIENT, EXAMPLE, ROOT, run

PAGE = page("how-to/agents/typescript")
QUIETLY = ("--no-audit", "--no-fund", "--prefer-offline")


def test_it_installs_from_a_fresh_clone_and_from_a_packed_file(tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(CLIENT, clone, ignore=shutil.ignore_patterns("node_modules", "dist", "build"))
    program = """
        const [{ connect }, { govern }] = [await import("fednode"), await import("fednode/ai")];
        console.log(connect.name, govern.name);
    """

    def install(name, source):
        (project := tmp_path / name).mkdir()
        (project / "package.json").write_text("{}")
        run("npm", "install", source, *QUIETLY, cwd=project)
        assert run("node", "--input-type=module", "-e", program, cwd=project) == "connect govern\n"
        assert (project / "node_modules/fednode/dist/index.d.ts").exists()
        assert [one.name for one in project.glob("node_modules/[!.]*")] == ["fednode"]

    install("linked", clone)
    shutil.rmtree(clone / "dist")
    packed = run("npm", "pack", clone, *QUIETLY, cwd=tmp_path).split()[-1]
    assert packed in PAGE
    shutil.rmtree(clone)
    install("packed", tmp_path / packed)


def test_the_client_has_the_version_of_the_peer():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert json.loads((CLIENT / "package.json").read_text())["version"] == project["version"]


def test_the_code_of_the_page_runs_as_one_program(tmp_path):
    (tmp_path / "node_modules").symlink_to(EXAMPLE / "node_modules")
    (tmp_path / "package.json").write_text('{"type": "module"}')
    for name in ("tsconfig.json", "model.ts"):
        shutil.copy(EXAMPLE / name, tmp_path)
    given = """
        import { scriptedModel } from "./model.js";
        const model = scriptedModel([["wire", { amount: 2000 }], ["wire", { amount: 20 }]]);
        const sendMoney = async (amount: number) => `TX-${amount}`;
    """
    program = "".join(re.findall(r"```ts\n(.*?)```", PAGE, re.DOTALL))
    (tmp_path / "agent.ts").write_text(given + program)
    run("node_modules/.bin/tsc", cwd=tmp_path)

    with ExitStack() as served:
        for before, language, code in BLOCK.findall(PAGE):
            if named := re.search(r"Save this as `(\S+)`", before):
                (tmp_path / named[1]).write_text(code)
            elif language == "sh" and code.startswith("fednode "):
                for line in code.splitlines():
                    run_line(line, tmp_path, served)
        printed = run("node", "build/agent.js", cwd=tmp_path)
        with fednode.connect(tmp_path / "bank") as bank:
            wires = [node for node in bank.query("bank.example/payments") if node.name == "wire"]
    assert printed.splitlines() == re.findall(r"console\.log.* // (.*)", program)
    assert [(node.kind, node.fields["amount"]) for node in wires if node.kind != "outcome"] == [
        ("tool", 900),
        ("tool", 50),
        ("refusal", 2000),
        ("tool", 20),
        ("refusal", 5000),
        ("tool", 5000),
    ]
