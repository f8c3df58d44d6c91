"""Publishing a log, and checking anchors from what was published."""

import os
import subprocess
import threading
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import httpx
import pytest

from fednode.errors import BadFile, Damaged, InvalidInput, NoAnswer, Unauthenticated
from fednode.federation.anchoring.publication import LogReader, publish, published_tree
from fednode.proof.anchors import verify_anchor_since
from fednode.store.blobs.locations import objects_at
from fednode.tlog import merkle
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.encoding import to_base64
from fednode.tlog.note import Note
from fednode.tlog.tiles import new_tiles
from tests.support.peers import BANK, VENDOR
from tests.support.s3 import s3, s3_server, set_aws  # noqa: F401
from tests.support.tlog_files import read_entries
from tests.support.trust import make_federation

WORLD = make_federation(BANK, VENDOR)
ORIGIN = WORLD[BANK].origin


class History:
    def __init__(self, size, differs_at=None):
        self.ids = [sha256(b"%d %d" % (n, n == differs_at)).digest() for n in range(size)]
        read = merkle.memory_reader([merkle.leaf_hash(id) for id in self.ids])
        self.log = LogReader(lambda: size, lambda start, end: self.ids[start:end], read)

    def root(self, size):
        return merkle.range_root(0, size, self.log.read)

    def anchor(self, size, world=WORLD, **options):
        return world.head(BANK, size, self.root(size), **options)

    def publish(self, size, objects, **options):
        return publish(Note.parse(self.anchor(size, **options)), self.log, objects)


class Memory:
    location = "memory"

    def __init__(self):
        self.files, self.written = {}, []
        self.get = self.files.get
        self.before_put = lambda name: None

    def publish(self, name, data, *, replacing=None):
        self.before_put(name)
        if self.files.get(name) != replacing:
            return False
        self.files[name] = data
        self.written.append(name.removeprefix(f"{ORIGIN}/"))
        return True


@pytest.fixture(scope="module")
def long():
    return History(70_000)


@pytest.fixture
def web(tmp_path):
    """Serves `tmp_path`, and keeps the paths that were asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def check(new, old, objects, world=WORLD):
    trees = objects and partial(published_tree, objects=objects)
    report = verify_anchor_since(new, old, world.federation, trees)
    return " ".join([report.verdict, *(finding.code for finding in report.findings)])


def whole_size(objects, history):
    """The published size, once every tile and bundle under it is seen to be right."""
    head = Checkpoint.parse(Note.parse(objects.get(f"{ORIGIN}/checkpoint")).text)
    ids = []
    for tile in new_tiles(0, head.size):
        hashes = [history.log.read(8 * tile.level, tile.start + at) for at in range(tile.width)]
        assert objects.get(f"{ORIGIN}/{tile.path}") == b"".join(hashes)
        if tile.level == 0:
            ids += read_entries(objects.get(f"{ORIGIN}/{tile.entries_path}"))
    assert ids == history.ids[: head.size]
    return head.size


def test_a_growing_log_writes_each_tile_once(long):
    objects, sizes = Memory(), [1, 255, 256, 257, 65_535, 65_536, 65_537, 69_999, 70_000]
    for size in sizes:
        objects.written.clear()
        assert long.publish(size, objects) == size == whole_size(objects, long)
    assert objects.written == ["tile/entries/273.p/112", "tile/0/273.p/112", "checkpoint"]
    # Nothing was published at the last three sizes, so wider tiles must serve.
    for new in [*sizes, 300, 66_000, 69_990]:
        for old in (0, *sizes, 12_345):
            wanted = "verified" if old <= new else "insufficient too-old"
            assert check(long.anchor(new), long.anchor(old), objects) == wanted


@pytest.mark.parametrize("path", ["0/048", "1/000", "0/273.p/112", "1/001.p/17", "2/000.p/1"])
def test_a_tile_that_is_altered_or_missing_never_verifies(long, path):
    objects, name = Memory(), f"{ORIGIN}/tile/{path}"
    long.publish(70_000, objects)
    verdict = partial(check, long.anchor(70_000), long.anchor(12_345), objects)
    good = objects.files.pop(name)
    assert verdict() == "insufficient not-extended"
    for bad in (good[:-1] + bytes([good[-1] ^ 1]), good[:-1], good + bytes(32), b""):
        objects.files[name] = bad
        assert verdict() == "invalid bad-proof"


def test_histories_that_differ(long):
    objects, other = Memory(), History(600, differs_at=3)
    long.publish(600, objects)
    assert check(long.anchor(600), other.anchor(300), objects) == "invalid fork"
    assert check(other.anchor(600), other.anchor(300), objects) == "invalid bad-proof"
    assert check(long.anchor(600), other.anchor(600), None) == "invalid fork"
    assert check(long.anchor(600), long.anchor(600), None) == "verified"
    assert check(long.anchor(600), long.anchor(300), None) == "insufficient not-extended"
    bare = long.anchor(600, cosigners=[])
    assert check(bare, long.anchor(300), objects) == "insufficient no-quorum"
    vendors = WORLD.head(VENDOR, 300, long.root(300))
    assert check(long.anchor(600), vendors, objects) == "insufficient not-extended"
    forged = long.anchor(300).replace(b"\n300\n", b"\n301\n")
    assert check(long.anchor(600), forged, objects) == "invalid bad-signature"


def test_a_retired_keys_anchor_counts_only_if_it_is_extended(long):
    objects = Memory()
    later = WORLD.change(WORLD[BANK].rotated("log"), heads=[long.anchor(400)])
    long.publish(600, objects, world=later)
    new = long.anchor(600, later)
    assert check(new, long.anchor(300, cosigners=[]), objects, later) == "verified"
    stolen = History(300, differs_at=3).anchor(300, cosigners=[])
    assert check(new, stolen, objects, later) == "untrusted retired-key"


def test_a_new_generation_is_published_beside_the_old(long):
    objects, recovered = Memory(), History(700, differs_at=500)
    long.publish(600, objects)
    later = WORLD.change(WORLD[BANK].next_generation(), heads=[long.anchor(600)])
    recovered.publish(700, objects, world=later)
    assert whole_size(objects, long) == 600
    new = recovered.anchor(700, later)
    assert check(new, long.anchor(500), objects, later) == "verified"
    assert check(new, long.anchor(600), objects, later) == "insufficient not-extended"
    assert check(long.anchor(600), new, objects, later) == "insufficient too-old"


def test_a_failure_at_any_write_leaves_a_whole_log(long):
    for failing in count():
        objects, puts = Memory(), count()
        long.publish(200, objects)

        def fail(name, puts=puts, failing=failing):
            if next(puts) == failing:
                raise NoAnswer("down")

        objects.before_put = fail
        try:
            long.publish(800, objects)
            break
        except NoAnswer:
            assert whole_size(objects, long) == 200
        assert long.publish(900, objects) == 900 == whole_size(objects, long)
    assert failing == 10


def test_a_slow_writer_does_not_undo_a_faster_one(long):
    objects = Memory()

    def overtake(name):
        if name.endswith("checkpoint"):
            objects.before_put = lambda name: None
            long.publish(600, objects)

    objects.before_put = overtake
    assert long.publish(300, objects) == 600 == whole_size(objects, long)


def test_a_flipped_id_is_not_published():
    history, objects = History(600), Memory()
    history.ids[300] = bytes(32)
    with pytest.raises(Damaged):
        history.publish(600, objects)
    assert objects.written == ["tile/entries/000", "tile/0/000"]


@pytest.mark.parametrize("kind", ["directory", "s3"])
def test_a_real_store_only_moves_forwards(long, kind, tmp_path, request):
    location = request.getfixturevalue("s3") if kind == "s3" else str(tmp_path / "new/public")
    objects, name = objects_at(location, writing=True), f"{ORIGIN}/checkpoint"
    long.publish(300, objects)
    for cosigners in ([], [VENDOR], []):
        long.publish(600, objects, cosigners=cosigners)
    assert long.publish(400, objects) == 600
    for rival in (History(700, differs_at=3), History(500)):
        with pytest.raises(BadFile, match="does not contain"):
            rival.publish(len(rival.ids), objects)
    assert not objects.publish(name, b"first")
    assert not objects.publish(name, b"next", replacing=long.anchor(300))
    assert objects.get(name) == long.anchor(600)
    assert whole_size(objects, long) == 600
    for place in (location, f"{location}/{ORIGIN}/"):
        assert check(long.anchor(600), long.anchor(7), objects_at(place)) == "verified"
    assert objects.publish(f"{ORIGIN}/tile/0/002", b"of another history")
    with pytest.raises(BadFile, match="not this log's"):
        long.publish(800, objects)


def test_s3_is_read_with_no_key(long, s3, s3_server, monkeypatch):  # noqa: F811
    long.publish(300, objects_at(s3, writing=True))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(Unauthenticated):
        long.publish(301, objects_at(s3, writing=True))
    set_aws(monkeypatch, s3_server)
    url = s3.replace("s3:/", s3_server)
    for location in (s3, url):
        assert check(long.anchor(300), long.anchor(7), objects_at(location)) == "verified"
    headers = httpx.get(f"{url}/{ORIGIN}/checkpoint").headers
    assert headers["cache-control"] == "no-cache"
    assert headers["content-type"] == "text/plain; charset=utf-8"
    with pytest.raises(BadFile):
        check(long.anchor(300), long.anchor(7), objects_at("s3://no-such-bucket"))


def test_no_key_is_ever_sought_from_a_metadata_service(web, monkeypatch):
    pytest.importorskip("obstore")
    set_aws(monkeypatch, web.url, AWS_SKIP_SIGNATURE="false")
    with pytest.raises(Unauthenticated):
        objects_at("s3://audit", writing=True)
    assert objects_at("s3://audit").get("checkpoint") is None
    assert web.asked == ["/audit/checkpoint"]


def test_tiles_over_http(long, web, tmp_path):
    long.publish(600, objects_at("public", tmp_path, writing=True))
    assert check(long.anchor(600), long.anchor(7), objects_at(f"{web.url}/public")) == "verified"
    with pytest.raises(BadFile):
        check(long.anchor(600), long.anchor(7), objects_at(f"{web.url}/elsewhere"))
    with pytest.raises(NoAnswer, match="301"):
        objects_at(web.url).get("public")


@pytest.mark.parametrize(
    "location", ["", "a\0", "ftp://x", "s3://", "s3://k:secret@b", "s3://b/..", "http://127.0.0.1"]
)
def test_a_bad_location_is_refused(location):
    with pytest.raises(InvalidInput) as raised:
        objects_at(location, writing=True)
    assert "secret" not in str(raised.value)


@pytest.mark.usefixtures("go_verifier")
def test_go_reads_our_tiles(long, tmp_path):
    objects, sizes = Memory(), [1, 256, 12_345, 65_536, 69_999]
    long.publish(70_000, objects)
    for name, data in objects.files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    environment = {"HOME": str(tmp_path), **os.environ}
    environment |= {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode", "CGO_ENABLED": "0"}
    source = Path(__file__).parents[2] / "go/tiles/main.go"
    command = ["go", "run", source, tmp_path / ORIGIN, *map(str, sizes)]
    roots = subprocess.check_output(command, env=environment, text=True).split()
    assert roots == [to_base64(long.root(size)) for size in sizes]
