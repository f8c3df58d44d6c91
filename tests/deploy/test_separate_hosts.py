"""The page on deploying, followed on three hosts in namespaces, which reach only each other."""

import os
import re
import select
import shutil
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import fednode

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/how-to/operate/deploying.md").read_text()
ADDRESSES = dict(re.findall(r"\| The (\w+)'s \|.*\| ([\d.]+) \|", PAGE))
NAMES = re.findall(r"\| `(\S+)` \| ([\d.]+) \|", PAGE)
STEP = re.compile(
    r"```sh\n# (?P<hosts>[^\n]+)\n(?P<code>.*?)```"
    r"|Send (?P<files>`[^\n]+?`) from the (?P<source>\w+) to the (?P<target>\w+)",
    re.DOTALL,
)
PATH = "/opt/test/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What a host writes to these folders stays in its own memory.
OWN_FILES = """
mkdir layers
mount -t tmpfs tmpfs layers
for folder in /etc /opt /var/lib /var/log; do
  mkdir -p layers$folder/{upper,work}
  mount -t overlay overlay $folder \
    -o lowerdir=$folder,upperdir=$PWD/layers$folder/upper,workdir=$PWD/layers$folder/work
done
mkdir -p /opt/test/{bin,python,packages,source/fednode} /etc/systemd/system
"""


class Host:
    """A root shell. Every process that it starts ends with it."""

    def __init__(self, folder):
        self._folder = folder
        ignored = shutil.ignore_patterns("__pycache__")
        for name in ("deploy", "fednode"):
            shutil.copytree(ROOT / name, folder / "clone" / name, ignore=ignored)
        for name in ("pyproject.toml", "constraints.txt", "README.md"):
            shutil.copy(ROOT / name, folder / "clone")
        self._shell = subprocess.Popen(
            ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child", "bash", "-e"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env={"PATH": PATH},
            umask=0o022,
        )
        self.pid = self._shell.pid

    def run(self, code):
        block, output = self._folder / "block.sh", self._folder / "output"
        block.write_text(code)
        self._shell.stdin.write(f". {block} </dev/null >{output} 2>&1; echo\n".encode())
        self._shell.stdin.flush()
        answered = select.select([self._shell.stdout], [], [], 120)[0]
        assert answered and self._shell.stdout.readline(), f"{code}\n{output.read_text()}"
        return output.read_text()

    def close(self):
        self._shell.kill()
        self._shell.communicate()

    def prepare(self):
        """The tests' own Python may lie where only root can reach it, so it is mounted anew."""
        self.run(OWN_FILES)
        self.run(f"""
            mount --bind {sys.base_prefix} /opt/test/python
            mount --bind {sysconfig.get_path("purelib")} /opt/test/packages
            mount --bind {ROOT}/fednode /opt/test/source/fednode
            cd clone
        """)
        self._script(
            "/opt/test/bin/python",
            "env LD_LIBRARY_PATH=/opt/test/python/lib"
            " PYTHONPATH=/opt/test/source:/opt/test/packages"
            f" /opt/test/python/bin/python{sysconfig.get_python_version()} -B",
        )
        self._script("/opt/test/bin/systemctl", f"python {Path(__file__).parent}/systemctl.py")
        for name, address in NAMES:
            self.run(f"echo {address} {name} >> /etc/hosts")

    def install(self, code):
        if os.environ.get("DEPLOY_TEST_INSTALLS") == "1":
            # With this host's files, but the machine's way to its packages.
            script = f"cd {self._folder}/clone; PATH={PATH}\n{code}"
            mounts = f"--mount=/proc/{self.pid}/ns/mnt"
            subprocess.run(["nsenter", mounts, "bash", "-ec", script], check=True, umask=0o022)
        else:
            self.run("mkdir -p /opt/fednode/bin; cp /opt/test/bin/python /opt/fednode/bin")
            self._script("/opt/fednode/bin/fednode", "/opt/test/bin/python -P -m fednode")

    def _script(self, path, command):
        self.run(f"""printf '#!/bin/sh\\nexec %s "$@"\\n' '{command}' > {path}; chmod 755 {path}""")


@pytest.fixture
def hosts(tmp_path):
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "nft", "unshare", "runuser"))):
        pytest.skip("needs root, iproute2 and nftables: bash .ci/install-deploy")
    if subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode:
        pytest.skip("this machine refuses namespaces")
    with ExitStack() as stack:
        made = {
            name: stack.enter_context(closing(Host(tmp_path / name)))
            for name in (*ADDRESSES, "switch")
        }
        switch = made.pop("switch")
        switch.run("ip link add name switch up type bridge")
        for name, host in made.items():
            host.prepare()
            ends = f"name eth0 netns {host.pid} type veth peer name {name} netns {switch.pid}"
            subprocess.run(["ip", "link", "add", *ends.split()], check=True)
            switch.run(f"ip link set dev {name} master switch up")
            host.run(f"ip address add {ADDRESSES[name]}/24 dev eth0")
            host.run("ip link set dev eth0 up; ip link set dev lo up")
        yield made


def test_two_companies_get_from_nothing_to_a_verified_bundle(hosts, tmp_path):
    steps, post = list(STEP.finditer(PAGE)), tmp_path / "post"
    assert sum(step["code"] is not None for step in steps) == PAGE.count("```") / 2
    printed = []
    for step in steps:
        for file in re.findall(r"`(\S+)`", step["files"] or ""):
            hosts[step["source"]].run(f"cat {file} > {post}")
            hosts[step["target"]].run(f"cat {post} > {file}")
        for name in re.findall(r"\w+", step["hosts"] or ""):
            if "pip install" in step["code"]:
                hosts[name].install(step["code"])
            else:
                printed.append(hosts[name].run(step["code"]))

    assert re.search(r"(?m)^verified", printed[-1])
    digests = re.findall(r"Signed version 1 .*SHA-256 (\w+)", "".join(printed))
    assert len(digests) == 2 and len(set(digests)) == 1
    folder = tmp_path / "auditor/clone"
    report = fednode.verify(folder / "decision.fedproof", trust=folder / "manifest.txt")
    assert {"screen", "lookup", "wire"} <= {node.name for node in report.nodes}
    assert b"DE89" not in (folder / "decision.fedproof").read_bytes()
    assert hosts["bank"].run("cat peer/keys/*.key").count("fednode encrypted key") == 5
    assert hosts["bank"].run("find peer ! -user fednode") == ""
    dial = "timeout 1 bash -c '</dev/tcp/peer.bank.example/7401' && echo open || echo closed"
    assert [hosts[name].run(dial) for name in ("vendor", "auditor")] == ["open\n", "closed\n"]
