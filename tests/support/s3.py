"""A real S3 server, SeaweedFS, on loopback. Import both fixtures into a test module."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.peers import eventually
from tests.support.ports import free_port

BUCKET, KEY, SECRET = "audit", "test-key", "test-secret"
INSTALLED = Path(__file__).parents[2] / "build/seaweedfs/bin"
SERVICES = ("master", "volume", "filer", "s3")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The endpoint's URL. Anyone may read, and a bucket is made by the first write to it."""
    weed = shutil.which("weed") or shutil.which("weed", path=INSTALLED)
    if weed is None:
        pytest.skip("needs SeaweedFS: bash .ci/install-s3")
    store = pytest.importorskip("obstore.store")
    folder = tmp_path_factory.mktemp("s3")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identities = [
        {"name": "peer", "credentials": credentials, "actions": ["Admin", "Read", "List", "Write"]},
        {"name": "anonymous", "actions": ["Read"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = {f"{one}.port{kind}": free_port() for one in SERVICES for kind in ("", ".grpc")}
    options = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 16,
        "master.peers": "none",
        "volume.max": 32,
        "volume.minFreeSpace": "10MiB",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        try:
            return httpx.get(f"{endpoint}/healthz", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with (folder / "log").open("wb") as log:
        environment = {"HOME": str(folder), "TMPDIR": str(folder)}
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        eventually(is_ready)
        config = {"endpoint": endpoint, "access_key_id": KEY, "secret_access_key": SECRET}
        patient = {"allow_http": True, "timeout": "120s"}
        bucket = store.S3Store(BUCKET, config=config, client_options=patient)
        # A new server stalls one of its first writes for some seconds. Let it be one of these.
        for name in ("first", "second"):
            bucket.put(f"warm/{name}", bytes(9000), mode="create")
        yield endpoint
    finally:
        process.kill()
        process.wait()
        for name, port in ports.items():
            for left in Path("/tmp").glob(f"seaweedfs-{name.partition('.')[0]}*-{port}.sock"):
                left.unlink()


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    """A fresh location, with the environment set to write there."""
    set_aws(monkeypatch, s3_server, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
    return f"s3://{BUCKET}/{tmp_path.name}"


def set_aws(monkeypatch, endpoint, **more):
    """Whatever the client does, it can then reach nothing but `endpoint`."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    addresses = {"AWS_ENDPOINT_URL": endpoint, "AWS_METADATA_ENDPOINT": f"{endpoint}/metadata"}
    for name, value in {**addresses, **more}.items():
        monkeypatch.setenv(name, value)
