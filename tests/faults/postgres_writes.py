"""Failed writes in a PostgreSQL server. `python -m tests.faults.postgres_writes` runs them all."""

import re
import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count, product
from pathlib import Path

import fednode
from fednode.errors import StorageFailure
from fednode.peer.directory import init_directory
from tests.faults.load import LARGE, THRESHOLD, Told, proposal
from tests.support.peers import BANK, configure, eventually
from tests.support.postgres import execute, new_server

WRITES = ("pwrite64", "pwritev", "write", "fsync", "fdatasync", "fallocate", "ftruncate")
# A backend writes and syncs its own WAL, unless the WAL writer gets there first.
SETTINGS = {
    "backend": {"wal_writer_delay": "10s"},
    "walwriter": {"wal_writer_delay": "1ms", "wal_writer_flush_after": 0},
}
PROCESSES = {
    "backend": "SELECT pid FROM pg_locks WHERE locktype = 'advisory' "
    "AND objid = current_schema()::regnamespace",
    "walwriter": "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'",
}


@contextmanager
def attached(pid, trace, *options):
    command = ["strace", "-y", "-p", str(pid), "-o", trace, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        try:
            said = strace.stderr.readline()
            assert "attached" in said, said
            yield
        finally:
            strace.terminate()


@contextmanager
def server_injector(root, process):
    with new_server(autovacuum="off", **SETTINGS[process]) as server:
        yield ServerInjector(root, server, process)


class ServerInjector:
    """Each run has a new store, in which a peer commits a small and a large node, and anchors."""

    def __init__(self, root, server, process):
        self._folder, self._trace = root / "bank", root / "trace"
        self._server, self._process = server, process

    def calls(self):
        """The kinds of write that the process makes."""
        self._run("stops")
        return sorted(set(re.findall(r"^(\w+)\(", self._trace.read_text(), re.MULTILINE)))

    def inject(self, call, number, error, then):
        """Returns what followed, or None if the process made fewer such calls."""
        return self._run(then, "-e", f"inject={call}:error={error}:when={number}")

    def _run(self, then, *options):
        url, told = self._server.new_store(), Told()
        shutil.rmtree(self._folder, ignore_errors=True)
        init_directory(self._folder, BANK)
        configure(self._folder, url, objects="objects", object_threshold=THRESHOLD)

        def commit(key, size):
            step = proposal(key, size)
            told.nodes[key] = (peer.commit(step).ref, step.fields)

        def anchor():
            told.heads.add(peer.anchor().note)

        actions = [partial(commit, "small", 10), partial(commit, "large", LARGE), anchor]
        with fednode.open(self._folder) as peer:
            # The commits then complete a stored subtree.
            peer.commit_many(proposal(f"early-{number}", 10) for number in range(14))
            anchor()
            # Each page that changes next goes whole into the WAL, and a crash replays only this.
            execute(url, "CHECKPOINT")
            walwriter, failed = self._pid(url, "walwriter"), False
            with self._traced(url, options):
                for action in actions:
                    failed |= not succeeds(action)
                    if failed and then == "stops":
                        break
            injected = re.search(r".*\(INJECTED\)", self._trace.read_text())
            assert injected or not failed
            # PostgreSQL restarts all its processes when it cannot write its WAL.
            if crashed := bool(injected and "/pg_wal/" in injected[0]):
                eventually(lambda: self._pid(url, "walwriter") not in (None, walwriter))
            if then == "goes on":
                # Other entries come first, in the place of any that were lost.
                for action in [partial(commit, "other", 10), anchor, *actions]:
                    eventually(partial(succeeds, action))
        told.check(self._folder)
        with fednode.open(self._folder) as peer:
            commit("after", 10)
            anchor()
            large = sum(len(node.fields["text"]) > THRESHOLD for node in peer.query(kind="tool"))
        told.check(self._folder)
        assert sum(path.is_file() for path in self._folder.glob("objects/bodies/*/*")) == large
        execute(url, f"DROP SCHEMA {execute(url, 'SELECT current_schema()')[0][0]} CASCADE")
        return injected and Counter(faults=1, reported=int(failed), restarts=int(crashed))

    @contextmanager
    def _traced(self, url, options):
        with ExitStack() as stack:
            if self._process == "walwriter":
                # A slow backend leaves the WAL of its open transaction to the WAL writer.
                slowly = ("-e", "trace=sendto", "-e", "inject=sendto:delay_exit=10ms")
                stack.enter_context(attached(self._pid(url, "backend"), "/dev/null", *slowly))
            pid, calls = self._pid(url, self._process), f"trace={','.join(WRITES)}"
            stack.enter_context(attached(pid, self._trace, "-e", calls, *options))
            yield

    def _pid(self, url, process):
        import psycopg

        with suppress(psycopg.OperationalError):
            return next((pid for (pid,) in execute(url, PROCESSES[process])), None)


def succeeds(action):
    try:
        action()
    except StorageFailure:
        return False
    return True


def fail_each_write(root):
    for process in PROCESSES:
        with server_injector(root, process) as injector:
            total = Counter()
            for call, error, then in product(
                injector.calls(), ("EIO", "ENOSPC"), ("stops", "goes on")
            ):
                for number in count(1):
                    if not (outcome := injector.inject(call, number, error, then)):
                        break
                    total += outcome + Counter({call: 1})
            assert total["faults"], f"the {process} wrote nothing"
            counts = ", ".join(f"{number} {name}" for name, number in sorted(total.items()))
            print(f"PostgreSQL's {process}: {counts}; nothing lost", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fail_each_write(Path(scratch))
