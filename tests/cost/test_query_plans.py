"""No statement reads more as the store grows, on either database, unless it is listed here.

A new statement fails a test until `use_everything` issues it. Its plan is then checked.
"""

import re
from contextlib import closing

import pytest

import fednode
from benchmarks.shapes import POLICY, RUN, chain, store
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.graph.fields.json_forms import DIGEST_PREFIX
from fednode.sdk.client.client import ask, in_run
from fednode.store.sql.sqlite import Sqlite
from fednode.store.store import Store
from fednode.store.tables.access import LoggedAccess
from fednode.store.tables.facets import facets_of
from fednode.store.tables.foreign import ForeignNode, LaterAnchor
from fednode.store.tables.log import WatchedHeads
from fednode.store.tables.nodes import Filter
from fednode.store.tables.runs import IS_TRANSITION
from fednode.store.tables.spans import HeldSpan
from fednode.tlog.checkpoint import Checkpoint
from fednode.v1 import api_pb2 as api
from tests.support.peers import BANK, VENDOR, configure
from tests.support.postgres import execute
from tests.support.sites import NEVER

pytest.importorskip("psycopg_pool")

from fednode.store.sql.postgres import Postgres
from tests.cost import plans, statements

# Every statement of these is linear on purpose, or reads none of the store's tables.
LINEAR_FILES = {
    "peer/admin/backup.py": "A backup copies everything.",
    "partition/fsck/": "fsck checks everything.",
    "store/sql/copying.py": "A backup or a move copies everything.",
    "replication/rebuilding/state.py": "A snapshot holds everything.",
    "store/upgrade.py": "The migration runs once.",
    "store/sql/postgres.py": "It reads the server's catalogue and settings.",
    "store/sql/postgres_files.py": "It reads the server's catalogue.",
    "store/sql/postgres_indexes.py": "fsck checks everything.",
    "store/sql/postgres_sessions.py": "It takes the lock, and reads and writes `meta` by name.",
    "store/sql/postgres_settings.py": "It reads and sets the server's settings.",
    "store/scrubbing.py": "It copies whole tables, a few rows at a time.",
    "store/sql/sqlite.py": "It reads the file's catalogue.",
}
# By a part of the statement, those that may read a whole table.
LINEAR = {
    "SELECT * FROM discards": "A sweep empties it.",
    "SELECT DISTINCT object FROM extents": "A backup copies every object.",
    "FROM kept_sums ORDER BY number": "It has a row for each sum that an erasure has closed.",
    "UNION SELECT strand, 0 FROM pieces": "fsck checks everything.",
    "FROM forks": "It has a row for each log at most.",
    "FROM watched_logs": "It has a row for each log.",
    "SELECT note FROM anchors ORDER BY": "It has two rows for each log.",
    "SELECT DISTINCT origin FROM foreign_heads": "It is read once, as the peer opens.",
    "FROM foreign_nodes WHERE body IS NOT NULL": "Erasing every delegated run takes them all.",
    "OR substr(lineage, 1, ?) = ?": "A setting bounds the spans that wait.",
    "sum(size) FROM held_spans": "A setting bounds the spans that wait.",
    "(time >= ? OR kind IN (?, ?))": "A compaction looks at the whole log.",
    "name FROM lineages ORDER BY number": "An operator confirms a restore once.",
}
# Those that may read all that lies under the first columns of an index, but no whole table.
BY_GROUP = {
    "FROM marks WHERE role = ?\0": "Each is wanted: the governed fields, or a compaction's pins.",
    "SELECT position FROM nodes WHERE lineage IN": "It lists these runs, or filters them.",
    "WHERE lineage = ? AND position + 0 < ?": "It passes only what is newer than `at`.",
    "WHERE lineage = number AND position + 0 < ?": "It passes only what is newer than `at`.",
    "SELECT child FROM edges WHERE parent IN": "It lists their children, or filters them.",
    "FROM held_spans WHERE lineage = ?\0": "Each enters the log as its run ends.",
    "FROM replies WHERE answered IN": "Each is erased with the run that it answers.",
    "DELETE FROM anchors WHERE origin = ?": "It has two rows for each log.",
    "SELECT DISTINCT anchor FROM foreign_heads": "Only a change of the manifest leads to it.",
    "SET anchor = NULL WHERE origin = ?": "Only a change of the manifest leads to it.",
}
# Any read of a body joins a revision for each time that it lost a field, and its shares.
ROWS_OF_A_NODE = re.compile(r"(revisions\w*|shares_pkey|shares USING PRIMARY KEY) \(node ?=")


def use_everything(bank, vendor, folder):
    bank.set_policy(POLICY + "[[rule]]\nname = 'any'\nrequire = 'size(state) >= 0'\n")
    nodes = store(bank, chain(RUN, 1000))
    store(bank, (Proposal("tool", f"{BANK}/jobs/{n}", "job", queued=True) for n in range(200)))
    work(bank, vendor)
    read(bank, nodes[700])
    bank.anchor(unwitnessed=True)
    administer(bank, nodes[700], folder)
    count(bank)
    wait_for_approvers(bank)
    bank.endpoint._peer.coordinator.partition.store.write(as_daemons_do)


def work(bank, vendor):
    run = bank.run(RUN, actor="agent")
    run.call("tool", "read", lambda: 1, key="read", labels=["pii"])
    with pytest.raises(fednode.Refused) as raised:
        run.commit("tool", "wire", {"amount": 5000})
    bank.approve(raised.value.refusal, actor="boss")
    run.commit("tool", "wire", {"amount": 5000})
    bank.send([api.Proposal(kind="tool", lineage=RUN, name="x", run_labels=True, peer_places=True)])
    run.commit("tool", "unlock", {"pin": DIGEST_PREFIX})
    run.mutate("limit", 1)
    run.delegate("help", to=BANK)
    run.commit("tool", "large", {"text": "x" * 5000})
    for turn in range(200):
        said = bank.run(f"{BANK}/chats/{turn // 2}").commit("tool", "say", {"a": "y" * 3000})
    bank.endpoint._peer.coordinator.partition.store.shared_value(said.index, "a", bool)
    bank.erase(said, ["a"])
    bank.run(f"{BANK}/chats/last").commit("tool", "say", {"a": "y" * 3000})
    with bank.claim_next(f"{BANK}/jobs") as claim:
        claim.label("done")
    run.close()
    bound = bank.run(f"{BANK}/bound")
    bound.bind({"nodes": ["a"], "parentEdges": {"a": ["a"]}, "terminalNode": "a"})
    bound.commit("tool", "a")
    bound.commit("tool", "a")
    order = vendor.run(f"{VENDOR}/run").delegate("help", to=BANK, fields={"name": "Ada Lovelace"})
    with bank.accept(order.ref) as job:
        job.reply(done=True)
    bank.erase(job.lineage, ["name"])


def read(bank, node):
    bank.status()
    bank.get(bank.expand(node.header.ref.id.hex()[:12]))
    filters = [{}, {"kind": "tool"}, {"kind": "refusal"}, {"zone": "default"}]
    for asked in [*filters, {"since": 1, "until": node.header.core.time}, {"pending": "overdue"}]:
        for lineage in ("", RUN, f"{BANK}/jobs", f"{BANK}/delegated"):
            ask(bank, lineage=lineage, limit=3, **asked)
    for status in ("open", "waiting", "failed"):
        list(bank.runs(RUN, status=status))
    bank.endpoint.call(api.ListRunsRequest(name="turn", before=1200), api.ListRunsResponse)
    ask(bank, children_of=node.ref)
    ask(bank, descendants_of=node.ref, at=node.index + 3)
    ask(bank, lineage=RUN, label_gains=True)
    ask(bank, lineage=RUN, label_sources=True)
    ask(bank, lineage=RUN, secrets_of=["wire"])
    (refusal,) = in_run(bank, RUN, kind="refusal")
    for at in (refusal.index + 1, bank.status()["size"]):
        in_run(bank, RUN, run_ends=True, at=at)


def administer(bank, node, folder):
    bank.revoke_token(bank.create_token("agent", "agent", out=folder / "token"))
    bank.create_grant(f"{BANK}/bound", out=folder / "grant")
    list(bank.access_log())
    for _ in range(2):
        bank.erase(node, ["said"])
    bank.erase(node, ["n"])
    bank.disclose(f"{BANK}/bound", out=folder / "run.fedproof")
    bank.disclose(f"{BANK}/jobs", out=folder / "list.fedproof", show="runs")
    bank.compact("0s")


def wait_for_approvers(bank):
    terms = "require = 'approved'\napprovals = 2\napproval_expires = '1h'\n"
    bank.set_policy(f"[[rule]]\nname = 'two'\nwhen = 'node.kind == \"tool\"'\n{terms}")
    with pytest.raises(fednode.Refused) as raised:
        bank.commit(Proposal("tool", f"{BANK}/waiting", "wire"))
    bank.approve(raised.value.refusal, actor="boss")
    bank.status()


def count(bank):
    bank.set_policy("[[total]]\nname = 'paid'\nadd = 'fields.amount'\nper = 'run'\n")
    store(
        bank,
        (
            Proposal("tool", f"{BANK}/paid/{n % 200}", "pay", fields={"amount": 1})
            for n in range(400)
        ),
    )
    bank.erase(f"{BANK}/paid", ["amount"])
    bank.erase(bank.run(f"{BANK}/paid/0").commit("tool", "pay", {"amount": 1}), ["amount"])
    bank.totals()
    bank.count_refusals()


def as_daemons_do(tables):
    """What only a served peer's timers and other members' calls would lead to."""
    span, origin = HeldSpan(RUN, "span", "parent", 1, 1), f"{VENDOR}/log"
    spans, foreign, heads = tables.held_spans, tables.foreign, tables.heads
    tables.runs.newest(tables.nodes.lineage_number(RUN), tables.nodes.size(), 1, IS_TRANSITION)
    # On a table of one row, any plan is as good as another.
    for number, header in tables.nodes.entries(range(200)):
        spans.put(span._replace(span=str(number), parent=str(number + 1)), api.CommitRequest())
        foreign.keep(ForeignNode(header, None, number, [], origin, number, b""))
        tables.accesses.add(LoggedAccess(1, 1, "", "", 0, ""))
    reply = tables.nodes.at(tables.nodes.matching(Filter(tables.nodes.size(), kind="reply"))[0])
    foreign.keep(ForeignNode(reply.header, tables.body(reply), 0, [], origin, 0, b""))
    spans.put(span, api.CommitRequest())
    spans.requeue(span, 2)
    spans.proposals(span)
    spans.still_waiting(RUN, "span")
    spans.get(RUN, "span")
    spans.inside(RUN, "parent")
    spans.oldest()
    for number in range(200):
        tables.arrivals.add(bytes([number]), 1)
    tables.arrivals.era_of(b"")
    spans.remove(span)
    foreign.unwitnessed_heads(origin, 1, 1)
    foreign.set_later_anchor(origin, 1, LaterAnchor(b"", []))
    foreign.later_anchor(origin, 1)
    foreign.later_anchors(origin)
    foreign.backed_heads(origin, 0, 2, 1)
    foreign.drop_later_anchor(origin, b"")
    heads.put_watch(origin, WatchedHeads())
    heads.put_fork(origin, b"")
    tables.timestamps.add(Checkpoint(origin, 1, bytes(32)), b"")
    tables.secrets.token(b"")
    tables.secrets.grant(b"")
    tables.meta.delete_between("packet ", "packet 1")
    tables.nodes.run_length(1)
    facets_of(tables.session, BANK, 0)
    tables.extents.any_under("packs/")
    tables.extents.rename("old", "new")
    tables.extents.starts_in("new")


@pytest.fixture(scope="module")
def issued(tmp_path_factory, postgres_server):
    """By database: each statement, and the reads in its plan that are not bounded."""
    found = {}
    for name, url in (("sqlite", ""), ("postgresql", postgres_server.new_store())):
        folder = tmp_path_factory.mktemp(name)
        with LocalFederation(folder, [BANK, VENDOR]) as peers:
            shelves = {key: str(folder / key) for key in ("objects", "cold")}
            configure(peers[BANK], store=url, object_threshold=4096, **shelves)
            peers.start(VENDOR, anchor_every=NEVER)
            with (
                statements.collecting() as collected,
                fednode.open(peers[BANK]) as bank,
                fednode.connect(peers[VENDOR]) as vendor,
            ):
                use_everything(bank, vendor, folder)
        if url:
            execute(url, "ANALYZE")
        database = Postgres(url, lease=60) if url else Sqlite(peers[BANK] / "store.sqlite")
        unbounded = plans.on_postgresql if url else plans.on_sqlite
        with closing(database.snapshot()) as session:
            found[name] = {
                one: [
                    read
                    for read in unbounded(session, one.sql, one.params)
                    if not ROWS_OF_A_NODE.search(read.plan)
                ]
                for one in collected.values()
                if not is_in_linear_file(one)
            }
    return found


def is_in_linear_file(statement):
    return statement.file.startswith(tuple(LINEAR_FILES))


def has(statement, parts):
    """A NUL in a part stands for the statement's end."""
    return any(part in statement.sql + "\0" for part in parts)


def is_allowed(statement, read):
    return has(statement, LINEAR) or (has(statement, BY_GROUP) and not read.is_whole)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_every_plan_is_bounded(issued, database):
    unbounded = [
        f"{one.file}: {one.sql:.300}\n    {reads}"
        for one, reads in issued[database].items()
        if not all(is_allowed(one, read) for read in reads)
    ]
    assert not unbounded, "\n".join(unbounded)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_every_statement_in_the_source_is_checked_or_listed(issued, database):
    unchecked = [
        f"{one.file}: {one.sql!r}"
        for one in statements.in_source()
        if not (is_in_linear_file(one) or has(one, LINEAR))
        and not statements.is_issued(one, issued[database])
    ]
    assert not unchecked, "\n".join(unchecked)


def test_nothing_is_listed_without_need(issued):
    source = list(statements.in_source())
    needing = [one for found in issued.values() for one, reads in found.items() if reads]
    needing += (one for one in source if not statements.is_issued(one, issued["sqlite"]))
    assert [
        part for part in LINEAR | BY_GROUP if not any(has(one, [part]) for one in needing)
    ] == []
    assert [file for file in LINEAR_FILES if not any(file in one.file for one in source)] == []


@pytest.mark.parametrize(
    "where",
    ["time = ?", "lineage = ? AND time = 1", "position > ?", "lineage = ? ORDER BY time LIMIT 1"],
)
def test_a_scan_is_noticed(store_url, tmp_path, where):
    database = Postgres(store_url, lease=60) if store_url else Sqlite(tmp_path / "store")
    with closing(Store(database, BANK, "sha256")), closing(database.snapshot()) as session:
        unbounded = plans.on_postgresql if store_url else plans.on_sqlite
        assert unbounded(session, f"SELECT header FROM nodes WHERE {where}", (1,))
