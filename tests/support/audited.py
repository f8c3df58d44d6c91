"""An auditor who fetches from the served peers, for the tests of grants and disclosures."""

import itertools

import pytest

import fednode
from fednode.graph.header import Header
from fednode.proof.trusted_core.framing import read_records


class Audit:
    def __init__(self, site, folder):
        self.site = site
        self.trust = site.peers.manifest
        self.out = folder / "out.fedproof"
        self._files = (folder / f"{number}.grant" for number in itertools.count())

    def grant(self, lineage=None, *, by=None, **terms):
        file = next(self._files)
        self.last_grant = (by or self.site.bank).create_grant(lineage, out=file, **terms)
        return file

    def fetch(self, target, *grants, **options):
        target = getattr(target, "ref", target)
        return fednode.fetch(target, grants=grants, trust=self.trust, out=self.out, **options)

    def refused(self, target, *grants, **options):
        with pytest.raises(fednode.FednodeError) as raised:
            self.fetch(target, *grants, **options)
        return raised.value

    def verify(self, **expected):
        return fednode.verify(self.out, trust=self.trust, **expected)

    def records(self):
        with self.out.open("rb") as stream:
            return list(read_records(stream))

    def left(self):
        """The ref of each node in the file outside `_policy`, whatever a verifier makes of it."""
        headers = [Header.load(one.entry.header) for one in self.records() if one.HasField("entry")]
        return {str(header.ref) for header in headers if "/_policy" not in header.core.lineage}


@pytest.fixture
def audit(site, tmp_path):
    return Audit(site, tmp_path)


only_served = pytest.mark.parametrize("site", ["served"], indirect=True)


def refs(*nodes):
    return {node.ref for node in nodes}


def files_holding(directory, needles):
    return sorted(
        file.name
        for file in directory.rglob("*")
        if file.is_file() and any(map(file.read_bytes().__contains__, needles))
    )
