"""`fednode console`, and the demo that ends in the console."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import fednode
from fednode.peer.directory import init_directory
from tests.support.operations import served
from tests.support.peers import BANK, cli
from tests.support.ports import free_address

# The peer's host is 10.9.0.1, and the other is 10.9.0.2. Neither reaches anything else.
TWO_HOSTS = """
ip link set lo up
unshare --net sleep infinity & other=$!
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
there="nsenter --net=/proc/$other/ns/net"
ip link add here type veth peer name there netns $other
ip address add 10.9.0.1/24 dev here && ip link set here up
$there sh -c 'ip address add 10.9.0.2/24 dev there && ip link set there up'
read -r _ < <(fednode serve -C bank 2>serve.log)
get() { "$@" --silent --noproxy '*' --output /dev/null --write-out '%{http_code}\\n' || true; }
link=$(fednode console --token token) && echo "${link%%/console/*}" && get curl "$link"
link=$($there fednode console --token token) && echo "${link%%/console/*}"
get $there curl --cacert bank/keys/web.crt "$link"
get $there curl --header 'Host: localhost' "${link/https/http}"
"""


def who_opens(link):
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as browser:
        return browser.get(browser.get(link).url.join("who")).json()


def test_a_link_has_the_rights_of_whoever_asked(console_site, token, lineage):
    bank, reader = console_site.peers[BANK], token("reader", "ann", lineage=lineage)
    link = cli("console", "--token", reader).out.strip()
    assert link.startswith("http://127.0.0.1:")
    assert who_opens(link) == {"name": "ann", "scope": "reader", "lineage": lineage}
    for named, actor in (((), "operator"), (("--actor", "Zoë & co"), "Zoë & co")):
        made = cli("console", "-C", bank, "--json", *named).json
        assert who_opens(made["url"]) == {"name": actor, "scope": "owner", "lineage": ""}
    secure = cli("console", "-C", bank, "--https").out.strip()
    assert secure.startswith("https://")
    # As a proxy that ends TLS, and adds no header, passes it on.
    relayed = httpx.get(secure.replace("https:", "http:"), trust_env=False, timeout=60)
    assert (relayed.status_code, relayed.cookies) == (403, {})
    assert "not 'bob'" in cli("console", "--token", reader, "--actor", "bob", expect=2).err
    assert link.partition("code=")[2] not in console_site.peers.log(BANK).read_text()


def test_the_command_says_why_there_is_no_console(tmp_path):
    bank, token = init_directory(tmp_path / "bank", BANK, web="").path, tmp_path / "token"
    assert "not a peer's directory" in cli("console", "-C", tmp_path, expect=2).err
    assert "not being served" in cli("console", "-C", bank, expect=2).err
    with served(bank), fednode.connect(bank) as owner:
        owner.create_token("reader", "ann", out=token)
        assert "no web port" in cli("console", "-C", bank, expect=2).err
    assert "has no `url`" in cli("console", "--token", token, expect=2).err
    keys = json.loads(token.read_text())
    for scheme, why in (("http", "must start with https"), ("https", "gave no answer")):
        web = {"url": f"{scheme}://{free_address()}", "url_certificate": keys["certificate"]}
        token.write_text(json.dumps(keys | web))
        assert why in cli("console", "--token", token, expect=2).err


def test_plain_http_is_only_for_loopback(tmp_path):
    isolated = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*isolated, "ip", "link"], capture_output=True, check=False).returncode:
        pytest.skip("needs root, to make network namespaces, and iproute2")
    ports = {"listen": "0.0.0.0:7401", "api": "0.0.0.0:7402", "web": "0.0.0.0:7443"}
    bank = init_directory(tmp_path / "bank", BANK, advertise="10.9.0.1", **ports).path
    with fednode.open(bank) as owner:
        owner.create_token("approver", "ann", out=tmp_path / "token")
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = [*isolated, "bash", "-ec", TWO_HOSTS]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, timeout=120).split()
    assert printed == [b"http://127.0.0.1:7443", b"303", b"https://10.9.0.1:7443", b"303", b"000"]


def test_the_demos_wire_goes_through_once_it_is_approved():
    # A shell's background job ignores Ctrl-C, and so would the demo.
    command = ["env", "--default-signal=INT", sys.executable, "-m", "fednode", "demo", "--console"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as demo:

        def until(word):
            lines = []
            while not lines or word not in lines[-1]:
                lines.append(demo.stdout.readline())
                assert lines[-1], lines
            return "".join(lines)

        try:
            story = until("Ctrl-C")
            assert who_opens(re.search(r"http://\S+", story)[0])["name"] == "treasurer"
            with fednode.connect(token := re.search(r"--token (\S+)", story)[1]) as treasurer:
                treasurer.approve(next(iter(treasurer.query(kind="refusal"))))
            assert "25,000  admitted" in until("Ctrl-C")
        finally:
            os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait(60) == 0
    assert not Path(token).exists()
    for pid in re.findall(r"process ([0-9]+)", story):
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_the_json_api_loads_nothing_of_the_consoles_pages():
    code = "import sys, fednode.web.application; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "fednode.web.json_api.routes" in loaded
    assert not loaded & {"jinja2", "fednode.web.console.pages"}
