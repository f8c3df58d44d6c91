"""A fetch checks each answer while it arrives. Damage is a verdict, and a lost call is not."""

import pytest

import fednode
from fednode.errors import Malformed, Unreachable
from fednode.peer.directory import init_directory
from fednode.sdk.client.endpoint import Remote
from fednode.v1 import api_pb2 as api
from tests.support.audited import only_served, refs
from tests.support.peers import BANK, VENDOR

pytestmark = only_served

SECRET = "a value of the vendor's"


@pytest.fixture
def work(site, run):
    job = site.vendor.accept(run.delegate("screen", to=VENDOR), actor="screener")
    return job.commit("tool", "lookup", {"found": SECRET})


@pytest.fixture
def grants(site, run, work, audit):
    return audit.grant(run.lineage), audit.grant(work.lineage, by=site.vendor, reveal_all=True)


@pytest.fixture
def relay(monkeypatch):
    """Gives an owner's whole answer to `change`, which returns the chunks that arrive."""
    stream = Remote.stream

    def install(owner, change):
        def relayed(remote, request, reply):
            replies = stream(remote, request, reply)
            if remote.partition != owner or reply is not api.FetchResponse:
                return replies
            return changed(replies)

        def changed(replies):
            for chunk in change(b"".join(one.chunk for one in replies)):
                yield api.FetchResponse(chunk=chunk)

        monkeypatch.setattr(Remote, "stream", relayed)

    return install


def test_the_report_is_that_of_the_file_however_it_was_cut(run, work, grants, audit, relay):
    relay(BANK, lambda data: [b"", *(data[at : at + 7] for at in range(0, len(data), 7)), b""])
    for given in (grants[:1], grants):
        report = audit.fetch(run.lineage, *given).report
        assert report.verdict == ("verified" if given == grants else "insufficient")
        assert report.to_json() == audit.verify(expect=run.lineage).to_json()
        assert (work.ref in refs(*report.nodes)) == (given == grants)


@pytest.mark.parametrize("target", ["first", "second"])
def test_a_damaged_answer_is_invalid_and_is_not_written(run, work, grants, audit, relay, target):
    lineage = work.lineage if target == "first" else run.lineage
    for damage, code in (
        (lambda data: [data.replace(SECRET.encode(), SECRET.upper().encode())], "field"),
        (lambda data: [data[:-1]], "malformed"),
        (lambda data: [data, b"\0"], "malformed"),
        (lambda data: [], "malformed"),
    ):
        relay(VENDOR, damage)
        report = audit.fetch(lineage, *grants).report
        assert (report.verdict, report.nodes) == ("invalid", [])
        assert [finding.code for finding in report.findings] == [code]
        assert not audit.out.exists()


@pytest.mark.parametrize("error", [Unreachable, Malformed])
@pytest.mark.parametrize("end", [200, None], ids=["midway", "after the last byte"])
def test_a_call_that_fails_is_a_gap(run, work, grants, audit, relay, error, end):
    def broken(data):
        yield data[:end]
        raise error("the line dropped")

    relay(VENDOR, broken)
    fetched = audit.fetch(run.lineage, *grants)
    assert fetched.report.verdict == audit.verify(expect=run.lineage).verdict == "insufficient"
    assert [(gap.partition, gap.reason) for gap in fetched.gaps] == [(VENDOR, "the line dropped")]
    assert work.ref not in audit.left()
    assert isinstance(audit.refused(work.lineage, *grants), error)


def test_an_answer_that_the_pin_does_not_vouch_for_is_untrusted(run, grants, audit, tmp_path):
    init_directory(tmp_path / "other", BANK)
    trust = tmp_path / "other" / "federation.txt"
    fetched = fednode.fetch(run.lineage, grants=grants, trust=trust, out=audit.out)
    assert (fetched.report.verdict, fetched.report.nodes) == ("untrusted", [])
    assert not audit.out.exists()
