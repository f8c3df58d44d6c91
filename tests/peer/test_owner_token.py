"""The owner's secret, while a restore replaces it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

from fednode.peer import owner_token
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import SERVING
from fednode.peer.open import OpenPeer
from fednode.rpc.credentials import OWNER_TOKEN, secret_in
from tests.support.peers import BANK


class WatchedLock:
    def __init__(self, lock, contended):
        self._lock, self._contended = lock, contended

    def __enter__(self):
        if self._lock.locked():
            self._contended.set()
        self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()


def test_whoever_is_refused_finds_the_new_secret_in_the_file(tmp_path, monkeypatch):
    file = init_directory(tmp_path, BANK).path / OWNER_TOKEN
    write_file, has_asked, asked = owner_token.write_file, Event(), []

    def ask():
        answer = token.accepts(old), secret_in(file)
        has_asked.set()
        return answer

    def write_late(*arguments, **options):
        asked.append(pool.submit(ask))
        assert has_asked.wait(60)
        write_file(*arguments, **options)

    with closing(OpenPeer(tmp_path, SERVING)) as peer, ThreadPoolExecutor() as pool:
        token = owner_token.OwnerToken(peer)
        token.keep_true(peer.directory.config.api)
        old = secret_in(file)
        assert token.accepts(old)
        token._lock = WatchedLock(token._lock, has_asked)
        monkeypatch.setattr(owner_token, "write_file", write_late)
        peer.coordinator.partition.hold.era = "restored"
        token.keep_true()
        is_accepted, found = asked[0].result(60)
        assert not is_accepted
        assert found != old and token.accepts(found)
