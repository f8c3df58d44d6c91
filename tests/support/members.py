"""Served peers whose operators change the manifest, with the commands run in this process."""

import io
import json
from contextlib import closing, redirect_stdout
from functools import partial

import pytest

import fednode
from fednode import Proposal
from fednode.cli.main import app
from fednode.daemon.local import LocalFederation
from fednode.errors import (
    UnpinnedCertificate,
)
from fednode.federation.transport import GrpcTransport
from fednode.peer.directory import PeerDirectory
from fednode.trust.certificate import pem_to_der
from fednode.v1 import peer_pb2 as rpc
from tests.support.peers import BANK, VENDOR, eventually

RUN = f"{BANK}/run"


def command(*arguments):
    with redirect_stdout(io.StringIO()) as out:
        app([*map(str, arguments), "--json"], standalone_mode=False)
    return json.loads(out.getvalue())


class Members(LocalFederation):
    def __init__(self, root, prefixes):
        super().__init__(root, prefixes)
        self.listed = list(prefixes)
        self.next = self.root / "next.txt"
        self.bundles = []

    def serve(self, *prefixes):
        for prefix in prefixes:
            config = self[prefix] / "fednode.toml"
            config.write_text(config.read_text().replace("every = 1.0", "every = 0.1"))
        self.start(*prefixes, anchor_every=3600)

    def directory(self, prefix):
        return PeerDirectory.load(self[prefix])

    def ask(self, prefix, method, *arguments, **options):
        with fednode.connect(self[prefix]) as peer:
            return getattr(peer, method)(*arguments, **options)

    def draft(self, *identities, options=()):
        files = [self[prefix] / "identity.json" for prefix in identities]
        old = self[BANK] / "federation.txt"
        return command(
            "federation", "create", self.next, *files, "--from", old, *options, "-C", self[BANK]
        )

    def sign(self, *prefixes):
        return [command("federation", "sign", self.next, "-C", self[one]) for one in prefixes][-1]

    def join(self, prefix):
        """The others must learn it by themselves."""
        version = command("federation", "join", self.next, "-C", self[prefix])["version"]
        for one in self.listed:
            eventually(partial(self.has_joined, one, version), what=f"version {version} at {one}")

    def has_joined(self, prefix, version):
        """Its owner.token is the last thing to follow a manifest."""
        federation = self.directory(prefix).federation()
        entry = federation.entry(prefix)
        token = json.loads((self[prefix] / "owner.token").read_text())
        pinned = (token["address"], pem_to_der(token["certificate"].encode()))
        return (
            federation.version == version
            and pinned == (entry.api_address, entry.certificate)
            and self.ask(prefix, "status")["manifest_version"] == version
        )

    def change(self, *identities, options=(), at=BANK):
        self.draft(*identities, options=options)
        self.sign(*self.listed)
        self.join(at)

    def step(self):
        """One more step of the bank's run, on a parent from the vendor."""
        offer = Proposal("tool", f"{VENDOR}/run", "offer", share_with=[BANK])
        parents = [self.ask(VENDOR, "commit", offer)]
        return self.ask(BANK, "commit", Proposal("tool", RUN, "use", parents=parents))

    def work(self):
        """Leaves every log with a cosigned anchor, and the run so far in a bundle."""
        node = self.step()
        for prefix in self.listed:
            self.ask(prefix, "commit", Proposal("tool", f"{prefix}/other", "tick"))
            eventually(lambda prefix=prefix: self.ask(prefix, "anchor").witnessed)
        self.bundles.append(self.root / f"{len(self.bundles)}.fedproof")
        self.ask(BANK, "disclose", RUN, out=self.bundles[-1])
        report = fednode.verify(self.bundles[-1], trust=self.manifest, expect=[RUN, node.ref])
        assert (report.verdict, report.runs) == ("verified", [RUN]), report.findings
        return report

    def call(self, identity, callee, request, reply):
        with closing(GrpcTransport(lambda: identity)) as line:
            return line.call(self.directory(callee).federation().entry(callee), request, reply, 30)

    def tls_of(self, prefix):
        directory = self.directory(prefix)
        return directory.tls_key_pem(), directory.tls_certificate_pem()

    def check_certificate_refused(self, identity, callee):
        with pytest.raises(UnpinnedCertificate):
            self.call(identity, callee, rpc.LastSeenRequest(), rpc.LastSeenResponse)
